"""Turns an ONNX graph into nodes."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper

from tunefarm.core.graph.nodes import NOT_LAST_AXIS, Node
from tunefarm.formats.graphs.onnx_nbits import lower_nbits
from tunefarm.formats.graphs.onnx_shapes import Tensor, is_nbits

_SAME = (
    "MatMul",
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "Where",
    "Relu",
    "Sigmoid",
    "Erf",
    "Tanh",
    "Sqrt",
    "Reciprocal",
    "IsNaN",
)
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PERHAPS_IDLE = ("Identity", "Dropout", "Cast", "CastLike", "Expand")
_ROW_OPERATORS = {
    "Softmax": "softmax",
    "LayerNormalization": "layernorm",
    "RMSNormalization": "rmsnorm",
    "SimplifiedLayerNormalization": "rmsnorm",
}
_WANTED = ("MatMul", "MatMulNBits", "Gemm", "Einsum", "Attention", *_ROW_OPERATORS)


def read_nodes(model: onnx.ModelProto, tensors: Mapping[str, Tensor]) -> list[Node]:
    version = next((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), 1)
    nodes: list[Node] = []
    named: dict[str, Node] = {}

    def find(name: str) -> Node:
        if name not in named:
            nodes.append(named.setdefault(name, _given(name, tensors.get(name, Tensor()))))
        return named[name]

    for source in model.graph.node:
        outputs = [name for name in source.output if name]
        if all(tensors[name].values is not None or tensors[name].weight for name in outputs):
            continue
        inputs = [find(name) for name in (*source.input, *_captured(source)) if name]
        attributes = {one.name: helper.get_attribute_value(one) for one in source.attribute}
        first, *others = (_given(name, tensors[name]) for name in outputs)
        first.op, first.inputs, first.label = "other", inputs, source.op_type
        if source.domain in ("", "ai.onnx") and first.shape is not None:
            nodes += _lower(first, attributes, version, extra=len(outputs) > 1)
        elif is_nbits(source) and first.shape is not None:
            nodes += lower_nbits(first, source, tensors)
        elif first.shape is None and source.op_type in _WANTED:
            first.refusal = "its shape cannot be worked out"
        for other in others:
            other.op, other.inputs = "other", [first]
        nodes += [first, *others]
        named.update(zip(outputs, (first, *others), strict=True))
    nodes.append(Node("output", [find(one.name) for one in model.graph.output]))
    return nodes


def _given(name: str, tensor: Tensor) -> Node:
    values = tensor.values
    number = float(values.item()) if values is not None and values.size == 1 and values.dtype.kind in "fi" else None
    return Node("given", [], tensor.shape, tensor.dtype, {}, "", name, tensor.weight, number, lambda: values)


def _captured(node: onnx.NodeProto) -> list[str]:
    """What the graphs inside an If or a Loop read."""
    inner = [one for attribute in node.attribute for one in attribute.g.node]
    return [name for one in inner for name in (*one.input, *_captured(one))]


def _lower(node: Node, attributes: Mapping[str, Any], version: int, extra: bool) -> list[Node]:
    """Gives the node its op, and returns any that must come before it."""
    kind, inputs, rank = node.label, node.inputs, len(node.sizes)
    if kind in _SAME:
        node.op = kind.lower()
    elif kind in _RESHAPES:
        node.op, node.inputs = "reshape", inputs[:1]
    elif kind in _PERHAPS_IDLE and inputs[0].shape == node.shape:
        node.op, node.inputs = "identity" if inputs[0].dtype == node.dtype else "cast", inputs[:1]
        node.attributes = {"idle": True}
    elif kind == "Transpose":
        node.op, node.attributes = "transpose", {"order": tuple(attributes.get("perm", range(rank)[::-1]))}
    elif kind == "Gelu":
        node.op = "gelu_tanh" if attributes.get("approximate") == b"tanh" else "gelu"
    elif kind == "Swish" and attributes.get("alpha", 1) == 1:
        node.op = "silu"
    elif kind == "Einsum" and len(inputs) == 2:
        node.op, node.attributes = "einsum", {"equation": attributes["equation"].decode(errors="replace")}
    elif kind == "ReduceMean" and attributes.get("keepdims", 1):
        axes = inputs[1].known() if inputs[1:] else attributes.get("axes")
        node.op = "mean" if axes is not None and list(axes) in ([-1], [rank - 1]) else "other"
    elif kind in _ROW_OPERATORS:
        axis = attributes.get("axis", 1 if kind == "Softmax" and version < 13 else -1)
        node.op, node.attributes = _ROW_OPERATORS[kind], {"eps": attributes.get("epsilon", 1e-5)}
        if axis not in (-1, rank - 1):
            node.refusal = NOT_LAST_AXIS
        elif extra:
            node.refusal = "it has several outputs"
    elif kind == "Attention":
        node.op, node.attributes = (
            "attention",
            {"scale": attributes.get("scale"), "causal": bool(attributes.get("is_causal"))},
        )
        if extra or inputs[4:] or attributes.get("softcap"):
            node.refusal = "it has a cache, or a cap on its scores"
    elif kind == "Gemm":
        return _lower_gemm(node, attributes)
    return []


def _lower_gemm(node: Node, attributes: Mapping[str, Any]) -> list[Node]:
    if attributes.get("alpha", 1) != 1 or (node.inputs[2:] and attributes.get("beta", 1) != 1):
        node.refusal = "it has an alpha or a beta"
        return []
    operands, before = node.inputs[:2], []
    for place, name in enumerate(("transA", "transB")):
        if attributes.get(name):
            one = operands[place]
            operands[place] = Node("transpose", [one], one.sizes[::-1], one.dtype, {"order": (1, 0)})
            before.append(operands[place])
    if len(node.inputs) == 2:
        node.op, node.inputs = "matmul", operands
        return before
    product = Node("matmul", operands, node.shape, node.dtype, label=node.label)
    node.op, node.inputs, node.label = "add", [product, node.inputs[2]], "Add"
    return [*before, product]
