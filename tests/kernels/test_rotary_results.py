"""Rotary embeddings on each instruction set and both GPUs, against complex multiplication."""

import functools
import random

import numpy as np
import pytest

import tunefarm
from tests.gpu import interpreted
from tests.kernels.machines import Machine
from tests.kernels.test_contraction_results import ISAS
from tests.kernels.test_narrow_results import space_on


@pytest.mark.parametrize("target", [*ISAS, "v100", "t4"])
def test_each_pair_turns_by_its_angle(target, tmp_path):
    rng, values = random.Random(target), np.random.default_rng(0)
    space_for, run = interpreted.space_on, interpreted.interpret
    if target in ISAS:
        space_for, run = space_on, Machine(target, tmp_path).run
    for dtype, depth, ranged in (("float32", 6, False), ("bfloat16", 64, True), ("float16", 44, True)):
        threads = rng.choice((1, 2)) if target in ISAS else 1
        workload = tunefarm.rotary(range(1, 50) if ranged else 7, 3, depth, dtype=dtype, threads=threads)
        space, fixed = space_for(target, workload), workload.at([7] if ranged else [])
        x, angles = fixed.make_inputs(values)[0], values.uniform(-3, 3, (7, depth // 2))
        cos, sin = (np.tile(one(angles), 2).astype(x.dtype) for one in (np.cos, np.sin))
        call = functools.partial(run, space.render(space.sample(rng)), fixed, sizes=(7,) if ranged else ())
        first, second = np.split(x.astype(float), 2, -1)
        pairs = (first + 1j * second) * np.exp(1j * angles)[:, None]
        expected = np.concatenate([pairs.real, pairs.imag], -1)
        np.testing.assert_allclose(call([x, cos, sin]).astype(float), expected, atol=3 * workload.dtype.epsilon)
        inputs = fixed.make_inputs(values)
        np.testing.assert_allclose(
            call(inputs).astype(float), fixed.reference(inputs)[0], atol=2 * workload.dtype.epsilon
        )
