"""Norms are found however they are spelt, and only where they are norms."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.support.models import assert_same, hits, small


def as_llama(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layernorm_by_hand(x, w):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w + w


SPELLINGS = {
    as_llama: "rmsnorm 6 16 --eps 1e-06",
    lambda x, w: as_llama(x + x.flip(0), w): "rmsnorm 6 16 --eps 1e-06 --residual",
    lambda x, w: functional.rms_norm(x + x.flip(0), [16], w, 2**-5): "rmsnorm 6 16 --eps 0.03125 --residual",
    lambda x, w: as_llama(total := x + x.flip(0), w) + total: "rmsnorm 6 16 --eps 1e-06",
    lambda x, w: x * (1 / (1e-5 + (x * x).mean(2, keepdim=True)).sqrt()) * w: "rmsnorm 6 16",
    layernorm_by_hand: "layernorm 6 16",
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("function", "workload"), SPELLINGS.items())
def test_each_spelling_is_one_kernel(compiled, function, workload, dtype):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=getattr(torch, dtype)) for shape in ((2, 3, 16), (16,)))
    tolerance = 8 * torch.finfo(x.dtype).eps
    assert_close(compiled(function)(x, w), function(x, w), atol=tolerance, rtol=tolerance)
    assert [name.removesuffix(" --dtype bfloat16") for name in hits()] == [workload]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: as_llama(x.half(), w),
        lambda x, w: as_llama(x, w[:1]),
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * w,
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6) * w,
        lambda x, w: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6) * w,
        lambda x, w: x * torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True) + 1e-6) * w,
    ],
)
def test_what_only_looks_like_an_rms_norm_is_left(compiled, function):
    x, w = torch.randn(16, 16), torch.randn(16)
    assert_same(compiled(function)(x, w), function(x, w))
    assert not hits()


def test_a_llama_gets_its_norms_and_its_silu(compiled):
    model, inputs = small("llama")
    assert_same(compiled(model)(*inputs), model(*inputs))
    assert sum(count for name, count in hits().items() if name.startswith("rmsnorm 24 64 --eps 1e-06")) == 5
    assert hits()["matmul 24 96 64 --epilogue silu --constant b"] == 2
