"""Exports for a GPU, in the real ONNX Runtime, whose CPU provider stands in for its CUDA provider."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import tunefarm
from tests.gpu.calls.kernels import binary_of
from tests.gpu.stand_in.cuda_provider import CudaProvider
from tests.gpu.stand_in.driver import DRIVER
from tests.support.onnx_models import default_kernel, export, node, random_feeds, saved, session, value, weight
from tunefarm.core.gpus import catalogued
from tunefarm.gpu_check import onnx_runtime

V100 = catalogued("v100")


@pytest.fixture
def provider():
    made = []
    DRIVER.launches = []
    yield lambda folder: made.append(CudaProvider(folder)) or made[-1]
    for one in made:
        one.close()
    assert not DRIVER.sticky


def layer(folder, rows="rows", depth=32):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "bias"], ["y"])]
    return saved(folder, nodes, [value("x", [rows, depth])], [weight("w", depth, 32), weight("bias", 32)])


def test_weights_are_packed_as_the_session_starts_and_calls_run_on_its_stream(tmp_path, provider):
    folder, _ = export(path := layer(tmp_path), {"rows": "1..70"}, V100, dtype="float16")
    cuda, theirs = provider(folder), session(path)
    assert cuda.declared == [("CUDAExecutionProvider", -2)] and len(DRIVER.launches) == 1
    for rows in (1, 33, 70):
        DRIVER.launches, feeds = [], random_feeds(theirs, {"rows": rows})
        np.testing.assert_allclose(cuda.session.run(None, feeds)[0], theirs.run(None, feeds)[0], atol=0.02)
        assert [one.stream for one in DRIVER.launches] == [cuda.stream]
    with pytest.raises(Exception, match="rows is 71"):
        cuda.session.run(None, random_feeds(theirs, {"rows": 71}))
    before, cuda.session = DRIVER.entered.copy(), None
    gc.collect()
    assert (DRIVER.entered - before).keys() >= {"cuMemFree", "cuModuleUnload"} and not DRIVER.contexts


def test_a_kernel_with_a_workspace_and_two_launches(tmp_path, provider):
    split = tunefarm.matmul(32, 32, 256, dtype="float16", epilogue="bias")
    nodes = [node("MatMul", ["x", "z"], ["h"]), node("Add", ["h", "bias"], ["y"])]
    path = saved(tmp_path, nodes, [value("x", [32, 256]), value("z", [256, 32])], [weight("bias", 32)])
    kernel = replace(default_kernel(split, V100), binary=binary_of(split))
    cuda = provider(export(path, None, V100, kernel_of=lambda *_: kernel, dtype="float16")[0])
    feeds = random_feeds(theirs := session(path), {})
    np.testing.assert_allclose(cuda.session.run(None, feeds)[0], theirs.run(None, feeds)[0], atol=0.1)
    assert [one.stream for one in DRIVER.launches] == [cuda.stream] * 2


def test_another_kind_of_gpu_or_a_full_one_gets_an_error(tmp_path, provider, monkeypatch):
    with pytest.raises(Exception, match="the kernels are for sm_75, which this GPU does not run"):
        provider(export(layer(tmp_path, 4), None, catalogued("t4"), folder=tmp_path / "t4")[0])
    monkeypatch.setattr(DRIVER, "free_bytes", 0)
    with pytest.raises(Exception, match="CUDA_ERROR_OUT_OF_MEMORY"):
        provider(export(layer(tmp_path, 4), None, V100)[0])


def test_the_check_for_real_gpus_passes_and_notices_a_launch_that_is_lost(provider, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "cuda_session", lambda folder, _: provider(folder).session)
    onnx_runtime.check(V100, 0, threads=1)
    monkeypatch.setattr(DRIVER, "execute", lambda *_: None, raising=False)
    with pytest.raises(tunefarm.TunefarmError, match="the export differs"):
        onnx_runtime.check(V100, 0, threads=1)
