"""The backend gives what PyTorch gives, and leaves to it what it cannot do."""

import re
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tunefarm
from tests.support.models import assert_same, hits, reasons, small, traced
from tunefarm.cli.workloads import read_line
from tunefarm.core.ranges import sizes_within
from tunefarm.runtime.kernel import Kernel


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit"])
def test_transformers_run_on_kernels_and_agree_with_eager(compiled, kind, attention):
    model, inputs = small(kind, attention)
    assert_same((fast := compiled(model))(*inputs), model(*inputs))
    patches = {"conv2d"} if kind == "vit" else set()
    assert {name.split()[0] for name in hits()} == {"matmul", "layernorm", "attention"} | patches
    with torch.profiler.profile() as profile:
        fast(*inputs)
    left, ran = (
        {one.operator for one in tunefarm.backend_reports()[-1].left_out},
        {one.name for one in profile.events()},
    )
    assert "aten::empty_strided" in ran
    assert not [name for name in left | ran if re.search("mm$|softmax|norm|gelu|pow|attention", name)]


def test_it_follows_the_number_of_threads(compiled):
    fast, x = compiled(layer := nn.Linear(32, 48)), torch.randn(8, 32)
    for threads, words in ((1, ""), (2, " --threads 2")):
        torch.set_num_threads(threads)
        assert_same(fast(x), layer(x))
        assert hits() == {f"matmul 8 48 32 --epilogue bias{words} --constant b": 1}


def test_gradients_other_types_and_other_strides_are_left_to_pytorch(compiled):
    fast, x = compiled(layer := nn.Linear(32, 48)), torch.randn(8, 32)
    with torch.enable_grad():
        fast(x).sum().backward()
    assert_close(layer.bias.grad, torch.full([48], 8.0))
    strided = torch.randn(8, 64)[:, ::2]
    assert_same(compiled(lambda a, b: a @ b)(strided, x.T), strided @ x.T)
    assert_same(fast.double()(x.double()), layer(x.double()))
    assert not any(report.kernels for report in tunefarm.backend_reports())
    assert all(cause in reasons() for cause in ("gradient", "not contiguous", "float64"))


def changed_midway(a, b):
    product = a @ b
    a.mul_(2)
    return product.relu() + a


def residual_in_place(a, b):
    product = a @ b
    product += a
    return functional.relu(product, inplace=True)


def input_in_place(a, b):
    a += a @ b
    return a


def masked_by_hand(a, b):
    q, k = (one.view(1, 8, 2, 4).transpose(1, 2) for one in (a, b))
    scores = (q @ k.transpose(-2, -1) / 2).masked_fill(a[None, None] > 1, -1e9)
    return scores.softmax(-1) @ k


CASES = {
    changed_midway: ["matmul 8 8 8 --epilogue relu,residual"],
    residual_in_place: ["matmul 8 8 8 --epilogue residual,relu"],
    input_in_place: ["matmul 8 8 8 --epilogue residual"],
    masked_by_hand: ["attention 1 2 8 4 --mask --layout bshd"],
    lambda a, b: (p := a @ b, p.relu())[::-1]: ["matmul 8 8 8"],
    lambda a, b: a.T @ b.mT / 4: ["einsum 'ab,ca->bc' a=8 b=8 c=8 --epilogue scale=0.25"],
    lambda a, b: (a @ b).t().reshape(64): ["einsum 'ab,bc->ca' a=8 b=8 c=8"],
    lambda a, b: a.view(2, 4, 8) @ b[0]: ["einsum 'ab,b->a' a=8 b=8"],
    lambda a, b: torch.einsum("ij,kj->ik", a, b) + a[:, :1]: ["einsum 'ab,cb->ac' a=8 b=8 c=8"],
    lambda a, b: torch.add(a @ b, a, alpha=2).softmax(0): ["matmul 8 8 8"],
    lambda a, b: (p := a @ b) * 0.5 * (1 + torch.tanh(p)): ["matmul 8 8 8"],
    lambda a, b: (p := a @ b) * (1 + torch.erf(p / 2**0.5)) / 2: ["matmul 8 8 8 --epilogue gelu"],
    lambda a, b: functional.silu(a @ b): ["matmul 8 8 8 --epilogue silu"],
    lambda a, b: (p := a @ b).sigmoid() * p + a: ["matmul 8 8 8 --epilogue silu,residual"],
    lambda a, b: (p := a @ b) * (1.702 * p).sigmoid(): ["matmul 8 8 8"],
    lambda a, b: functional.layer_norm(a.softmax(-1), [8]): ["softmax 8 8"],
}


@pytest.mark.parametrize(("function", "expected"), CASES.items())
def test_what_is_folded_and_what_must_not_be(compiled, function, expected):
    a, b = torch.randn(2, 8, 8).unbind()
    ours, theirs = [a.clone(), b.clone()], [a.clone(), b.clone()]
    assert_same(compiled(function)(*ours), function(*theirs))
    assert_same(ours, theirs)
    assert list(hits()) == expected


def test_a_kernel_that_is_slower_than_pytorch_is_not_used(compiled, monkeypatch):
    call = Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *given: time.sleep(0.05) or call(*given))
    fast, x = compiled(layer := nn.Linear(32, 48), compare=True), torch.randn(8, 32)
    state = torch.get_rng_state()
    assert torch.equal(fast(x), layer(x))
    assert [use.status for use in tunefarm.backend_reports()[-1].kernels] == ["slower"]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"trails": 4}, "did you mean trials"), ({"trials": -1}, "whole number"), ({"bundle": "nowhere"}, "cannot read")],
)
def test_bad_options_are_refused(one_thread, options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.matmul, backend="tunefarm", options=options)(torch.ones(2, 2), torch.ones(2, 2))


def scaled_in_place(q, k, v):
    q = q + 1
    q *= 0.25
    return functional.scaled_dot_product_attention(q, k, v, scale=1.0), q


def wholly_masked(q, k, v):
    hidden = (v[:, :1, :, :8] > 0) | (torch.arange(8) == 3)[:, None]
    return ((6 * q) @ (6 * k).mT / 4).masked_fill(hidden, -1e9).softmax(-1) @ v


def by_keyword(q, k, v):
    turned = torch.transpose(input=k, dim0=2, dim1=3)
    return torch.relu_(input=q @ turned) + v.sum().transpose(0, 0)


@pytest.mark.parametrize("function", [scaled_in_place, wholly_masked, by_keyword])
def test_awkward_spellings_give_what_pytorch_gives(compiled, function):
    tensors = torch.randn(3, 1, 2, 8, 16, generator=torch.Generator().manual_seed(0))
    assert_close(compiled(function)(*tensors), function(*tensors), atol=1e-3, rtol=1e-3)
    assert hits()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_symbolic_sizes_and_floats_give_ranges_that_hold_the_fixed_workloads(compiled, attention):
    model, inputs = small("bert", attention)
    assert_same(compiled(model, dynamic=True)(*inputs), model(*inputs))
    ranges, fixed = {read_line(words): count for words, count in hits().items()}, traced(model, inputs).workloads
    assert {one: sum(count for tuned, count in ranges.items() if sizes_within(tuned, one)) for one in fixed} == fixed


def test_a_float_that_varies_is_read_on_each_call(compiled):
    def scaled(a, factor):
        return a @ a * factor

    fast, a = compiled(scaled, dynamic=True), torch.randn(8, 8)
    for factor in (0.5, 3.0, 0.5):
        assert_same(fast(a, factor), scaled(a, factor))
        assert hits()


@pytest.mark.parametrize("frozen_by", ["no_grad", "requires_grad"])
def test_a_frozen_start_runs_on_kernels_and_the_rest_has_second_derivatives(compiled, frozen_by):
    backbone, head = nn.Linear(16, 24).requires_grad_(frozen_by == "no_grad"), nn.Linear(24, 4)

    def loss(x):
        with torch.set_grad_enabled(frozen_by != "no_grad"):
            features = backbone(x).relu()
        return head(features).tanh().square().sum() + features.sum()

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x), head.weight, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), head.weight)

    x = torch.randn(8, 16)
    with torch.enable_grad():
        assert_close(derivatives(compiled(loss)), derivatives(loss), atol=1e-3, rtol=1e-3)
    assert hits() == {"matmul 8 24 16 --epilogue bias,relu --constant b": 1}
