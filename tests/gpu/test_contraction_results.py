"""What NVRTC emits for the CUDA templates, against numpy."""

import itertools
import random

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import interpret, run_on, space_on
from tests.support.einsums import assert_right, random_gpu_contraction
from tests.support.scale import SCALE
from tunefarm.core.host.libraries import nvidia_libraries
from tunefarm.kernels.cuda.nvrtc import Nvrtc

ENGINES = [("v100", "float16"), ("t4", "float16"), ("t4", "float32")]
TRANSPOSITIONS = list(itertools.product(("mk", "km"), ("kn", "nk")))


def check(space, workload, config, **options):
    inputs = workload.make_inputs(np.random.default_rng(1))
    try:
        assert_right(workload, inputs, interpret(space.render(config), workload, inputs, **options))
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


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target", "instruction"), [("v100", "mma.sync.aligned.m8n8k4"), ("t4", "mma.sync.aligned.m16n8k8")]
)
@pytest.mark.parametrize("sizes", [(1, 1000, 512), (17, 33, 65), (30, 16, 16)])
def test_awkward_shapes_in_all_four_transpositions_stay_on_tensor_cores(target, instruction, sizes):
    for a, b in TRANSPOSITIONS:
        workload = tunefarm.einsum(f"{a},{b}->mn", dict(zip("mnk", sizes, strict=True)), dtype="float16")
        space = space_on(target, workload)
        assert instruction in space.render(space.default()).text
        check(space, workload, space.default())


def random_batch(rng, dtype, **sizes):
    a, b = rng.choice(TRANSPOSITIONS)
    epilogue = rng.sample(("bias", "residual", "relu"), rng.choice((0, 1, 2)))
    options = {"dtype": dtype, "out_dtype": rng.choice(("float16", "float32")), "epilogue": epilogue}
    return tunefarm.einsum(f"b{a},b{b}->bmn", {axis: rng.choice(some) for axis, some in sizes.items()}, **options)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize(("target", "dtype"), ENGINES)
@pytest.mark.parametrize(
    ("sizes", "knobs", "is_used"),
    [
        pytest.param(
            {"b": (9, 37), "m": (1, 3, 8, 12), "n": (2, 5, 8, 16), "k": (4, 8, 9, 40)},
            {"block_batch": (4, 8, 16), "block_rows": (64, 128), "warp_columns": (32, 64)},
            lambda plan: plan.block_batch > 1,
            id="tiny matrices share a tile",
        ),
        pytest.param(
            {"b": (1, 2), "m": (1, 5, 16), "n": (8, 33, 72), "k": (136, 300, 1024)},
            {"depth_warps": (2, 4, 8), "block_depth": (128, 256)},
            lambda plan: plan.depth_warps > 1,
            id="warps share out the reduction",
        ),
        pytest.param(
            {"b": (1, 3), "m": (17, 67), "n": (19, 197), "k": (9, 35, 197)},
            {"load_bytes": (16,), "store_bytes": (16,), "split_depth": (1,), "block_batch": (1,)},
            lambda plan: plan.left.unaligned and plan.right.unaligned and plan.out_unaligned,
            id="odd sizes use wide accesses",
        ),
    ],
)
def test_each_way_with_small_and_odd_shapes_agrees_with_numpy(target, dtype, seed, sizes, knobs, is_used):
    rng, checked = random.Random(f"{target}/{dtype}/{seed}"), 0
    for _ in range(100):
        space = space_on(target, workload := random_batch(rng, dtype, **sizes))
        config = space.adapt({**space.sample(rng), **{name: rng.choice(some) for name, some in knobs.items()}})
        if checked < 3 and is_used(space.plan(config)):
            check(space, workload, config)
            checked += 1
    assert checked == 3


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
