"""Compiled models in CUDA graphs."""

import gc
import weakref
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import tunefarm
from tests.gpu.calls.kernels import kernel_for
from tests.gpu.stand_in import torch_cuda
from tests.gpu.stand_in.driver import DRIVER
from tunefarm.gpu_check import pytorch_capture as graph_check
from tunefarm.pytorch import cuda_graphs
from tunefarm.pytorch.provider import KernelProvider

torch_cuda.install()


@pytest.fixture(autouse=True)
def full_card(monkeypatch):
    DRIVER.sticky, DRIVER.free_bytes = 0, 0
    monkeypatch.setattr(KernelProvider, "kernels", lambda _, wanted, device: {one: kernel_for(one) for one in wanted})
    torch._dynamo.reset()
    tunefarm.refresh()
    with torch.no_grad():
        yield
    assert not DRIVER.sticky


def new_layer():
    return nn.Linear(64, 32).half()


def compiled(model, compare=False, **more):
    return torch.compile(model, backend="tunefarm", options={"compare": compare}, **more)


def captured(fast, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fast(x)
    return graph, out


def assert_replays(graph, out, expected):
    out.fill_(torch.nan)
    graph.replay()
    torch.testing.assert_close(out, expected, atol=0.01, rtol=0.01)


def stepped(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=0.1, fused=True).step()


def test_a_replay_follows_each_change_of_a_weight_and_packs_only_then():
    fast, x = compiled(layer := new_layer()), torch.randn(32, 64).half()
    fast(x)
    layer.weight.neg_()
    graph, out = captured(fast, x)
    for change in [
        lambda: None,
        lambda: layer.load_state_dict(new_layer().state_dict()),
        lambda: (layer.load_state_dict(new_layer().state_dict()), fast(x)),
        lambda: stepped(layer),
        lambda: (layer.weight.data.neg_(), tunefarm.refresh(), fast(x), gc.collect()),
        lambda: stepped(layer),
    ]:
        change()
        assert_replays(graph, out, layer(x))
        DRIVER.launches = []
        graph.replay()
        assert not DRIVER.launches and len(graph.work) == 1


def test_a_replay_follows_a_batch_norm_that_is_folded_in():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)).eval()
    fast, x = compiled(model), torch.randn(2, 4, 12)
    fast(x)
    graph, out = captured(fast, x)
    for tensor in (model[1].running_mean, model[1].weight, model[0].weight):
        tensor.add_(0.5)
        assert_replays(graph, out, model(x))
        DRIVER.launches = []
        graph.replay()
        assert not DRIVER.launches


def test_a_graph_keeps_its_plan_and_copies_for_as_long_as_it_lives(monkeypatch):
    held, pack = [], tunefarm.Kernel.pack
    monkeypatch.setattr(
        tunefarm.Kernel, "pack", lambda *a, **k: (held.append(weakref.ref(one := pack(*a, **k))), one)[1]
    )
    layer, x = new_layer(), torch.randn(32, 64).half()
    fast = compiled(lambda x: nn.functional.linear(x, layer.weight, torch.ones(32, dtype=x.dtype)))
    expected = fast(x)
    graph, out = captured(fast, x)
    tunefarm.refresh()
    fast(x)
    gc.collect()
    assert_replays(graph, out, expected)
    del graph
    gc.collect()
    assert held[0]() is None


@pytest.mark.parametrize("cause", ["inference mode", "state_dict", "not packed"])
def test_a_weight_that_cannot_be_watched_is_packed_by_the_graph(caplog, cause):
    from tunefarm.pytorch.weights import _warn_of_packing_in_graph

    _warn_of_packing_in_graph.cache_clear()
    with torch.inference_mode(cause == "inference mode"), torch.no_grad():
        fast, x = compiled(layer := new_layer()), torch.randn(32, 64).half()
        kept = layer.state_dict() if cause == "state_dict" else None
        fast(x)
        if cause == "not packed":
            layer.weight.data = new_layer().weight.data
        graph, out = captured(fast, x)
        (kept["weight"] if kept else layer.weight).data.neg_()
        assert_replays(graph, out, layer(x))
    assert cause in caplog.text


def test_comparisons_that_make_the_host_wait_end_when_a_storage_is_no_longer_shared(monkeypatch):
    fast, x = compiled(layer := new_layer()), torch.randn(32, 64).half()
    kept = layer.state_dict()
    fast(x)
    kept["weight"].data.neg_()
    del kept
    monkeypatch.setattr(torch, "equal", None)
    torch.testing.assert_close(fast(x), layer(x), atol=0.01, rtol=0.01)


def test_a_size_that_is_first_seen_in_a_capture_stays_with_pytorch_for_that_graph_only():
    fast = compiled(new_layer(), compare=True, dynamic=True)
    fast(torch.randn(16, 64).half())
    captured(fast, x := torch.randn(8, 64).half())
    assert "captured before any call" in str(tunefarm.backend_reports()[-1].left_out)
    fast(x)
    assert tunefarm.backend_reports()[-1].kernels


def test_the_check_for_real_gpus_passes_and_notices_a_stale_weight(monkeypatch):
    assert graph_check.check_capture(0) is None
    monkeypatch.setattr(cuda_graphs, "before_each_replay", lambda update: None)
    assert graph_check.check_capture(0).endswith("after load_state_dict")


def test_the_check_for_real_gpus_captures_a_workspace(monkeypatch):
    built = Mock(wraps=graph_check.build_source)
    monkeypatch.setattr(graph_check, "build_source", built)
    assert graph_check.check_capture(0) is None
    assert any(call.args[1].entrypoint.workspace_bytes for call in built.call_args_list)
