"""Turns one of a model's graphs, at one set of sizes, into the nodes on which patterns match."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx

from tunefarm.core.graph.nodes import NOT_LAST_AXIS, Node
from tunefarm.core.operators.convolution.windows import Window, same_padding
from tunefarm.formats.onnx.graphs import MICROSOFT, at, attributes_of, kind_of, reads_of
from tunefarm.formats.onnx.inference import Model, Step
from tunefarm.formats.onnx.nbits import lower_nbits
from tunefarm.formats.onnx.schemas import is_known
from tunefarm.formats.onnx.tensors import Tensor

_ARITHMETIC = ("MatMul", "Add", "Sub", "Mul", "Div", "Pow", "Where")
_FUNCTIONS = ("Relu", "Sigmoid", "Erf", "Tanh", "Sqrt", "Reciprocal", "IsNaN")
_ROW_OPERATORS = {
    "Softmax": "softmax",
    "LayerNormalization": "layernorm",
    "RMSNormalization": "rmsnorm",
    "SimplifiedLayerNormalization": "rmsnorm",
}
_KERNEL_OPS = ("MatMul", "MatMulNBits", "Einsum", "Conv", "Attention", *_ROW_OPERATORS)
_Attributes = Mapping[str, Any]


class Lowering:
    def __init__(
        self, model: Model, graph: str, steps: Sequence[Step], tensors: Mapping[str, Tensor], varying: Collection[str]
    ) -> None:
        """`varying` has the values that are worked out from ranged sizes."""
        self._model, self._tensors, self._varying = model, tensors, varying
        self.nodes: list[Node] = []
        self._named: dict[str, Node] = {}
        self._rules: dict[str, Callable[[Node, onnx.NodeProto, _Attributes], None]] = {
            **dict.fromkeys((*_ARITHMETIC, *_FUNCTIONS), self._same),
            **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), self._reshape),
            **dict.fromkeys(("Identity", "Dropout", "Cast", "CastLike", "Expand"), self._maybe_noop),
            **dict.fromkeys(("Gelu", "FastGelu", "Swish", "QuickGelu"), self._activation),
            **dict.fromkeys(_ROW_OPERATORS, self._row_operator),
            "Transpose": self._transpose,
            "Einsum": self._einsum,
            "ReduceMean": self._mean,
            "Attention": self._attention,
            "Conv": self._convolution,
            "BatchNormalization": self._batch_norm,
            "MatMulNBits": self._quantized_product,
        }
        heavy = {step.fused.output[0] for step in steps if step.fused and step.node.op_type in _KERNEL_OPS}
        for step in steps:
            self._lower(step, _label(step, heavy))
        self.nodes.append(Node("output", [self._find(one.name) for one in model.graphs[graph].output]))

    def _find(self, name: str) -> Node:
        if name not in self._named:
            self.nodes.append(self._named.setdefault(name, self._given(name)))
        return self._named[name]

    def _given(self, name: str) -> Node:
        tensor = self._tensors.get(name, Tensor())
        values, number = None if tensor.overridable else tensor.values, None
        if values is not None and values.size == 1 and values.dtype.kind in "fi" and name not in self._varying:
            number = float(values.item())
        return Node("given", [], tensor.shape, tensor.dtype, {}, "", name, tensor.weight, number, lambda: values)

    def _lower(self, step: Step, label: str) -> None:
        source, outputs = step.node, [name for name in step.node.output if name]
        if all(self._tensors[name].values is not None or self._tensors[name].weight for name in outputs):
            return
        inputs = list(map(self._find, reads_of(source)))
        first, *others = map(self._given, outputs)
        first.op, first.inputs, first.label, first.refusal = "other", inputs, label, step.refusal
        rule = self._rules.get(source.op_type) if is_known(source) and not step.refusal else None
        if rule and any(one.shape is None for one in (first, *inputs[:1])):
            first.refusal = "its shape cannot be worked out" if source.op_type in _KERNEL_OPS else ""
        elif rule and not (source.output[0] and self._model.read.isdisjoint(outputs[1:])):
            first.refusal = "it has several outputs"
        elif rule:
            rule(first, source, attributes_of(source))
        for other in others:
            other.op, other.inputs = "other", [first]
        self.nodes += [first, *others]
        self._named.update(zip(outputs, (first, *others), strict=True))

    def _same(self, node: Node, source: onnx.NodeProto, _: _Attributes) -> None:
        node.op = source.op_type.lower()

    def _reshape(self, node: Node, *_: object) -> None:
        if node.count != node.inputs[0].count:
            raise ValueError(f"{list(node.inputs[0].sizes)} cannot be reshaped to {list(node.sizes)}")
        node.op, node.inputs = "reshape", node.inputs[:1]

    def _maybe_noop(self, node: Node, source: onnx.NodeProto, _: _Attributes) -> None:
        x, training = node.inputs[0], at(source.input, 2)
        if x.shape == node.shape and not (training and ((on := self._find(training).known()) is None or on.any())):
            node.op, node.inputs, node.attributes = "identity" if x.dtype == node.dtype else "cast", [x], {"idle": True}

    def _activation(self, node: Node, source: onnx.NodeProto, attributes: _Attributes) -> None:
        if source.op_type in ("Gelu", "FastGelu"):
            node.op = (
                "gelu_tanh" if source.op_type == "FastGelu" or attributes.get("approximate") == b"tanh" else "gelu"
            )
        elif attributes.get("alpha", 1.702 if kind_of(source)[0] == MICROSOFT else 1) == 1:
            node.op = "silu"

    def _transpose(self, node: Node, _: onnx.NodeProto, attributes: _Attributes) -> None:
        node.op, node.attributes = "transpose", {"order": tuple(attributes.get("perm", range(len(node.sizes))[::-1]))}

    def _einsum(self, node: Node, _: onnx.NodeProto, attributes: _Attributes) -> None:
        if len(node.inputs) == 2:
            node.op, node.attributes = "einsum", {"equation": attributes["equation"].decode(errors="replace")}

    def _mean(self, node: Node, _: onnx.NodeProto, attributes: _Attributes) -> None:
        axes = node.inputs[1].known() if node.inputs[1:] else attributes.get("axes")
        if attributes.get("keepdims", 1) and axes is not None and list(axes) in ([-1], [len(node.sizes) - 1]):
            node.op = "mean"

    def _row_operator(self, node: Node, source: onnx.NodeProto, attributes: _Attributes) -> None:
        axis = attributes.get("axis", 1 if source.op_type == "Softmax" and self._model.opset < 13 else -1)
        node.op, node.attributes = _ROW_OPERATORS[source.op_type], {"eps": attributes.get("epsilon", 1e-5)}
        if axis not in (-1, len(node.sizes) - 1):
            node.refusal = NOT_LAST_AXIS

    def _attention(self, node: Node, _: onnx.NodeProto, attributes: _Attributes) -> None:
        node.op = "attention"
        node.attributes = {"scale": attributes.get("scale"), "causal": bool(attributes.get("is_causal"))}
        if node.inputs[3:] and node.inputs[3].sizes[-1:] != node.inputs[1].sizes[-2:-1]:
            node.refusal = "its mask is shorter than its keys"

    def _convolution(self, node: Node, _: onnx.NodeProto, attributes: _Attributes) -> None:
        sizes, taps = (one.sizes[2:] for one in node.inputs[:2])
        stride, dilation = (attributes.get(name, [1] * len(sizes)) for name in ("strides", "dilations"))
        padding, auto = attributes.get("pads", 0), attributes.get("auto_pad", b"NOTSET")
        if auto in (b"SAME_UPPER", b"SAME_LOWER"):
            pairs = list(map(same_padding, windows := list(map(Window, sizes, taps, stride, dilation))))
            padding = [pair[end] for end in ((0, 1) if auto == b"SAME_UPPER" else (1, 0)) for pair in pairs]
            if any(one.reach - 1 - (one.size - 1) % one.stride < -1 for one in windows):
                node.refusal = "its auto_pad would crop the input, which runtimes do in different ways"
        node.op = "convolution"
        node.attributes = {"stride": stride, "dilation": dilation, "groups": attributes.get("group", 1)}
        node.attributes["padding"] = 0 if auto == b"VALID" else padding

    def _batch_norm(self, node: Node, _: onnx.NodeProto, attributes: _Attributes) -> None:
        if math.isfinite(eps := attributes.get("epsilon", 1e-5)) and len(node.inputs) == 5:
            node.op, node.attributes = "batchnorm", {"names": ("scale", "shift", "mean", "variance"), "eps": eps}

    def _quantized_product(self, node: Node, source: onnx.NodeProto, _: _Attributes) -> None:
        self.nodes += lower_nbits(node, source, self._tensors)


def _label(step: Step, heavy: Collection[str]) -> str:
    """A fused node is listed for those of its parts that have kernels or, if none has, for its last."""
    if step.fused is None:
        return step.node.op_type
    own, label = step.fused.output[0], step.fused.op_type
    if label.endswith("Attention") and step.node.op_type == "MatMul":
        label = f"MatMul in {label}"
    return label if (step.node.op_type in _KERNEL_OPS if own in heavy else own in step.node.output) else ""
