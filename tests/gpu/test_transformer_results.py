"""CUDA softmax, layernorm and attention, in the interpreter, against PyTorch."""

import random

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import entries_of, interpret, space_on
from tests.support.scale import SCALE
from tests.support.transformers import assert_as_pytorch, assert_verified, extreme_cases, random_operator
from tunefarm.core.gpus import catalogued
from tunefarm.kernels.backends import compile_for


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("target", ["sm_70", "sm_75", "sm_90"])
def test_random_workloads_and_schedules_agree_with_pytorch(target, seed):
    rng = random.Random(f"{target}/{seed}")
    for _ in range(10):
        space = space_on(target, workload := random_operator(rng, threads=[1]))
        config, inputs = (
            rng.choice((space.default(), space.sample(rng))),
            workload.make_inputs(np.random.default_rng(1)),
        )
        try:
            assert space.render(config).entrypoint.steps[0].shared_bytes <= space.limits.shared_bytes_per_block
            assert_verified(workload, inputs, interpret(space.render(config), workload, inputs))
        except Exception as error:
            error.add_note(f"{workload} {config}")
            raise


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_masked_rows_and_large_inputs_give_what_pytorch_gives(dtype):
    for workload, inputs in extreme_cases(dtype):
        space = space_on("v100", workload)
        assert_as_pytorch(workload, inputs, interpret(space.render(space.default()), workload, inputs))


@pytest.mark.parametrize("target", ["v100", "t4"])
def test_berts_attention_runs_on_tensor_cores_with_no_spill_and_no_workspace(target):
    space = space_on(target, tunefarm.attention(1, 16, 384, 64, mask=True, dtype="float16"))
    source = space.render(space.default())
    (entry,) = entries_of(source.text, space.sm).values()
    assert any("mma" in instruction.opcode for instruction in entry.instructions)
    assert compile_for(catalogued(target), source).resources["spill_bytes"] == source.entrypoint.workspace_bytes == 0
