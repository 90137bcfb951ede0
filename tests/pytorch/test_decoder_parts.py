"""The parts of a decoder, spelt in the ways that people spell them, and things that only look like them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tunefarm
from tests.support.models import assert_same, hits
from tunefarm.runtime.kernel import Kernel

attend = functional.scaled_dot_product_attention


def heads(queries=1, keys=9, batch=2):
    torch.manual_seed(0)
    return torch.randn(batch, 6, queries, 16), *(torch.randn(batch, 2, keys, 16) for _ in "kv")


def by_expanding(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(x.shape[0], 6, *x.shape[2:])


def spelt_out(q, k, v):
    return (q @ (by_expanding(k).transpose(2, 3) * 0.25)).softmax(-1) @ by_expanding(v)


GROUPED = {
    "enable_gqa": lambda q, k, v: attend(q, k, v, enable_gqa=True),
    "expand": lambda q, k, v: attend(q, by_expanding(k), by_expanding(v)),
    "repeat_interleave": lambda q, k, v: attend(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)),
    "spelt out": spelt_out,
}


@pytest.mark.parametrize("spelling", GROUPED)
def test_grouped_heads_are_read_with_no_copy(compiled, spelling):
    assert_same(compiled(GROUPED[spelling])(*heads()), GROUPED[spelling](*heads()))
    if (
        spelling != "enable_gqa" or torch.__version__ >= "2.9"
    ):  # Earlier, a CPU takes the float32 way of spelling it out.
        assert hits() == {"attention 2 6 1 16 --keys 9 --kv-heads 2": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: attend(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)),
        lambda q, k, v: attend(q, *(one[:, None].expand(-1, 3, -1, -1, -1).reshape(2, 6, 9, 16) for one in (k, v))),
        lambda q, k, v: attend(q, by_expanding(k), v.repeat(1, 3, 1, 1)),
    ],
)
def test_heads_that_repeat_in_another_order_are_not_taken_for_groups(compiled, function):
    assert_same(compiled(function)(*heads()), function(*heads()))
    assert hits() == {"attention 2 6 1 16 --keys 9": 1}


def test_one_kv_head_is_read_once(compiled):
    def function(q, k, v):
        return attend(q, k.expand(-1, 6, -1, -1), v.expand(-1, 6, -1, -1))

    q, k, v = heads()
    inputs = q, k[:, :1].contiguous(), v[:, :1].contiguous()
    assert_same(compiled(function)(*inputs), function(*inputs))
    assert hits() == {"attention 2 6 1 16 --keys 9 --kv-heads 1": 1}


def test_a_mask_for_each_head_and_one_aligned_with_the_last_key_are_found(compiled):
    def alibi(q, k, v, slopes):
        return attend(q, by_expanding(k), by_expanding(v), slopes[:, None, None] * torch.arange(9.0))

    def lower_right(q, k, v):
        return attend(q, by_expanding(k), by_expanding(v), torch.ones(4, 9, dtype=bool).tril(5))

    for function, more, option in (
        (alibi, [torch.randn(6)], "--mask --mask-per-head"),
        (lower_right, [], "--causal-lower-right"),
    ):
        assert_same(compiled(function)(*heads(4), *more), function(*heads(4), *more))
        assert hits() == {f"attention 2 6 4 16 --keys 9 --kv-heads 2 {option}": 1}


def test_a_slice_of_a_cache_reaches_the_kernel_where_it_lies(compiled, monkeypatch):
    def step(q, k, v, keys, values, length):
        keys[:, :, length - 1 : length], values[:, :, length - 1 : length] = k, v
        return attend(q, by_expanding(keys[:, :, :length]), by_expanding(values[:, :, :length]))

    seen, call = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *given: seen.append(given[2].data_ptr()) or call(*given))
    fast, ours = compiled(step, dynamic=True), heads(keys=40)[1:]
    theirs = [one.clone() for one in ours]
    for length in (7, 8, 23):
        assert_same(fast(*heads(keys=1), *ours, length), step(*heads(keys=1), *theirs, length))
    assert_same(ours, theirs)
    assert seen == [ours[0].data_ptr()] * 3
    assert len(tunefarm.backend_reports()) == 1


def turned(x, cos, sin, first=slice(8), second=slice(8, None)):
    return x * cos + torch.cat([-x[..., second], x[..., first]], -1) * sin


ROTARIES = {
    "heads second": (lambda x, c, s: turned(x.transpose(1, 2), c[:, None], s[:, None]), True),
    "heads third": (lambda x, c, s: turned(x, c[:, :, None], s[:, :, None], second=slice(-8, None)), True),
    "halves swapped": (lambda x, c, s: turned(x, c[:, :, None], s[:, :, None], slice(8, None), slice(8)), False),
    "interleaved": (
        lambda x, c, s: turned(x, c[:, :, None], s[:, :, None], slice(0, None, 2), slice(1, None, 2)),
        False,
    ),
    "angles for each head": (lambda x, c, s: turned(x, c[:, None], s[:, None]), False),
    "one sequence's angles": (lambda x, c, s: turned(x, c[:1, :, None], s[:1, :, None]), True),
}


@pytest.mark.parametrize("spelling", ROTARIES)
def test_only_a_true_rotary_embedding_is_fused(compiled, spelling):
    (function, found), inputs = (
        ROTARIES[spelling],
        (torch.randn(2, 3, 3, 16), torch.randn(2, 3, 16), torch.randn(2, 3, 16)),
    )
    assert_same(compiled(function)(*inputs), function(*inputs))
    assert hits() == ({"rotary 6 3 16": 1} if found else {})


@pytest.mark.parametrize(
    ("spelling", "epilogues"),
    [
        (lambda gate, up, x: functional.silu(gate(x)) * up(x), {"silu", "gate"}),
        (lambda gate, up, x: up(x) * functional.silu(gate(x)), {"", "silu,gate"}),
        (lambda gate, up, x: x.t()[:5] * gate(x[:5]), {"gate"}),
    ],
)
def test_a_gate_goes_into_the_later_projection(compiled, spelling, epilogues):
    inputs = nn.Linear(24, 24, bias=False), nn.Linear(24, 24, bias=False), torch.randn(24, 24)
    assert_same(compiled(spelling)(*inputs), spelling(*inputs))
    assert {name.partition("--epilogue ")[2].partition(" ")[0] for name in hits()} == epilogues


def test_an_attention_that_is_not_fused_costs_no_plan_or_kernel_for_each_step(compiled):
    def soft_capped(layer, q, k, v):
        return layer((q @ by_expanding(k).transpose(2, 3)).tanh().softmax(-1) @ by_expanding(v))

    fast, layer = compiled(soft_capped, dynamic=True), nn.Linear(16, 8)
    for keys in (7, 8, 9):
        assert_same(fast(layer, *heads(keys=keys)), soft_capped(layer, *heads(keys=keys)))
    assert len(tunefarm.backend_reports()) == 1
    assert list(hits()) == ["matmul 1..16384 8 16 --epilogue bias --constant b"]


def test_the_output_layer_takes_the_last_position_of_each_prompt(compiled):
    def last(layer, hidden):
        return layer(hidden[:, -1:])

    inputs = nn.Linear(16, 40, bias=False), torch.randn(3, 5, 16)
    assert_same(compiled(last)(*inputs), last(*inputs))
    assert list(hits().values()) == [1]
