"""Products with narrow weights, in the interpreter, against numpy."""

import random

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import interpret, space_on
from tests.gpu.test_contraction_results import check
from tests.gpu.test_range_results import check as check_sizes
from tests.support.decoders import GROUPS, WEIGHTS, random_narrow_product
from tests.support.scale import SCALE
from tunefarm.core.dispatch import TableRow
from tunefarm.core.host.libraries import nvidia_libraries
from tunefarm.kernels.cuda.nvrtc import Nvrtc

METHODS = ("streaming", "tiles")
KINDS = [(weights, group) for weights in WEIGHTS for group in (GROUPS if "int" in weights else (64, None))]


def sampled(space, method, rng):
    return space.repair({knob.name: rng.choice(knob.values) for knob in space.knobs} | {"method": method})


def dtypes_for(weights, rng):
    """With integers, one for tensor cores and one for FMAs. A float16 weight is narrow only beside another type."""
    if "int" in weights:
        return ["float16", rng.choice(("bfloat16", "float32"))]
    return [rng.choice(["bfloat16", "float32", *(["float16"] if weights == "bfloat16" else [])])]


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize(("weights", "group"), KINDS)
@pytest.mark.parametrize("target", ["v100", "t4"])
def test_each_weight_type_and_group_agrees_with_numpy_by_both_methods(target, weights, group, seed):
    rng = random.Random(f"{target}/{weights}/{group}/{seed}")
    for number, dtype in enumerate(dtypes_for(weights, rng)):
        for method in [rng.choice(METHODS)] if number else METHODS:
            rows = rng.choice((1, 2, 5, 8, 13, 16, 37))
            workload = random_narrow_product(rng, weights, group, rows, dtype=dtype, threads=1)
            space = space_on(target, workload)
            check(space, workload, sampled(space, method, rng))


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("target", ["v100", "t4"])
def test_a_ranges_streaming_and_tiled_variants_read_one_packed_copy(target, weights, seed):
    rng = random.Random(f"range/{target}/{weights}/{seed}")
    dtype = dtypes_for(weights, rng)[0]
    workload = random_narrow_product(rng, weights, rng.choice(GROUPS), range(1, 41), dtype=dtype, threads=1)
    space, cut = space_on(target, workload), rng.randint(17, 20)
    configs = [sampled(space, method, rng) for method in rng.sample(METHODS, 2)]
    source = space.join(configs, [TableRow((cut,), 0), TableRow((40,), 1)])
    check_sizes(workload, source, [(1,), (rng.randint(2, 16),), (cut,), (cut + 1,), (40,)], configs)


@pytest.mark.parametrize("buffers", [1, 2])
@pytest.mark.parametrize(("target", "dtype"), [("v100", "float16"), ("t4", "float16"), ("t4", "bfloat16")])
def test_warps_may_have_unequal_numbers_of_steps_and_a_block_a_missing_panel(target, dtype, buffers):
    workload = tunefarm.matmul(11, 70, 14 * 64, dtype=dtype, weights="int4", group=64)
    space = space_on(target, workload)
    asked = {"block_rows": 16, "block_columns": 64, "depth_warps": 4, "warp_depth": 64, "buffers": buffers}
    config = space.repair({**space.default(), **asked})
    assert config.items() >= asked.items()
    check(space, workload, config)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize(
    ("target", "dtype"), [("v100", "float16"), ("t4", "float16"), ("t4", "bfloat16"), ("v100", "float32")]
)
def test_a_weight_is_its_exact_difference_times_any_scale_rounded_once(target, dtype, weights, method):
    """The identity matrix reads the weights out. Scales use every digit, and reach down to subnormal float16s."""
    workload = tunefarm.matmul(32, 64, 32, dtype=dtype, out_dtype="float32", weights=weights, group=16)
    integers, rng, kind = workload.quantization, np.random.default_rng(0), workload.dtype.numpy
    q, zeros = (rng.integers(0, integers.largest + 1, shape, np.uint8) for shape in ((32, 64), (2, 64)))
    q[:2, :2], zeros[0, :2] = [[0], [integers.largest]], (0, integers.largest)
    scales = (rng.uniform(-2, 2, (2, 64)) * 2.0 ** rng.integers(-20, 7, (2, 64))).astype(kind)
    exact = (q.astype("f8") - zeros.repeat(16, 0)) * scales.astype("f8").repeat(16, 0)
    space = space_on(target, workload)
    source = space.render(sampled(space, method, random.Random(0)))
    out = interpret(source, workload, [np.eye(32).astype(kind), integers.join(q, scales, zeros)])
    np.testing.assert_array_equal(out, exact.astype("f2" if dtype == "float16" else "f4"))


@pytest.mark.parametrize("method", METHODS)
def test_padding_past_the_sums_end_stays_zero_where_a_scale_is_huge(method):
    """A padded q of 0 would decode to an infinity here, and make NaN with its activation of 0."""
    workload = tunefarm.matmul(1, 8, 3, dtype="float16", weights="int8", group=3)
    q, zeros, scales = np.full((3, 8), 255, "u1"), np.full((1, 8), 254, "u1"), np.full((1, 8), 1024, "f2")
    space = space_on("t4", workload)
    source = space.render(sampled(space, method, random.Random(0)))
    assert (
        interpret(source, workload, [np.ones((1, 3), "f2"), workload.quantization.join(q, scales, zeros)]) == 3072
    ).all()


@pytest.mark.parametrize(
    ("equation", "weights", "template"),
    [
        ("km,kn->nm", "int4", "cuda.narrow_contraction"),
        ("amk,kn->man", "int8", "cuda.narrow_contraction"),
        ("mak,nka->nm", "bfloat16", "cuda.narrow_contraction"),
        ("amk,akn->amn", "bfloat16", "cuda.contraction"),
    ],
)
def test_other_layouts_agree_with_numpy(equation, weights, template):
    sizes = {letter: size for letter, size in {"a": 3, "m": 5, "n": 40, "k": 48}.items() if letter in equation}
    options = {"dtype": "float16", "weights": weights, "group": 16 if "int" in weights else None, "epilogue": "bias"}
    workload = tunefarm.einsum(equation, sizes, **options).simplified()
    space, rng = space_on("v100", workload), random.Random(equation)
    assert space.template == template
    for method in METHODS:
        check(space, workload, space.adapt({**space.sample(rng), "method": method}))


@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize("batch", [1, 2])
def test_bfloat16_weights_beyond_float16s_range_survive_beside_float16_activations(target, batch):
    workload = tunefarm.bmm(batch, 4, 32, 32, dtype="float16", out_dtype="float32", weights="bfloat16").simplified()
    a, b = (np.full(one.shape, value, one.dtype) for one, value in zip(workload.arguments, (1, 2.0**40), strict=False))
    space = space_on(target, workload)
    assert (interpret(space.render(space.default()), workload, [a, b]) == 2.0**45).all()


@pytest.mark.parametrize(("target", "weights"), [("sm_80", "int4"), ("sm_90", "int8"), ("sm_90", "bfloat16")])
def test_they_hold_on_later_gpus_and_with_nvrtc_13(target, weights):
    rng, nvrtc = random.Random(target), Nvrtc(next(nvidia_libraries("nvrtc", (13,))))
    workload = random_narrow_product(rng, weights, 64, 13, dtype="float16", threads=1)
    space = space_on(target, workload)
    for method in METHODS:
        check(space, workload, sampled(space, method, rng), nvrtc=nvrtc)
