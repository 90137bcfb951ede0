"""Convolutions through the backend, with batch norms folded in and the channels last between kernels."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tunefarm
from tests.support.models import assert_same, hits, reasons, small_resnet, to_onnx, traced, with_statistics


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_resnet_runs_on_kernels_and_copies_only_at_its_ends(compiled, memory_format, batch):
    model = small_resnet().to(memory_format=memory_format)
    x, fast = torch.randn(batch, 3, 32, 32).to(memory_format=memory_format), compiled(model)
    assert_same(fast(x), model(x))
    assert sum(hits().values()) == sum(isinstance(one, nn.Conv2d) for one in model.modules())
    with torch.profiler.profile() as profile:
        fast(x)
    names = [one.name for one in profile.events()]
    assert names.count("aten::copy_") <= 2 and not [name for name in names if "batch_norm" in name or "conv" in name]


def test_both_routes_give_the_same_workloads(one_thread, tmp_path):
    model, inputs = small_resnet(), (torch.randn(2, 3, 32, 32),)
    assert tunefarm.read_onnx(to_onnx(model, inputs, tmp_path / "m.onnx")).workloads == traced(model, inputs).workloads


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(5, 12, 4, padding="same"), (2, 5, 19)),
        (nn.Conv1d(9, 9, 3, groups=9, dilation=2, bias=False), (9, 19)),
        (nn.Conv2d(3, 2, (3, 2), stride=(2, 1), padding=(0, 2)), (2, 3, 9, 8)),
        (nn.Conv2d(16, 32, 3, groups=2, padding=1, padding_mode="reflect"), (1, 16, 6, 5)),
        (nn.Conv2d(16, 8, 4), (3, 16, 4, 4)),
    ],
)
def test_a_lone_convolution_keeps_eagers_strides(compiled, layer, shape):
    fast = compiled(layer)
    for x in (torch.randn(shape), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])):
        assert_same(fast(x), layer(x))
        assert len(hits()) == 1


def test_what_needs_eagers_strides_gets_them(compiled):
    first, second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def model(x):
        hidden = first(x)
        pooled = torch.max_pool2d(second(hidden).sin(), 2)
        return second(pooled), pooled.view(2, -1), second(hidden.cos()).as_strided((4, 4), (5, 1)), hidden[:, 1]

    x = torch.randn(2, 8, 6, 6)
    assert_same(compiled(model)(x), model(x))


@pytest.mark.parametrize("affine", [True, False])
def test_a_folded_batch_norm_follows_its_tensors_and_is_packed_once(compiled, packs, affine):
    model = with_statistics(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8, affine=affine), nn.SiLU()))
    fast, x = compiled(model), torch.randn(1, 8, 6, 6)
    tensors = [one for one in model.state_dict(keep_vars=True).values() if one.is_floating_point()]
    for changes, tensor in enumerate(tensors, 1):
        for _ in range(2):
            assert_same(fast(x), model(x))
        assert len(packs) == changes and "bias,silu" in next(iter(hits()))
        tensor.data.mul_(1.5)
    assert_same(fast(x), model(x))


def test_one_convolution_before_two_batch_norms(compiled, packs):
    model = with_statistics(nn.ModuleList([nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.BatchNorm1d(8)]))

    def both(x):
        return model[1](model[0](x)), model[2](model[0](x + 1))

    fast, x = compiled(both), torch.randn(2, 8, 9)
    for _ in range(2):
        assert_same(fast(x), both(x))
    assert len(packs) == 2


def test_a_batch_norm_in_training_is_not_folded(compiled):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    twin, x = copy.deepcopy(model), torch.randn(2, 8, 6, 6)
    assert_same(compiled(model)(x), twin(x))
    assert_same(model.state_dict(), twin.state_dict())


def test_the_batch_has_a_range_and_each_image_size_its_own_kernel(compiled):
    fast = compiled(model := small_resnet(), dynamic=True)
    for shape in ((2, 3, 32, 32), (5, 3, 32, 32), (3, 3, 24, 40)):
        assert_same(fast(x := torch.randn(shape)), model(x))
        assert hits() and all(name.startswith("conv2d 1..") for name in hits())


def test_under_autocast(compiled):
    model, x = small_resnet(), torch.randn(2, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(model)(x), model(x), atol=0.1, rtol=0.05)
    assert all("bfloat16" in name for name in hits())


def test_a_kernel_that_loses_its_race_leaves_its_neighbours_right(compiled, monkeypatch):
    monkeypatch.setattr(
        "tunefarm.pytorch.planning.fixed.speed_up", lambda site, *_, **__: 0.5 + (site.workload.taps == 1)
    )
    model, x = small_resnet(), torch.randn(2, 3, 32, 32)
    assert_same(compiled(model, compare=True)(x), model(x))
    assert {one.status for one in tunefarm.backend_reports()[-1].kernels} == {"hit", "slower"}


@pytest.mark.parametrize(
    ("layer", "rank", "reason"), [(nn.ConvTranspose2d(2, 2, 2), 2, "transposed"), (nn.Conv3d(2, 2, 2), 3, "more axes")]
)
def test_other_convolutions_stay_with_pytorch(compiled, layer, rank, reason):
    assert_same(compiled(layer)(x := torch.randn(1, 2, *[4] * rank)), layer(x))
    assert reason in reasons()


@pytest.mark.parametrize(
    ("equation", "shape"), [("...k,kn->...n", (8, 5)), ("...mk,...kn", (2, 8, 5)), ("bmk,kn", (8, 5))]
)
def test_an_einsum_may_have_an_ellipsis_or_no_output(compiled, equation, shape):
    a, b = torch.randn(2, 3, 8), torch.randn(shape)
    assert_same(compiled(lambda *both: torch.einsum(equation, *both))(a, b), torch.einsum(equation, a, b))
    assert len(hits()) == 1
