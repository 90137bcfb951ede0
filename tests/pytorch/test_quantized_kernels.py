"""Quantized layers on kernels."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tunefarm
from tests.support.checkpoints import gptq, random_layer, write_checkpoint
from tests.support.kernels import default_build, loaded
from tests.support.models import assert_same, hits
from tunefarm.pytorch.quantized.linear import QuantizedLinear


@pytest.fixture
def act_order(tmp_path):
    """The layer that was written, and what is read."""
    layer = random_layer(np.random.default_rng(0), 160, group=64, act_order=True)
    return layer, tunefarm.read_quantized(write_checkpoint(tmp_path, gptq, {"up": layer}))["up"]


def test_a_kernel_takes_what_is_read(act_order):
    written, read = act_order
    workload = tunefarm.matmul(2, 32, 160, dtype=read.scales.dtype, weights=read.weights, group=read.group)
    kernel = loaded(workload, default_build(workload).binary)
    x = np.random.default_rng(1).normal(size=(2, 160)).astype(np.float16)
    result = kernel(x[:, read.order], kernel.pack(read.q, read.scales, read.zeros))
    np.testing.assert_allclose(result, x @ written.weight, atol=2e-3, rtol=1e-3)


def test_any_number_of_rows_shares_one_packed_copy(compiled, packs, act_order):
    model = nn.Sequential(QuantizedLinear(act_order[1], torch.randn(32), torch.float32), nn.SiLU())
    fast = compiled(model, dynamic=True)
    for rows in (3, 9, 1):
        assert_same(fast(x := torch.randn(rows, 160)), model(x))
        (workload,) = hits()
        assert workload.endswith("32 160 --epilogue bias,silu --weights int4 --group 32")
    assert len(packs) == 1


def test_kernels_follow_autocast_a_new_state_and_a_conversion(compiled):
    model, other = (tunefarm.quantize(nn.Sequential(nn.Linear(64, 16)), "int8", 32) for _ in range(2))
    fast, x = compiled(model), torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fast(x), model(x))
    assert list(hits()) == ["matmul 3 16 64 --epilogue bias --weights int8 --group 32"]
    model.load_state_dict(other.state_dict())
    assert_same(fast(x), other(x))
    model.half()
    assert_close(fast(x.half()), other(x).half(), atol=5e-3, rtol=5e-3)
    assert list(hits()) == ["matmul 3 16 64 --dtype float16 --epilogue bias --weights int8 --group 32"]
