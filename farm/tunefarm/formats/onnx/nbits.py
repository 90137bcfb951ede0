"""ONNX Runtime's `MatMulNBits`. Its inputs are A, B [N, blocks, bytes], scales, zero points, g_idx and a bias."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tunefarm.core.dtypes import BFLOAT16, STORAGE, UINT8
from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import Node
from tunefarm.core.index import ceil_div
from tunefarm.core.workload import Array
from tunefarm.formats.integer_weights import QuantizedWeight, even_group, evenly_grouped, unpacked
from tunefarm.formats.onnx.graphs import MICROSOFT, all_graphs, attributes_of, kind_of
from tunefarm.formats.onnx.tensors import Tensor, stored_values

_INPUTS = ("A", "B", "scales", "zero_points", "g_idx", "bias")
_AGAIN = "quantize the model again with ONNX Runtime's default algorithm, in 4 or 8 bits"


@dataclass(frozen=True)
class _Blocks:
    bits: int
    size: int
    depth: int
    columns: int

    @property
    def count(self) -> int:
        return ceil_div(self.depth, self.size)


def lower_nbits(node: Node, source: onnx.NodeProto, tensors: Mapping[str, Tensor]) -> list[Node]:
    """Gives the node its op, or its refusal, and returns any that must come before it."""
    inputs = dict(zip(_named(source), node.inputs, strict=False))
    try:
        blocks = _checked(source, tensors)
        attributes = {"weights": f"int{blocks.bits}", "group": even_group(blocks.depth, blocks.size)}
    except InputError as error:
        node.refusal = str(error).partition(";")[0]
        return []
    operands = [inputs["A"], inputs["B"]]
    if "bias" not in inputs:
        node.op, node.inputs, node.attributes = "quantized_matmul", operands, attributes
        return []
    product = Node("quantized_matmul", operands, node.shape, node.dtype, attributes, node.label)
    node.op, node.inputs, node.label = "add", [product, inputs["bias"]], "Add"
    return [product]


def weight_readers(model: onnx.ModelProto, path: Path) -> dict[str, Callable[[], QuantizedWeight]]:
    """Returns a reader for each quantized weight, under the name of its input B."""
    return {node.input[1]: read for node, read in node_readers(model, path)}


def node_readers(model: onnx.ModelProto, path: Path) -> list[tuple[onnx.NodeProto, Callable[[], QuantizedWeight]]]:
    graphs = list(all_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    stored = {one.name: one for graph in graphs for one in graph.initializer}
    stored |= {
        node.output[0]: one.t
        for node in nodes
        for one in node.attribute
        if (node.op_type, one.name) == ("Constant", "value")
    }
    own = (node for node in nodes if kind_of(node) == (MICROSOFT, "MatMulNBits") and node.input[1:])
    return [(node, functools.partial(_read, node, stored, path)) for node in own]


def joined_name(node: onnx.NodeProto) -> str:
    """Names the one buffer of its integers, scales and zero points. Two nodes may share only some of those."""
    return f"{'+'.join(node.input[1:4])}/tunefarm_joined"


def _read(source: onnx.NodeProto, stored: Mapping[str, onnx.TensorProto], path: Path) -> QuantizedWeight:
    own = {name: stored[name] for name in source.input if name in stored}
    try:
        blocks = _checked(source, {name: Tensor(tuple(t.dims), t.data_type, weight=True) for name, t in own.items()})
        parts = {part: _values(own[name], path) for part, name in _named(source).items() if part in _INPUTS[1:4]}
        q = unpacked(parts["B"], blocks.bits).reshape(blocks.columns, -1)[:, : blocks.depth]
        zeros: Array = np.full(parts["scales"].shape, 1 << blocks.bits - 1, np.uint8)
        if "zero_points" in parts:
            zeros = unpacked(parts["zero_points"], blocks.bits)
        scales, zeros = (one.reshape(blocks.columns, -1).T for one in (parts["scales"], zeros))
        return evenly_grouped(blocks.bits, blocks.size, q.T, scales, zeros)
    except InputError as error:
        raise InputError(f"{path}, weight {source.input[1]!r}: {error}") from None


def _values(tensor: onnx.TensorProto, path: Path) -> Array:
    try:
        values = stored_values(tensor, path.parent)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"its values cannot be read ({cause}); copy the model again, with its data files") from None
    return values.astype(BFLOAT16.numpy) if tensor.data_type == onnx.TensorProto.BFLOAT16 else values


def _named(source: onnx.NodeProto) -> dict[str, str]:
    """The inputs that are given."""
    return {part: name for part, name in zip(_INPUTS, source.input, strict=False) if name}


def _checked(source: onnx.NodeProto, tensors: Mapping[str, Tensor]) -> _Blocks:
    attributes = attributes_of(source)
    sizes = [attributes.get("bits", 4), *(attributes.get(name, 0) for name in ("block_size", "K", "N"))]
    parts = {part: tensors.get(name, Tensor()) for part, name in _named(source).items()}
    if not (all(isinstance(size, int) and size > 0 for size in sizes) and {"A", "B", "scales"} <= set(parts)):
        raise InputError(f"it lacks an input, its K, its N or its block_size; {_AGAIN}")
    blocks = _Blocks(*sizes)
    if blocks.bits not in (4, 8):
        raise InputError(f"it has {blocks.bits}-bit weights; {_AGAIN}")
    if "g_idx" in parts:
        raise InputError(f"it has act-order (g_idx); {_AGAIN}")
    if attributes.get("weight_prepacked"):
        raise InputError(f"its weights are prepacked for one GPU; {_AGAIN}")
    _check_parts(blocks, parts)
    return blocks


def _check_parts(blocks: _Blocks, parts: Mapping[str, Tensor]) -> None:
    """Older files have flat scales and zero points, so only their counts must fit."""
    per_column = {
        "B": blocks.count * blocks.size * blocks.bits // 8,
        "scales": blocks.count,
        "zero_points": ceil_div(blocks.count * blocks.bits, 8),
    }
    for part, count in per_column.items():
        if (tensor := parts.get(part)) is None:
            continue
        if not tensor.weight or tensor.shape is None:
            raise InputError(f"its input {part} is not stored in the model; {_AGAIN}")
        if tensor.dtype not in (STORAGE if part == "scales" else (UINT8,)):
            raise InputError(f"its input {part} is {tensor.dtype}; {_AGAIN}")
        if np.prod(tensor.shape) != blocks.columns * count:
            raise InputError(f"its input {part} is {list(tensor.shape)}, not [{blocks.columns}, {count}]; {_AGAIN}")
