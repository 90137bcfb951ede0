"""What NVRTC emits for the CUDA templates, against numpy. TUNEFARM_TEST_SCALE multiplies the random cases."""

import dataclasses
import itertools
import os
import random

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import interpret, run_on, space_on
from tests.gpu.ptx.memory import BadAccessError, RaceError
from tests.support.einsums import assert_right, random_gpu_contraction
from tunefarm.core.host.libraries import nvidia_libraries
from tunefarm.kernels.cuda.nvrtc import Nvrtc

SCALE = int(os.environ.get("TUNEFARM_TEST_SCALE", "1"))


def check(space, workload, config, edit=lambda text: text, **options):
    source, inputs = space.render(config), workload.make_inputs(np.random.default_rng(1))
    try:
        out = interpret(dataclasses.replace(source, text=edit(source.text)), workload, inputs, **options)
        assert_right(workload, inputs, out)
    except Exception as error:
        error.add_note(f"{workload} {config}")
        raise


def check_random(target, seed, cases, **options):
    rng = random.Random(f"{target}/{seed}")
    for _ in range(cases):
        workload = random_gpu_contraction(rng)
        space = space_on(target, workload)
        config = rng.choice([space.default(), space.mutate(space.default(), rng), space.sample(rng), space.sample(rng)])
        check(space, workload, config, **options)


@pytest.mark.parametrize("seed", range(3 * SCALE))
@pytest.mark.parametrize("target", ["sm_70", "sm_75"])
def test_random_einsums_and_schedules_agree_with_numpy(target, seed):
    check_random(target, seed, 8)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
def test_they_hold_on_later_gpus_and_with_nvrtc_13(target, seed):
    check_random(target, seed, 5, nvrtc=Nvrtc(next(nvidia_libraries("nvrtc", (13,)))))


@pytest.mark.parametrize(("target", "instruction"), [("v100", "wmma.mma"), ("t4", "mma.sync.aligned.m16n8k8")])
@pytest.mark.parametrize("sizes", [(1, 1000, 512), (17, 33, 65), (30, 16, 16)])
def test_awkward_shapes_in_all_four_transpositions_stay_on_tensor_cores(target, instruction, sizes):
    for a, b in itertools.product(("mk", "km"), ("kn", "nk")):
        workload = tunefarm.einsum(f"{a},{b}->mn", dict(zip("mnk", sizes, strict=True)), dtype="float16")
        space = space_on(target, workload)
        assert instruction in space.render(space.default()).text
        check(space, workload, space.default())


@pytest.mark.parametrize("target", ["v100", "t4"])
def test_offsets_are_right_past_two_to_the_31_elements(target):
    """The arrays are never touched but where the last block works, so they take address space and no memory."""
    workload = tunefarm.bmm(70_000, 256, 128, 128, dtype="float16")
    space = space_on(target, workload)
    source = space.render(space.adapt({**space.default(), "block_rows": 128, "block_columns": 128, "split_depth": 1}))
    a, b, out = (np.zeros(argument.shape, np.float16) for argument in workload.arguments)
    assert min(a[:-1].size, out[:-1].size) > 2**31
    small = tunefarm.matmul(256, 128, 128, dtype="float16")
    a[-1], b[-1] = small.make_inputs(np.random.default_rng(0))
    run_on(source, [a, b, out], only_blocks=lambda blocks: blocks[-2:])
    assert_right(small, [a[-1], b[-1]], out[-1])


def without(old, new="", occurrence=0):
    def edit(text):
        parts = text.split(old)
        assert len(parts) > occurrence + 1, f"the source no longer has {old}"
        return old.join(parts[: occurrence + 1]) + new + old.join(parts[occurrence + 1 :])

    return edit


@pytest.mark.parametrize(("target", "dtype"), [("v100", "float16"), ("t4", "float16"), ("t4", "float32")])
@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (without("__syncthreads();"), RaceError),
        (without("__syncthreads();", occurrence=1), RaceError),
        (without("__syncwarp();"), RaceError),
        (without("__syncwarp();", occurrence=1), RaceError),
        (without("m < 61", "m <= 61"), BadAccessError),
        (without("n < 56", "n <= 56"), (BadAccessError, RaceError)),
        (without("line, 60)", "line, 61)"), BadAccessError),
        (without("d < 72", "d <= 72", occurrence=1), BadAccessError),
        (without("d < 72", "d < 71", occurrence=1), AssertionError),
    ],
)
def test_planted_faults_are_caught(target, dtype, edit, error):
    workload = tunefarm.matmul(61, 56, 72, dtype=dtype)
    space = space_on(target, workload)
    tiling = {"block_rows": 64, "block_columns": 64, "block_depth": 16, "warp_rows": 32, "warp_columns": 64}
    config = space.adapt({**space.default(), **tiling, "buffers": 1, "split_depth": 1})
    with pytest.raises(error) as caught:
        check(space, workload, config, edit)
    assert "no longer has" not in str(caught.value)
