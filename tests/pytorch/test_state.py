"""Weights, buffers and caches that change between calls are read as they are now."""

import copy
import gc

import pytest
import torch
from torch import nn

import tunefarm
from tests.support.models import assert_same, hits, reasons
from tunefarm.pytorch import weights

WIDTH = 320  # Too large for a weight to be compared whole.


def stepped(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=0.1, fused=True).step()


def offloaded(layer):
    storage = layer.weight.untyped_storage()
    size_bytes = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size_bytes)
    layer.weight.data.normal_()


def through_numpy(layer):
    layer.weight.detach().numpy()[...] += 1


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.add_(1),
    "one element of data": lambda layer: (layer.weight.data[7, 9].add_(1), tunefarm.refresh()),
    "data assigned": lambda layer: setattr(layer.weight, "data", torch.randn(WIDTH, WIDTH)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(WIDTH, WIDTH))),
    "loaded": lambda layer: layer.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict()),
    "assigned": lambda layer: layer.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict(), assign=True),
    "moving average": lambda layer: torch._foreach_lerp_([layer.weight.data], [torch.randn(WIDTH, WIDTH)], 0.1),
    "fused optimiser": stepped,
    "offloaded": offloaded,
    "numpy": through_numpy,
    "refreshed": lambda _: tunefarm.refresh(),
}


def assert_close_to_eager(fast, layer, x):
    torch.testing.assert_close(fast(x), layer(x), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_is_packed_once_and_again_after_each_change(compiled, packs, mode):
    with mode():
        fast, x = compiled(layer := nn.Linear(WIDTH, WIDTH)), torch.randn(4, WIDTH)
        fast(x)
        for count, (name, change) in enumerate(CHANGES.items(), 2):
            change(layer)
            assert_close_to_eager(fast, layer, x)
            assert_close_to_eager(fast, layer, x)
            assert len(packs) == count, name


def test_a_weight_that_is_transposed_where_it_lies_is_read_that_way(compiled):
    fast, x = compiled(layer := nn.Linear(16, 16)), torch.randn(4, 16)
    fast(x)
    layer.weight.data = layer.weight.data.t()
    assert_same(fast(x), layer(x))


def test_parameters_in_one_flat_buffer_follow_it_and_are_not_packed_needlessly(compiled, packs):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)), torch.randn(4, WIDTH)
    fast, flat = compiled(model), nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    for count, place in enumerate((5, -WIDTH - 5, 11), 2):
        flat[place] += 1
        assert_close_to_eager(fast, model, x)
        assert_close_to_eager(fast, model, x)
        assert len(packs) == count


@pytest.mark.parametrize("width", [16, WIDTH])
@pytest.mark.parametrize("memory", ["numpy's", "seen by numpy", "shared", "a file's"])
def test_a_weight_in_memory_that_others_can_write_is_watched(compiled, packs, tmp_path, memory, width):
    layer, x = nn.Linear(width, width), torch.randn(4, width)
    if memory == "numpy's":
        layer.weight.data = torch.from_numpy(layer.weight.detach().numpy().copy())
    elif memory == "shared":
        layer.share_memory()
    elif memory == "a file's":
        torch.save(layer.state_dict(), tmp_path / "weights.pt")
        layer.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    array, fast = layer.weight.detach().numpy(), compiled(layer)
    fast(x)
    array[(3, 5) if width < WIDTH else ...] += 1
    assert_close_to_eager(fast, layer, x)
    assert_close_to_eager(fast, layer, x)
    assert len(packs) == 2


def test_swapped_and_functional_weights_are_used(compiled):
    fast, x = compiled(layer := nn.Linear(16, 16)), torch.randn(4, 16)
    fast(x)
    # This is the step of `swap_tensors` that follows its checks, which Dynamo's own weak references would fail.
    torch._C._swap_tensor_impl(layer.weight, nn.Parameter(torch.randn(16, 16)))
    assert_same(fast(x), layer(x))
    for weight in torch.randn(2, 16, 16):
        given = {"_orig_mod.weight": nn.Parameter(weight)}
        assert_same(torch.func.functional_call(fast, given, x), x @ weight.T + layer.bias)


class Cache(nn.Module):
    def __init__(self, writer):
        super().__init__()
        self.writer, self.keys = writer, nn.Buffer(torch.zeros(WIDTH, WIDTH))

    def store(self, x, slot):
        self.keys.index_copy_(0, slot, x[:1])

    def forward(self, x, slot):
        before = x @ self.keys.T
        if self.writer == "eager code":
            torch.compiler.disable(self.store)(x, slot)
        else:
            self.store(x, slot)
        if self.writer == "another graph":
            torch._dynamo.graph_break()
        return before, x @ self.keys.T


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("writer", ["this graph", "another graph", "eager code"])
def test_a_cache_is_read_as_it_was_last_written(compiled, mode, writer):
    with mode():
        plain, fast = Cache(writer), compiled(ours := Cache(writer))
        for slot in torch.tensor([[3], [200], [3]]):
            x = torch.randn(4, WIDTH)
            torch.testing.assert_close(fast(x, slot), plain(x, slot), atol=1e-3, rtol=1e-4)
            assert torch.equal(ours.keys, plain.keys)
    assert ["--constant" in workload for workload in hits()] == [writer != "this graph"]


def test_a_buffer_may_grow_in_place(compiled):
    layer, x = nn.Module(), torch.randn(4, 16)
    layer.keys = nn.Buffer(torch.randn(8, 16))
    fast = compiled(lambda x: x @ layer.keys.T)
    fast(x)
    layer.keys.resize_(24, 16).normal_()
    assert_same(fast(x), x @ layer.keys.T)


@pytest.mark.parametrize("written", [False, True])
def test_a_tensor_with_a_static_address_is_a_constant_unless_the_graph_writes_it(compiled, written):
    def function(x, slot):
        return x @ (keys.index_copy_(0, slot, x[:1]) if written else keys).T

    keys, fast = torch.randn(8, 16), compiled(function)
    torch._dynamo.mark_static_address(keys, guard=True)
    for slot in torch.tensor([[3], [5]]):
        keys.data[0] += 1
        assert_same(fast(x := torch.randn(4, 16), slot), x @ keys.T)
    assert ["--constant" in workload for workload in hits()] == [not written]
    keys.resize_(12, 16).normal_()
    assert_same(fast(x, slot), x @ keys.T)


def test_inputs_that_come_to_share_memory_are_left_to_pytorch(compiled):
    def function(a, b):
        a.mul_(2)
        return b @ b

    fast, shared = compiled(function), torch.randn(9, 8)
    fast(torch.randn(8, 8), torch.randn(8, 8))
    assert hits()
    ours, theirs = shared.clone(), shared.clone()
    assert_same(fast(ours[:8], ours[1:]), function(theirs[:8], theirs[1:]))
    assert "shares memory" in reasons()


def test_a_model_whose_weights_are_watched_can_be_saved_and_copied(compiled, tmp_path):
    compiled(layer := nn.Linear(WIDTH, WIDTH))(x := torch.randn(4, WIDTH))
    torch.save(layer, tmp_path / "layer.pt")
    for other in (copy.deepcopy(layer), torch.load(tmp_path / "layer.pt", weights_only=False)):
        assert torch.equal(other(x), layer(x))


def test_a_dead_weights_copy_is_freed(compiled, packs):
    fast = compiled(layer := nn.Linear(32, 48))
    fast(torch.randn(8, 32))
    assert packs[0]() is not None
    layer.weight.data = torch.randn(48, 32)
    gc.collect()
    assert packs[0]() is None


@pytest.mark.parametrize(
    "draw",
    [lambda x: torch.rand(3) * 2, lambda x: nn.functional.dropout(x, 0.5), lambda x: x.clone().uniform_(), lambda x: x],
)
def test_the_random_stream_moves_as_in_eager(compiled, draw):
    layer, x = nn.Linear(8, 8), torch.ones(8, 8)

    def noisy(x):
        draw(x)
        return layer(x) + torch.rand(8, 8)

    results = []
    for function in (compiled(noisy), noisy):
        torch.manual_seed(0)
        results.append(function(x))
    assert_same(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_usual_large_weight_is_only_sampled_in_the_race_and_in_use(compiled, monkeypatch, mode):
    wholes, snapshot = [], weights._Snapshot
    monkeypatch.setattr(weights, "_Snapshot", lambda weight, whole: wholes.append(whole) or snapshot(weight, whole))
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(4, WIDTH)
    with mode():
        for compare in (True, False):
            compiled(layer, compare=compare)(x)
    assert wholes == [False, False]
