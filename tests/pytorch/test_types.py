"""No value is narrowed on its way to a kernel, whatever the default type or device."""

import ml_dtypes
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tunefarm
from tests.support.kernels import default_build, loaded
from tests.support.models import hits, small

HIDDEN = (torch.arange(8) < 2)[:, None] | (torch.arange(8) > 5)  # The first two rows see nothing.
FAR = 4000 + 0.7 * torch.arange(8.0).expand(8, 8)


def attend(scores_of):
    return lambda q, k, v, mask: scores_of(q @ k.mT, mask).softmax(-1).to(v.dtype) @ v


WIDE = "--mask --dtype float16 --mask-dtype float32"
MASKS = {
    "lowest float32": (functional.scaled_dot_product_attention, HIDDEN * torch.finfo(torch.float32).min, WIDE),
    "far from 0": (functional.scaled_dot_product_attention, FAR.contiguous(), WIDE),
    "booleans": (functional.scaled_dot_product_attention, ~HIDDEN, "--mask --dtype float16"),
    "promoted": (attend(lambda scores, mask: scores + mask), FAR, WIDE),
    "filled after an upcast": (attend(lambda scores, mask: scores.float().masked_fill(mask, -1e9)), HIDDEN, WIDE),
    "chosen": (attend(lambda scores, mask: scores + torch.where(mask, -1e20, 0.0)), HIDDEN, WIDE),
    "rounded by the model": (attend(lambda scores, mask: scores.float() + mask.half()), FAR, "--dtype float16"),
}


@pytest.mark.parametrize(("function", "mask", "ending"), MASKS.values(), ids=MASKS)
def test_a_mask_keeps_its_range_and_precision_beside_float16(compiled, function, mask, ending):
    q, k, v = torch.randn(3, 2, 2, 8, 8, generator=torch.Generator().manual_seed(0)).half().unbind()
    assert_close(compiled(function)(q, k, v, mask), function(q, k, v, mask), atol=1e-2, rtol=0)
    (workload,) = hits()
    assert workload.startswith("attention") and workload.endswith(ending)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32])
def test_scores_that_pass_through_another_type_are_not_fused(compiled, dtype):
    function, (q, k, v) = attend(lambda scores, _: scores.to(dtype).float()), torch.randn(3, 1, 2, 8, 8).unbind()
    compiled(function)(q, k, v, None)
    assert sorted(name.split()[0] for name in hits()) == ["bmm", "einsum", "softmax"]


@pytest.mark.parametrize(("size", "factor"), [(20, 1e-8), (1e-2, 1e6)])
def test_a_factor_that_float16_cannot_hold_is_kept(compiled, size, factor):
    a, b = (size * (1 + torch.rand(2, 8, 8))).half().unbind()
    assert_close(compiled(lambda a, b: a @ b * factor)(a, b), a @ b * factor, atol=1e-7, rtol=3e-3)
    assert "scale" in "".join(hits())


@pytest.mark.parametrize("default", [torch.float16, torch.float64])
def test_nothing_depends_on_the_default_type_or_device(compiled, default):
    function, (q, k, v) = MASKS["filled after an upcast"][0], torch.randn(3, 1, 2, 8, 8).unbind()
    layer = nn.Linear(8, 8)
    expected = layer(function(q, k, v, HIDDEN))
    torch.set_default_dtype(default)
    try:
        with torch.device("meta"):
            for compare in (True, False):
                result = compiled(lambda *inputs: layer(function(*inputs)), compare)(q, k, v, HIDDEN)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(result, expected)
    assert len(hits()) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_linear_layers_are_taken_and_packed_once(compiled, packs, dtype):
    first, second, x = nn.Linear(16, 24), nn.Linear(24, 8, bias=False), torch.randn(2, 4, 16)

    def model(x):
        return first(x).relu() @ second.weight.T

    fast = compiled(model)
    for count in (2, 2, 3):
        if count == 3:
            second.weight.data.neg_()
        with torch.autocast("cpu", dtype):
            assert_close(fast(x), model(x), atol=4 * torch.finfo(dtype).eps, rtol=0)
        assert len(packs) == count
    name = str(dtype).removeprefix("torch.")
    assert set(hits()) == {
        f"matmul 8 24 16 --dtype {name} --epilogue bias,relu --constant b",
        f"matmul 8 8 24 --dtype {name} --constant b",
    }
    assert_close(fast(x), model(x))


def test_a_bfloat16_bert_is_no_further_from_float32_than_eager_is(compiled):
    model, inputs = small("bert")
    exact = model(*inputs)
    ours, theirs = compiled(model.bfloat16())(*inputs), model(*inputs)
    assert (ours - exact).norm() < 1.1 * (theirs - exact).norm()
    assert ["--dtype bfloat16" in name for name in hits()] == [True] * 6


def test_a_bfloat16_kernel_takes_tensors_and_arrays_in_any_layout():
    workload = tunefarm.matmul(8, 8, 8, dtype=torch.bfloat16, constant="b")
    kernel = loaded(workload, default_build(workload).binary)
    a, b = (torch.randint(-3, 4, (8, 8)) * 2.0**20 for _ in range(2))
    expected, out = (a.T @ b).bfloat16(), torch.empty(8, 8, dtype=torch.bfloat16)
    assert torch.equal(kernel(a.bfloat16().T, kernel.pack(b.bfloat16())), expected)
    arrays = [one.contiguous().numpy().astype(ml_dtypes.bfloat16) for one in (a.T, b)]
    assert (result := kernel(*arrays)).dtype == ml_dtypes.bfloat16
    assert result.astype(float).tolist() == kernel(*arrays, out=out).tolist() == expected.tolist()
    with pytest.raises(tunefarm.InputError, match="a is float16"):
        kernel(a.half(), b.bfloat16())
