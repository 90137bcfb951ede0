"""CUDA attention on each engine, in the interpreter, against PyTorch."""

import random

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import interpret, space_on
from tests.gpu.test_contraction_results import ENGINES
from tests.support.scale import SCALE
from tests.support.transformers import assert_as_pytorch, assert_verified, by_pytorch

each_method = pytest.mark.parametrize("method", ["tiled", "decoding"])


def by_default(target, method, workload, inputs):
    space = space_on(target, workload)
    return interpret(space.render({**space.default(), "method": method}), workload, inputs)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize(("target", "dtype"), ENGINES)
@pytest.mark.parametrize("depths", [(32, 48), (64,), (72, 80, 96), (100, 128, 131), (160, 200, 256)], ids=str)
def test_head_dimensions_up_to_256_agree_with_pytorch(target, dtype, depths, seed):
    rng = random.Random(f"{target}/{dtype}/{depths}/{seed}")
    for choose in (lambda space: space.default(), lambda space: space.sample(rng)):
        options = {"causal": rng.random() < 0.5, "mask": rng.random() < 0.3, "layout": rng.choice(("bhsd", "bshd"))}
        sizes = 1, rng.choice((1, 2)), rng.choice((3, 64, 77)), rng.choice(depths)
        workload = tunefarm.attention(*sizes, keys=rng.choice((None, 128, 139)), dtype=dtype, **options)
        space, inputs = space_on(target, workload), workload.make_inputs(np.random.default_rng(1))
        config = space.repair({**choose(space), "method": "tiled"})
        try:
            assert_verified(workload, inputs, interpret(space.render(config), workload, inputs))
        except Exception as error:
            error.add_note(f"{workload} {config}")
            raise


def test_a_larger_head_dimension_is_refused_with_a_way_round():
    with pytest.raises(tunefarm.InputError, match="at most 256; use bmm and softmax"):
        space_on("v100", tunefarm.attention(1, 1, 8, 257, dtype="float16"))


@each_method
@pytest.mark.parametrize(("target", "dtype"), ENGINES)
def test_the_row_max_may_rise_or_fall_at_any_rate(target, dtype, method):
    """Each query's scores are a ramp. Some rise by less in a step than makes the kernel rescale, and some by more."""
    workload = tunefarm.attention(1, 1, 32, 32, keys=512, scale=1, dtype=dtype)
    q, k, v = (np.zeros(one.shape) for one in workload.arguments[:3])
    q[..., :16, 0], q[..., 16:, 0] = np.linspace(-0.08, 0.08, 16), np.linspace(-1, 3, 16)
    k[..., 0], v[...] = np.arange(512), np.random.default_rng(0).uniform(-1, 1, v.shape)
    inputs = [one.astype(dtype) for one in (q, k, v)]
    assert_verified(workload, inputs, by_default(target, method, workload, inputs))


@each_method
@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize("scale", [None, 1, 1e-7, 1e7])
def test_scores_as_large_as_float16_allows_pick_the_largest_key(target, scale, method):
    workload, rng = tunefarm.attention(1, 1, 32, 64, keys=200, scale=scale, dtype="float16"), np.random.default_rng(0)
    q, k, v = (rng.uniform(-1, 1, one.shape) for one in workload.arguments[:3])
    q *= np.geomspace(1e3, 65_000, 32)[:, None]
    inputs = [one.astype(np.float16) for one in (q, 65_000 * k, v)]
    assert_as_pytorch(workload, inputs, by_default(target, method, workload, inputs))


@pytest.mark.quick
@each_method
@pytest.mark.parametrize(("target", "dtype"), ENGINES)
def test_a_causal_query_is_unmoved_by_later_keys_however_large(target, dtype, method):
    workload = tunefarm.attention(1, 1, 100, 32, causal=True, dtype=dtype)
    q, k, v = workload.make_inputs(np.random.default_rng(0))
    expected = by_pytorch(workload, [q, k, v])[:, :, :70]
    k[:, :, 70:], v[:, :, 70:] = 60_000, -60_000
    np.testing.assert_allclose(by_default(target, method, workload, [q, k, v])[:, :, :70], expected, atol=3e-3)
