"""Softmax, the norms and attention against PyTorch."""

import random

import numpy as np
import pytest

import tunefarm
from tests.kernels.machines import Machine
from tests.kernels.test_contraction_results import ISAS
from tests.support.kernels import default_build, made_up_target
from tests.support.programs import need
from tests.support.scale import SCALE
from tests.support.transformers import assert_as_pytorch, assert_verified, extreme_cases, random_operator
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.verifying.fixed import Verifier


def check_random(machine, seed, cases=10):
    rng = random.Random(f"{machine.isa.name}/{seed}")
    for _ in range(cases):
        workload = random_operator(rng)
        space = space_for(Problem(workload, made_up_target(machine.isa.name)))
        config, inputs = (
            rng.choice((space.default(), space.sample(rng))),
            workload.make_inputs(np.random.default_rng(1)),
        )
        try:
            assert_verified(workload, inputs, machine.run(space.render(config), workload, inputs))
        except Exception as error:
            error.add_note(f"{workload} {config}")
            raise


@pytest.mark.parametrize("seed", range(2 * SCALE))
@pytest.mark.parametrize("isa", ISAS)
def test_random_workloads_and_schedules_agree_with_pytorch(isa, seed, tmp_path):
    check_random(Machine(isa, tmp_path), seed)


def test_clang_builds_them_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need("clang"))
    check_random(Machine(cpu_target().properties["isa"], tmp_path), "clang")


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_masked_rows_and_large_inputs_give_what_pytorch_gives(dtype, tmp_path):
    machine = Machine(cpu_target().properties["isa"], tmp_path)
    for workload, inputs in extreme_cases(dtype):
        space = space_for(Problem(workload, cpu_target()))
        assert_as_pytorch(workload, inputs, machine.run(space.render(space.default()), workload, inputs))


def test_attention_keeps_no_score_matrix():
    assert default_build(tunefarm.attention(1, 1, 4096, 16)).binary.entrypoint.workspace_bytes < 4096 * 4096 * 4 / 50


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_check_notices_one_dropped_key_or_column(dtype):
    def without_last_key(q, k, v):
        shorter = tunefarm.attention(1, 1, 1024, 64, keys=1023, dtype=dtype)
        return shorter.reference([q, k[:, :, :-1], v[:, :, :-1]])[0]

    def softmax_short_of_one(x):
        powers = np.exp(np.float64(x) - np.float64(x).max(axis=1, keepdims=True))
        return powers / powers[:, :-1].sum(axis=1, keepdims=True)

    def mean_short_of_one(x, weight, bias):
        x = np.float64(x)
        return (x - x[:, :-1].mean(axis=1, keepdims=True)) / np.sqrt(
            x.var(axis=1, keepdims=True) + 1e-5
        ) * weight + bias

    def squares_short_of_one(x, weight):
        x = np.float64(x)
        return x / np.sqrt(np.square(x[:, :-1]).sum(axis=1, keepdims=True) / 4096 + 1e-5) * weight

    for workload, faulty in [
        (tunefarm.rmsnorm(4, 4096, dtype=dtype), squares_short_of_one),
        (tunefarm.attention(1, 1, 1024, 64, dtype=dtype), without_last_key),
        (tunefarm.softmax(4, 4096, dtype=dtype), softmax_short_of_one),
        (tunefarm.layernorm(4, 4096, dtype=dtype), mean_short_of_one),
    ]:
        verifier = Verifier(workload)
        verifier.arrays[-1][...] = faulty(*verifier.arrays[:-1])
        assert "outputs are wrong" in verifier.fault()
