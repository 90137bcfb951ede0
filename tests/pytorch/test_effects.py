"""What a graph does beside computing its outputs: writes in place, custom operators, and PyTorch's modes."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.models import assert_same, hits
from tunefarm.runtime.chain import Chain

SEEN = []


@torch.library.custom_op("tunefarm_tests::record", mutates_args=())
def record(x: torch.Tensor) -> None:
    SEEN.append(float(x.sum()))


record.register_fake(lambda x: None)

WRITES = {
    "index_copy": lambda cache, row, slot: cache.index_copy_(0, slot, row),
    "index_put": lambda cache, row, slot: cache.__setitem__(slot, row),
    "slice": lambda cache, row, slot: cache[3:4].copy_(row),
    "select": lambda cache, row, slot: cache[3].copy_(row[0]),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_one_row_leaves_the_others_untouched(compiled, monkeypatch, write):
    """Another thread's write to another row, made while the graph runs, must survive."""
    layer, cache, run = nn.Linear(8, 8), torch.zeros(16, 8), Chain.run

    def after_a_write_elsewhere(*given):
        cache[9].add_(1)
        run(*given)

    def step(cache, x, slot):
        WRITES[write](cache, x, slot)
        return layer(cache)

    monkeypatch.setattr(Chain, "run", after_a_write_elsewhere)
    compiled(step)(cache, x := torch.randn(1, 8), torch.tensor([3]))
    assert hits() and torch.equal(cache[3], x[0]) and cache[9].tolist() == [1] * 8


def test_a_kernel_that_reads_a_tensor_before_it_is_written_gets_the_old_values(compiled):
    def function(cache, w, slot):
        product = cache @ w
        cache.index_copy_(0, slot, w[:1])
        return product.relu()

    cache, w, slot = torch.randn(8, 8), torch.randn(8, 8), torch.tensor([2])
    assert_same(compiled(function)(ours := cache.clone(), w, slot), function(cache, w, slot))
    assert hits() and torch.equal(ours, cache)


def test_inputs_that_overlap_in_numpys_memory_are_left_to_pytorch(compiled):
    def function(a, b):
        a.mul_(2)
        return b @ b

    shared, results = np.random.default_rng(0).random((9, 8), np.float32), []
    for run, array in ((compiled(function), shared.copy()), (function, shared.copy())):
        results.append(run(torch.from_numpy(array[:8]), torch.from_numpy(array[1:])))
    assert_same(*results)


def test_a_custom_operator_without_a_result_runs(compiled):
    layer, x = nn.Linear(8, 8), torch.ones(8, 8)
    SEEN.clear()
    compiled(lambda x: (record(x), layer(x))[1])(x)
    assert SEEN == [64]


def test_a_frozen_models_output_may_be_changed_in_place_with_gradients_on(compiled):
    frozen = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Flatten()).requires_grad_(False)
    shift = nn.Parameter(torch.zeros(32))
    with torch.enable_grad():
        hidden = compiled(frozen)(torch.randn(2, 4, 8))
        hidden += shift
        hidden.sum().backward()
    assert hits() and shift.grad.tolist() == [2] * 32


def test_modes_that_change_between_calls_or_inside_one_are_followed(compiled):
    fast, x = compiled(layer := nn.Linear(8, 8)), torch.randn(4, 8)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert fast(x).dtype == dtype

    def inside(mode):
        def function(x):
            with mode():
                return layer(x)

        return compiled(function)(x)

    assert inside(torch.enable_grad).requires_grad
    assert_same(inside(torch.inference_mode), layer(x))


def test_a_packed_weight_may_still_grow_in_place(compiled):
    compiled(layer := nn.Linear(8, 8))(torch.randn(4, 8))
    assert hits() and layer.weight.data.resize_(64, 8).shape == (64, 8)


def test_planning_one_small_graph_again_earns_no_warning(compiled, caplog):
    layer, x = nn.Linear(64, 64), torch.randn(32, 64)

    def function(x, small):
        y = layer(x)
        torch._dynamo.graph_break()
        return y, small + 1

    fast = compiled(function)
    with caplog.at_level(logging.WARNING, "tunefarm"):
        for size in (2, 3):
            fast(x, torch.ones(size))
    assert "tunefarm runs" not in caplog.text
