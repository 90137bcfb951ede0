"""Random convolutions, and their results by PyTorch in float64."""

import numpy as np
import torch

import tunefarm
from tests.support.einsums import finished, tolerances

_STEPS = ("bias", "bias", "relu", "gelu", "silu", "residual", "gate", "scale=-3")


def random_convolution(rng, batch=None, **fixed):
    while True:
        rank, kind = rng.choice((1, 2, 2, 2)), rng.choice(("dense", "dense", "dense", "grouped", "depthwise"))
        channels, filters = (rng.choice((1, 2, 3, 5, 8, 8, 16, 19, 24, 32, 40)) for _ in range(2))
        groups = {"dense": 1, "grouped": rng.choice((2, 3)), "depthwise": channels}[kind]
        channels, filters = (1, 1) if kind == "depthwise" else (channels, filters)
        sizes = [rng.choice((1, 2, 4, 7, 8, 9, 16) if rank == 2 else (3, 8, 24, 37, 130)) for _ in range(rank)]
        taps = [rng.choice((1, 1, 2, 3, 3, 3, 5, 7)) for _ in range(rank)]
        options = {
            "stride": [rng.choice((1, 1, 1, 2, 3)) for _ in range(rank)],
            "dilation": [rng.choice((1, 1, 1, 2, 3)) for _ in range(rank)],
            "padding": rng.choice((0, 1, "same", "same", [rng.choice((0, 1, 2, 4)) for _ in range(2 * rank)])),
            "groups": groups,
            "layout": rng.choice(("nchw", "nhwc")),
            "dtype": rng.choice(("float32", "float32", "float16", "float16", "bfloat16")),
            "out_dtype": rng.choice((None, None, None, "float32", "float16")),
            "epilogue": list(dict.fromkeys(rng.sample(_STEPS, rng.choice((0, 1, 2, 3))))),
            "threads": rng.choice((1, 1, 2, 3)),
            "constant": rng.choice((None, "b")),
        }
        make, images = (tunefarm.conv1d, tunefarm.conv2d)[rank - 1], batch or rng.choice((1, 1, 2, 3))
        try:
            return make(images, channels * groups, *sizes, filters * groups, *taps, **options | fixed)
        except tunefarm.InputError as error:
            assert "the filter spans" in str(error)


def by_pytorch(workload, inputs):
    given = {
        one.name: torch.from_numpy(np.float64(values)) for one, values in zip(workload.arguments, inputs, strict=False)
    }
    windows, last = workload.windows, workload.layout == "nhwc"
    given = {name: one.movedim(-1, 1) if last and one.dim() > 1 else one for name, one in given.items()}
    if "bias" in given:
        given["bias"] = given["bias"].view(-1, *[1] * len(windows))
    padded = torch.nn.functional.pad(given["a"], [end for one in windows[::-1] for end in (one.before, one.after)])
    steps = {name: [getattr(one, name) for one in windows] for name in ("stride", "dilation")}
    sums = getattr(torch, workload.operator)(
        padded.contiguous(), given["b"].contiguous(), groups=workload.groups, **steps
    )
    out = finished(workload, sums.numpy(), {name: one.numpy() for name, one in given.items()})
    return np.moveaxis(out, 1, -1) if last else out


def assert_convolved(workload, inputs, out):
    np.testing.assert_allclose(np.float64(out), by_pytorch(workload, inputs), **tolerances(workload), strict=True)
