"""A range's kernel on a GPU, from Python and through the backend."""

import numpy as np
import pytest
import torch
from torch import nn

import tunefarm
from tests.gpu.interpreted import space_on
from tests.gpu.stand_in import torch_cuda
from tests.gpu.stand_in.driver import DRIVER
from tests.gpu.stand_in.tensors import Tensor
from tests.support.einsums import assert_right
from tests.support.kernels import loaded
from tunefarm.core.dispatch import TableRow
from tunefarm.core.gpus import catalogued
from tunefarm.kernels.backends import build_source
from tunefarm.pytorch.provider import KernelProvider

torch_cuda.install()
LINEAR = tunefarm.matmul(range(1, 41), 32, 64, dtype="float16", epilogue="bias", constant="b").simplified()


@pytest.fixture(scope="module")
def kernel():
    """Up to 8 rows take split-K."""
    space = space_on("v100", LINEAR)
    small = {**space.default(), "block_rows": 16, "block_columns": 32, "block_depth": 32}
    variants = [space.repair({**small, "split_depth": splits}) for splits in (2, 1)]
    source = space.join(variants, [TableRow((8,), 0), TableRow((40,), 1)])
    return loaded(LINEAR, build_source(catalogued("v100"), source).binary)


@pytest.mark.parametrize("kind", ["torch", "dlpack", "numpy"])
def test_the_variant_its_grid_and_its_workspace_follow_from_the_tensors(kernel, kind):
    a, b, bias = LINEAR.at([40]).make_inputs(np.random.default_rng(0))
    packed = kernel.pack(b)
    for rows, grids in ((3, [2, 1]), (8, [2, 1]), (9, [1]), (33, [3]), (3, [2, 1])):
        DRIVER.launches = []
        if kind == "torch":
            out = kernel(torch.from_numpy(a[:rows]).cuda(), packed, torch.from_numpy(bias).cuda()).cpu().numpy()
        elif kind == "dlpack":
            out = kernel(Tensor(a[:rows], 0), packed, Tensor(bias, 0), out=Tensor(np.zeros((rows, 32), "f2"), 0)).array
        else:
            out = kernel(a[:rows], packed, bias)
        assert_right(LINEAR.at([rows]), [a[:rows], b, bias], out)
        assert [one.grid[0] for one in DRIVER.launches] == grids


def test_a_call_outside_the_range_queues_nothing(kernel):
    a, b, bias = (torch.from_numpy(one).cuda() for one in LINEAR.at([41]).make_inputs(np.random.default_rng(0)))
    kernel(a[:5], packed := kernel.pack(b), bias)
    DRIVER.launches = []
    with pytest.raises(tunefarm.InputError, match=r"outside the range 1\.\.40"):
        kernel(a, packed, bias)
    assert DRIVER.launches == []


def test_a_graph_may_be_captured_at_a_size_that_no_call_has_had(kernel, monkeypatch):
    monkeypatch.setattr(KernelProvider, "ranges", lambda _, needs, device: dict.fromkeys(needs, kernel))
    layer = nn.Linear(64, 32).half()
    fast = torch.compile(layer, backend="tunefarm", dynamic=True, options={"compare": False})
    with torch.no_grad():
        fast(torch.randn(20, 64).half())
        x = torch.randn(5, 64).half()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = fast(x)
        graph.replay()
        assert [use.status for one in tunefarm.backend_reports() for use in one.kernels] == ["hit"]
        assert "captured before" not in str(tunefarm.backend_reports())
        torch.testing.assert_close(out, layer(x), atol=0.01, rtol=0.01)
