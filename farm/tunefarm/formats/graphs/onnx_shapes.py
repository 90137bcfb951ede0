"""Works out every shape in an ONNX graph for given sizes. Exporters compute shapes with operators, so those are run."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from tunefarm.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, STORAGE, UINT8
from tunefarm.core.workload import Array

_MAX_VALUES = 1 << 22
_MAX_STORED = 1 << 12
_MAX_SHAPE_DATA = 64
_LIKE_THEIR_INPUT = ("SimplifiedLayerNormalization", "RMSNormalization", "Swish")
"""ONNX Runtime's own operators, and those that an older onnx has no schema for."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...] | None = None
    kind: int = 0
    """ONNX's number for its element type."""
    values: Array | None = None
    weight: bool = False

    @property
    def dtype(self) -> str:
        if self.kind == onnx.TensorProto.BFLOAT16:  # onnx 1.17 calls it float32.
            return BFLOAT16
        return str(helper.tensor_dtype_to_np_dtype(self.kind)) if self.kind else "of an unknown type"


def declared(value: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> Tensor:
    return _typed(value.type, sizes)


def infer(
    model: onnx.ModelProto, inputs: Mapping[str, Tensor], sizes: Mapping[str, int], folder: Path
) -> dict[str, Tensor]:
    graph, opsets = model.graph, {one.domain: one.version for one in model.opset_import}
    noted = {value.name: declared(value, sizes) for value in (*graph.value_info, *graph.output)}
    tensors = {**inputs, **{one.name: _stored(one, folder) for one in graph.initializer}}
    for node in graph.node:
        given = {name: tensors.get(name, Tensor()) for name in node.input if name}
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            found = {node.output[0]: _stored(node.attribute[0].t, folder)}
        elif is_nbits(node):
            found = _nbits_output(node, given)
        else:
            found = _outputs(node, given, opsets)
        for name in node.output:
            tensors[name] = (
                found[name] if name in found and found[name].shape is not None else noted.get(name, Tensor())
            )
    return tensors


def is_nbits(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")


def _typed(kind: onnx.TypeProto, sizes: Mapping[str, int]) -> Tensor:
    tensor = kind.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param, -1) for dim in tensor.shape.dim]
    return Tensor(tuple(shape) if tensor.HasField("shape") and min(shape, default=0) >= 0 else None, tensor.elem_type)


def _stored(tensor: onnx.TensorProto, folder: Path) -> Tensor:
    """Large floats and bytes are weights, whose values do not matter, unless they have a mask's four axes."""
    count, values = math.prod(tensor.dims), None
    like_weight = Tensor(kind=tensor.data_type).dtype in (*STORAGE, FLOAT64, UINT8) and len(tensor.dims) != 4
    if count <= (_MAX_STORED if like_weight else _MAX_VALUES):
        with contextlib.suppress(OSError, onnx.checker.ValidationError):  # Its own file need not have come along.
            values = stored_values(tensor, folder)
    return Tensor(tuple(tensor.dims), tensor.data_type, values, True)


def stored_values(tensor: onnx.TensorProto, folder: Path) -> Array:
    values = numpy_helper.to_array(tensor, str(folder))
    if tensor.data_type == onnx.TensorProto.BFLOAT16 and tensor.raw_data:  # onnx 1.17 misreads these bytes.
        values = np.frombuffer(tensor.raw_data, BFLOAT16.numpy).reshape(tensor.dims)
    return _widened(values, tensor.data_type)


def _widened(values: Array, kind: int) -> Array:
    """bfloat16 values are kept as float32, since each version of onnx has its own array type for them."""
    if kind == onnx.TensorProto.BFLOAT16 and values.itemsize == BFLOAT16.item_bytes:
        return values.view(BFLOAT16.numpy).astype(FLOAT32.numpy)
    return values


def _nbits_output(node: onnx.NodeProto, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    a, sizes = given[node.input[0]], {one.name: one.i for one in node.attribute}
    if not (a.shape and "K" in sizes and "N" in sizes):
        return {}
    if a.shape[-1] != sizes["K"]:
        raise ValueError(f"a MatMulNBits with K={sizes['K']} is given {list(a.shape)}")
    return {node.output[0]: Tensor((*a.shape[:-1], sizes["N"]), a.kind)}


def _outputs(node: onnx.NodeProto, given: Mapping[str, Tensor], opsets: Mapping[str, int]) -> dict[str, Tensor]:
    if node.domain not in ("", "ai.onnx") or any(one.shape is None or not one.kind for one in given.values()):
        return {}
    if node.op_type in _LIKE_THEIR_INPUT:
        return {node.output[0]: Tensor(given[node.input[0]].shape, given[node.input[0]].kind)}
    version = opsets.get("") or opsets.get("ai.onnx", 1)
    # A model of this node alone. Inference on a bare node fails for operators that ONNX defines as functions.
    small = {
        name: one.values
        for name, one in given.items()
        if one.values is not None and one.values.size <= _MAX_SHAPE_DATA and one.dtype != BFLOAT16
    }
    inputs = [
        helper.make_tensor_value_info(name, one.kind, one.shape) for name, one in given.items() if name not in small
    ]
    graph = helper.make_graph(
        [node], "node", inputs, [], [numpy_helper.from_array(one, name) for name, one in small.items()]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
    strict = not any(attribute.HasField("g") for attribute in node.attribute)
    found = {
        one.name: _typed(one.type, {})
        for one in shape_inference.infer_shapes(model, strict_mode=strict).graph.value_info
    }
    weight = bool(given) and all(one.weight for one in given.values())
    values = _evaluate(node, given, found, version)
    return {
        name: Tensor(values[name].shape if name in values else one.shape, one.kind, values.get(name), weight)
        for name, one in found.items()
    }


def _evaluate(
    node: onnx.NodeProto, given: Mapping[str, Tensor], found: Mapping[str, Tensor], version: int
) -> dict[str, Array]:
    """Only what is small, certain and quick. The reference's failures come in any kind, and only leave a gap."""
    feeds = {name: one.values for name, one in given.items()}
    if node.op_type in ("Shape", "Size"):
        feeds = {name: np.broadcast_to(np.int8(0), one.shape or ()) for name, one in given.items()}
    bounded = all(one.shape is not None and math.prod(one.shape) <= _MAX_VALUES for one in found.values())
    nested = any(attribute.HasField("g") for attribute in node.attribute)
    if bounded and not nested and "Random" not in node.op_type and all(one is not None for one in feeds.values()):
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            inputs, outputs = ([helper.make_empty_tensor_value_info(name) for name in one] for one in (feeds, found))
            results = ReferenceEvaluator(helper.make_graph([node], "", inputs, outputs), {"": version}).run(None, feeds)
            pairs = zip(found.items(), results, strict=True)
            return {name: _widened(np.asarray(values), one.kind) for (name, one), values in pairs}
    return {}
