"""The pieces that all templates share: accessors, dtypes, elementwise trees, instructions and backends."""

import itertools
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import interpret
from tests.gpu.ptx import matrices
from tests.kernels.machines import Machine
from tests.kernels.test_contraction_results import ISAS
from tests.support.einsums import random_contraction
from tests.support.kernels import made_up_target
from tunefarm.core.backends import CPU, CUDA
from tunefarm.core.dtypes import BFLOAT16, STORAGE
from tunefarm.core.elementwise import Op, Printer, X
from tunefarm.core.gpus import catalogued
from tunefarm.core.index import Variable, less
from tunefarm.core.operators.contraction.epilogue import Step
from tunefarm.core.target import Problem, Target
from tunefarm.kernels.backends import space_for
from tunefarm.kernels.cuda.instructions import instructions_for
from tunefarm.kernels.view import matrix_view

TARGETS = (*ISAS, "sm_70", "sm_75")


class Runner:
    def __init__(self, target, folder):
        self.target = catalogued(target) or made_up_target(target)
        self.run = interpret if catalogued(target) else Machine(target, folder).run

    def default(self, workload, *inputs):
        space = space_for(Problem(workload, self.target))
        return self.run(space.render(space.default()), workload, inputs)


@pytest.fixture(params=TARGETS)
def runner(request, tmp_path):
    return Runner(request.param, tmp_path)


@pytest.mark.parametrize("seed", range(10))
def test_strides_and_access_widths_hold_at_every_position(seed):
    rng = random.Random(seed)
    for tensor in (one for _ in range(8) for one in matrix_view(random_contraction(rng)).tensors.values()):
        for axis, stride in tensor.strides.items():
            offsets = [tensor.share(axis, at) for at in range(min(tensor.extents[axis], 300))]
            steps = {
                after - before for at, (before, after) in enumerate(itertools.pairwise(offsets), 1) if at % stride.run
            }
            assert steps <= {stride.step}
            width, place = tensor.widest_access(axis, 16), {one: rng.randrange(n) for one, n in tensor.extents.items()}
            first = place[axis] - place[axis] % width
            together = [tensor.offset({**place, axis: first + at}) for at in range(width)]
            assert together == list(range(together[0], together[0] + width))
            assert together[0] % width == tensor.extents[axis] % width == 0


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_convolution_with_a_decode_step_is_only_another_accessor(runner, side):
    channels, taps, length, filters, outputs, rng = 6, 3, 41, 20, 21, random.Random(side)
    axis, dtype = "row" if side == "left" else "column", "float16" if side == "left" else "float32"
    sizes = (outputs, filters) if side == "left" else (filters, outputs)
    workload = tunefarm.matmul(*sizes, channels * taps, dtype=dtype, out_dtype="float32")
    view, position, depth = matrix_view(workload), Variable(axis), Variable("depth")
    plain, padded_at = getattr(view, side), position * 2 + depth % taps
    image = replace(
        plain,
        index_map={**plain.index_map, axis: position * 2, "depth": depth // taps * length + depth % taps},
        origin=-1,
        valid=less(0, padded_at) & less(padded_at, length + 1),
        decode=X * 2.0,
    )
    view = replace(view, **{side: image}, tensors={**view.tensors, image.name: image})
    space = space_for(Problem(workload, runner.target))
    space.view, space.views = view, dict.fromkeys(getattr(space, "views", ()), view)
    numbers = np.random.default_rng(0)
    x, w = (numbers.uniform(-1, 1, shape).astype(dtype) for shape in ((channels, length), (filters, channels, taps)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(np.float64(x), ((0, 0), (1, 1))), taps, axis=1)[:, ::2]
    expected, w = 2 * np.einsum("cmr,ncr->mn", windows, np.float64(w)), w.reshape(filters, -1)
    for _ in range(3):
        source = space.render(space.sample(rng))
        out = runner.run(source, workload, [x, w.T.copy()] if side == "left" else [w, x])
        np.testing.assert_allclose(out if side == "left" else out.T, expected, atol=1e-4)


def test_bfloat16_is_rounded_to_the_nearest_even_and_keeps_nans(runner):
    """Each pattern of the upper half comes with lower halves at, below and above a tie."""
    upper = np.uint32([*range(0x0100, 0x7F80, 61), 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF])
    bits = (
        np.concatenate([upper, upper | 0x8000])[:, None] << 16 | np.uint32([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    ).ravel()
    values = bits.view(np.float32)[None]
    out = runner.default(tunefarm.matmul(1, bits.size, 1, out_dtype="bfloat16"), np.ones((1, 1), np.float32), values)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out.astype(np.float32), values.astype(BFLOAT16.numpy).astype(np.float32))


def test_bfloat16_keeps_values_that_float16_cannot_hold(runner):
    rng, scales = np.random.default_rng(0), np.float64([1e30, 7e4, 1, 1e-9, 1e-30] * 4)[:, None]
    product = tunefarm.matmul(20, 40, 48, dtype="bfloat16", out_dtype="float32")
    a, b = (
        (rng.uniform(0.5, 1, (20, 48)) * scales).astype("bfloat16"),
        rng.uniform(1e5, 2e5, (48, 40)).astype("bfloat16"),
    )
    np.testing.assert_allclose(runner.default(product, a, b), np.float64(a) @ np.float64(b), rtol=1e-5)

    attention = tunefarm.attention(1, 1, 20, 16, dtype="bfloat16")
    q, k, v = ((rng.uniform(0.5, 1, (1, 1, 20, 16)) * scale).astype("bfloat16") for scale in (1e-20, 1e20, 1e25))
    out = runner.default(attention, q, k, v)
    np.testing.assert_allclose(np.float64(out), attention.reference([q, k, v])[0], rtol=2**-8)


def test_silu_holds_from_tiny_to_huge_sums_on_a_gpu(tmp_path):
    x = np.float32([[0, *(sign * 1.3**power for sign in (1, -1) for power in range(-60, 90))]])
    workload, one = tunefarm.matmul(1, x.size, 1, epilogue="silu"), np.ones((1, 1), np.float32)
    expected = np.float64(x) * np.exp(-np.logaddexp(0, -np.float64(x)))
    np.testing.assert_allclose(Runner("sm_70", tmp_path).default(workload, one, x), expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("dtype", STORAGE.values())
def test_a_dtypes_record_agrees_with_numpy_and_serves_as_its_name(dtype):
    limits, argument = ml_dtypes.finfo(dtype.numpy), tunefarm.softmax(2, 3, dtype=dtype.numpy).arguments[0]
    assert (dtype.bits, dtype.epsilon, dtype.largest) == (limits.bits, float(limits.eps), float(limits.max))
    assert np.zeros(argument.shape, argument.dtype).dtype.name == argument.dtype == str(dtype)


def test_an_unknown_step_or_op_is_an_error():
    with pytest.raises(tunefarm.InputError, match="did you mean silu"):
        Step("sillu")
    with pytest.raises(NotImplementedError, match="lacks SIGMOID"):
        Printer(str, {op: str for op in Op if op is not Op.SIGMOID})


@pytest.mark.parametrize(("sm", "depth"), [(75, 8), (80, 16)])
def test_the_lanes_layouts_are_those_of_the_interpreter(sm, depth):
    instruction = instructions_for(STORAGE["float16"], sm)["mma"]
    tables = (matrices.mma_a(depth), matrices.mma_b(depth), matrices.mma_c())
    for fragment, table in zip((instruction.a, instruction.b, instruction.c), tables, strict=True):
        ours = [[fragment.position(lane, element) for element in range(fragment.elements)] for lane in range(32)]
        np.testing.assert_array_equal(ours, np.stack(table, axis=-1))


def test_each_real_backend_has_every_part_and_an_unknown_one_is_refused():
    assert CPU.parts.keys() == CUDA.parts.keys()
    assert all(callable(backend.part(role)) for backend in (CPU, CUDA) for role in backend.parts)
    with pytest.raises(tunefarm.InputError, match="unknown backend 'rocm'"):
        space_for(Problem(tunefarm.softmax(2, 3), Target("rocm", {})))
