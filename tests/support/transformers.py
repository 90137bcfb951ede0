"""Random row operators and attentions, and their results by PyTorch."""

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import tunefarm
from tunefarm.core.dtypes import STORAGE
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.rows.workload import RmsNorm, Softmax


def random_operator(rng, threads=(1, 1, 2, 3)):
    common = {"dtype": rng.choice(("float32", "float16", "bfloat16")), "threads": rng.choice(threads)}
    if rng.random() < 0.5:
        sizes = (
            rng.choice((1, 2)),
            rng.choice((1, 2, 3)),
            rng.choice((1, 7, 16, 33, 70, 132)),
            rng.choice((1, 5, 16, 40, 64, 80, 99, 128)),
        )
        return tunefarm.attention(
            *sizes,
            mask=(mask := rng.random() < 0.5),
            mask_dtype=rng.choice((None, None, *STORAGE)) if mask else None,
            causal=rng.random() < 0.4,
            keys=rng.choice((None, None, 1, 50, 136)),
            scale=rng.choice((None, None, 1)),
            layout=rng.choice(("bhsd", "bshd")),
            **common,
        )
    sizes = rng.choice((1, 3, 9)), rng.choice((1, 3, 16, 33, 200, 768, 5000))
    if rng.random() < 0.33:
        return tunefarm.softmax(*sizes, **common)
    norm = rng.choice((tunefarm.layernorm, tunefarm.rmsnorm))
    return norm(*sizes, eps=rng.choice((1e-5, 1e-12)), residual=rng.random() < 0.5, **common)


def by_pytorch(workload, inputs, dtype=torch.float64):
    given = [torch.from_numpy(values.astype(np.float64)).to(dtype) for values in inputs]
    if isinstance(workload, Softmax):
        return given[0].softmax(-1).numpy()
    if isinstance(workload, RmsNorm):
        return functional.rms_norm(sum(given[::2]), [workload.columns], given[1], workload.eps).numpy()
    if not isinstance(workload, Attention):
        return functional.layer_norm(sum(given[::3]), [workload.columns], *given[1:3], workload.eps).numpy()
    order = ["bhsd".index(letter) for letter in workload.layout]
    mask = given[3] if workload.mask else torch.zeros(workload.queries, workload.keys, dtype=dtype)
    if workload.causal:
        mask = mask.masked_fill(torch.ones(mask.shape, dtype=bool).triu(1), -torch.inf)
    if workload.causal_lower_right:
        later = torch.ones(mask.shape, dtype=bool).triu(1 + workload.keys - workload.queries)
        mask = mask.masked_fill(later, -torch.inf)
    q, k, v = (one.permute(order) for one in given[:3])
    k, v = (one.repeat_interleave(workload.heads // workload.kv_heads, 1) for one in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=workload.scale).permute(order).numpy()


def assert_verified(workload, inputs, out):
    """It must pass the product's own check, whose reference must be PyTorch's."""
    expected, slack = workload.reference(inputs)
    np.testing.assert_allclose(expected, by_pytorch(workload, inputs), atol=1e-9)
    low, high = (np.asarray(expected + side * slack, out.dtype).astype(np.float64) for side in (-1, 1))
    out = out.astype(np.float64)
    assert ((low <= out) & (out <= high)).all(), f"off by {np.max(np.abs(out - expected) / (slack + 1e-30))} slacks"


def extreme_cases(dtype):
    """Rows that are wholly masked, in both of the usual ways, and values near the type's limits."""
    rng, lowest, large = (
        np.random.default_rng(0),
        float(ml_dtypes.finfo(dtype).min),
        3e4 if dtype == "float16" else 1e15,
    )
    x = rng.standard_normal((4, 37))
    x[0], x[1], x[2, ::2] = -np.inf, lowest, -np.inf
    x[3] *= large / 4
    yield tunefarm.softmax(4, 37, dtype=dtype), [x.astype(dtype)]
    x = np.stack([rng.uniform(-large, large, 37), np.zeros(37), np.full(37, np.inf)])
    yield tunefarm.layernorm(3, 37, dtype=dtype), [one.astype(dtype) for one in (x, *rng.standard_normal((2, 37)))]
    x[2] = rng.uniform(-1, 1, 37) / large
    yield tunefarm.rmsnorm(3, 37, dtype=dtype), [one.astype(dtype) for one in (x, rng.standard_normal(37))]
    q, k, v = rng.standard_normal((3, 1, 2, 40, 16))
    q[:, :, 7] *= large / 4
    mask = np.zeros((1, 1, 40, 40))
    mask[..., 0, :], mask[..., 2, :35], mask[..., 3, 20:] = -np.inf, -np.inf, lowest
    mask[..., 1, :] = -1000 if dtype == "float16" else lowest
    yield tunefarm.attention(1, 2, 40, 16, mask=True, dtype=dtype), [one.astype(dtype) for one in (q, k, v, mask)]
    mask[..., 1, :], mask[..., 4, :] = np.finfo(np.float32).min, 1e5 + np.arange(40)
    wider = tunefarm.attention(1, 2, 40, 16, mask=True, dtype=dtype, mask_dtype="float32", scale=1e-6)
    yield wider, [*(one.astype(dtype) for one in (q, k, v)), mask.astype(np.float32)]


def assert_as_pytorch(workload, inputs, out):
    tolerance = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 4e-3}[workload.dtype]
    out = out.astype(np.float32)
    np.testing.assert_allclose(out, by_pytorch(workload, inputs, torch.float32), atol=tolerance, rtol=tolerance)
