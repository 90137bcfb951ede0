"""A model that gets few kernels or none earns one warning, with its share and the main reason."""

import logging

import pytest
import torch
from torch import nn

import tunefarm
from tunefarm.pytorch.provider import KernelProvider


@pytest.fixture
def warnings(caplog):
    with caplog.at_level(logging.WARNING, "tunefarm"):
        yield lambda: [record.getMessage() for record in caplog.records if record.name == "tunefarm"]


class Broken(nn.Module):
    """A transposed convolution, which has no kernel, and a linear layer, with a graph break between."""

    def __init__(self, taps, outputs):
        super().__init__()
        self.stem, self.head = (
            nn.ConvTranspose1d(8, 8, taps, padding=taps // 2, bias=False),
            nn.Linear(8, outputs, bias=False),
        )

    def forward(self, x):
        x = self.stem(x.mT).mT.contiguous()
        torch._dynamo.graph_break()
        return self.head(x)


def test_convolutions_count_and_breaks_and_lengths_add_no_warnings(compiled, warnings):
    fast = compiled(Broken(taps=9, outputs=8))
    for length in (12, 9, 20):
        fast(torch.randn(2, length, 8))
    (text,) = warnings()
    assert "10% of this model's arithmetic" in text
    assert "convolution stays with PyTorch, since it is transposed" in text


def test_a_first_graph_without_kernels_earns_nothing_if_the_rest_has_them(compiled, warnings):
    compiled(Broken(taps=1, outputs=64))(torch.randn(2, 12, 8))
    assert [report.kernel_flops for report in tunefarm.backend_reports()] == [0, 2 * 24 * 8 * 64]
    assert not warnings()


def test_each_model_has_its_own_warning_and_reason(compiled, warnings):
    compiled(nn.Linear(8, 8).double())(torch.randn(4, 8).double())
    with torch.enable_grad():
        compiled(nn.Linear(8, 16))(torch.randn(4, 8))
    compiled(lambda x: x.sin())(torch.randn(4))
    for text, cause in zip(warnings(), ("float64", "torch.no_grad()", "sin stays"), strict=True):
        assert " 0% of" in text and cause in text


def test_misses_are_named_once_with_the_remedy(compiled, warnings, monkeypatch):
    monkeypatch.setattr(KernelProvider, "ranges", lambda *_: {})
    fast = compiled(nn.Linear(8, 16), dynamic=True)
    for rows in (4, 5, 6):
        fast(torch.randn(rows, 8))
    (text,) = warnings()
    assert "'trials': 64" in text and "matmul 4 16 8" in text


def test_a_farm_that_cannot_be_reached_is_the_reason(one_thread, warnings, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TRACKER", "no address")
    with torch.no_grad():
        torch.compile(Broken(taps=1, outputs=64), backend="tunefarm")(torch.randn(2, 12, 8))
    (text,) = warnings()
    assert "cannot look its kernels up" in text
