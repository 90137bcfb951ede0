"""Checks an export in ONNX Runtime's CUDA provider, against the original model on its CPU provider."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tunefarm.core.errors import TunefarmError
from tunefarm.core.target import Target
from tunefarm.formats.onnx.file import read_onnx
from tunefarm.formats.onnx_export import LIBRARY, MODEL
from tunefarm.formats.onnx_export.writing import write_model
from tunefarm.gpu_check.building import default_kernel

_WIDTH, _LENGTH, _BATCHES, _TOLERANCE = 32, 20, (1, 3, 2, 4), 0.03


def check(target: Target, ordinal: int, threads: int = 4) -> None:
    """Raises unless every site is taken, and several threads at once get right results."""
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(_model(), source := Path(scratch, "source.onnx"))
        network = read_onnx(source, {"batch": range(1, max(_BATCHES) + 1)}, dtype="float16")
        assert network.source
        kernels = {one: default_kernel(one, target) for one in network.workloads}
        report = write_model(Path(scratch), network.source, kernels, compare=False)
        if not report or report.operators != sum(network.workloads.values()):
            raise TunefarmError(f"the export lacks operators: {report}")
        ours, theirs = (
            cuda_session(Path(scratch), ordinal),
            onnxruntime.InferenceSession(source, None, ["CPUExecutionProvider"]),
        )
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.standard_normal((batch, _WIDTH, _LENGTH), np.float32)} for batch in _BATCHES * threads]
    with ThreadPoolExecutor(threads) as runners:
        results = list(runners.map(lambda own: ours.run(None, own)[0], feeds))
    for own, found in zip(feeds, results, strict=True):
        if not (error := np.abs(found - theirs.run(None, own)[0]).max()) <= _TOLERANCE:
            raise TunefarmError(f"at a batch size of {len(found)}, the export differs from the model by {error:.3g}")


def cuda_session(folder: Path, ordinal: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / LIBRARY))
    providers = [("CUDAExecutionProvider", {"device_id": ordinal}), "CPUExecutionProvider"]
    return onnxruntime.InferenceSession(folder / MODEL, options, providers)


def _model() -> onnx.ModelProto:
    """ONNX Runtime's own kernels run between ours, so a launch on another stream would show."""
    nodes = [
        helper.make_node("Conv", ["x", "filters", "bias"], ["features"], pads=[1, 1]),
        helper.make_node("Transpose", ["features"], ["tokens"], perm=[0, 2, 1]),
        helper.make_node("Sin", ["tokens"], ["bent"]),
        helper.make_node("MatMul", ["bent", "w"], ["projected"]),
        helper.make_node("Softsign", ["projected"], ["bounded"]),
        helper.make_node("LayerNormalization", ["bounded", "bias", "bias"], ["y"]),
    ]
    rng, shapes = np.random.default_rng(1), {"filters": (_WIDTH, _WIDTH, 3), "bias": (_WIDTH,), "w": (_WIDTH, _WIDTH)}
    weights = [
        numpy_helper.from_array(rng.uniform(-0.3, 0.3, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", _WIDTH, _LENGTH])
    graph = helper.make_graph(
        nodes, "check", [x], [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)], weights
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
