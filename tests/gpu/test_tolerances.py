"""An agent's check passes sums that tensor cores truncate, and still fails those that lack one step."""

import dataclasses

import pytest

import tunefarm
from tests.gpu.interpreted import interpret, space_on
from tunefarm_agent.verifying.fixed import Verifier

SMALLEST_STEP = 4
"""The products that one of Volta's instructions adds."""


def verdict(workload, source, change=lambda inputs: None):
    verifier = Verifier(workload)
    change(inputs := [one.copy() for one in verifier.arrays[:-1]])
    verifier.arrays[-1][...] = interpret(source, workload, inputs)
    return verifier.fault()


@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize(
    "workload",
    [
        *(tunefarm.matmul(16, 16, depth, dtype="float16", out_dtype="float32") for depth in (16, 768, 8192, 11008)),
        tunefarm.matmul(16, 16, 8192, dtype="float16"),
        tunefarm.matmul(16, 16, 4096, dtype="float16", out_dtype="float32", epilogue=["bias", "gelu", "residual"]),
    ],
    ids=str,
)
def test_a_product_in_one_unbroken_sum(target, workload):
    def drop_a_step(inputs):
        inputs[0][:, -SMALLEST_STEP:] = 0

    space = space_on(target, workload)
    source = space.render(space.adapt({**space.default(), "split_depth": 1, "depth_warps": 1}))
    assert verdict(workload, source) is None
    assert "outputs are wrong" in verdict(workload, source, drop_a_step)


@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize("method", ["tiled", "decoding"])
@pytest.mark.parametrize(("queries", "depth", "keys"), [(16, 32, 4096), (16, 256, 256), (1, 32, 32768)])
def test_attention(target, method, queries, depth, keys):
    def drop_a_step_of_the_scores(inputs):
        inputs[0][..., -SMALLEST_STEP:] = 0

    workload = tunefarm.attention(1, 1, queries, depth, keys=keys, dtype="float16")
    space = space_on(target, workload)
    source, end = space.render({**space.default(), "method": method}), f"end = {keys};"
    assert verdict(workload, source) is None
    assert "outputs are wrong" in verdict(workload, source, drop_a_step_of_the_scores)
    short = source.text.replace(end, f"end = {keys - space.default()['block_keys']};")
    assert "outputs are wrong" in verdict(workload, dataclasses.replace(source, text=short))
