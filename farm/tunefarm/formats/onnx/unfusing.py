"""Decomposes fused operators into plain ones, on which the patterns then match. The last has the node's own output."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx

from tunefarm.core.dtypes import STORAGE
from tunefarm.core.graph.nodes import NotTakenError
from tunefarm.formats.onnx.graphs import MICROSOFT, STANDARD, NodeWriter, at, attributes_of, kind_of
from tunefarm.formats.onnx.tensors import Tensor

_ACTIVATIONS = {"Relu": (), "Sigmoid": (), "Tanh": (), "LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
_RANGE_OPSET = 11


class _Fused:
    """Each method writes one kind, and gives the name of its result."""

    def __init__(self, node: onnx.NodeProto, tensors: Mapping[str, Tensor], opset: int) -> None:
        self.node, self.attributes, self._tensors = node, attributes_of(node), tensors
        self.inputs, self.add = [at(node.input, place) for place in range(6)], NodeWriter(node.output[0], opset)
        self.first = tensors.get(self.inputs[0], Tensor())

    def _dims(self, name: str) -> tuple[Any, ...]:
        if (dims := self._tensors.get(name, Tensor()).dims) is None:
            raise NotTakenError("its shape cannot be worked out")
        return dims

    def _number(self, value: float) -> str:
        if self.first.dtype not in STORAGE:
            raise NotTakenError(f"it is {self.first.dtype}")
        return self.add.constant(max(value, -STORAGE[self.first.dtype].largest), self.first.kind)

    def _scaled(self, name: str, factor: float) -> str:
        return name if factor == 1 else self.add("Mul", name, self._number(factor))

    def _biased(self, name: str, bias: str) -> str:
        return self.add("Add", name, bias) if bias else name

    def product(self) -> str:
        operands = []
        for name, side in zip(self.inputs, "AB", strict=False):
            order = list(range(2 if "Gemm" in self.node.op_type else len(self._dims(name))))
            if self.attributes.get(f"transBatch{side}"):
                order = [*order[1:-1], 0, order[-1]]
            if self.attributes.get(f"trans{side}"):
                order[-2:] = order[-2:][::-1]
            operands.append(name if order == sorted(order) else self.add("Transpose", name, perm=order))
        result = self._scaled(self.add("MatMul", *operands), self.attributes.get("alpha", 1))
        if self.inputs[2] and (beta := self.attributes.get("beta", 1)):
            result = self.add("Add", result, self._scaled(self.inputs[2], beta))
        return self._activated(result, [self.attributes.get(f"activation_{name}") for name in ("alpha", "beta")])

    def convolution(self) -> str:
        own = {name: value for name, value in self.attributes.items() if not name.startswith("activation")}
        result = self._biased(self.add("Conv", *filter(None, self.inputs[:3]), **own), self.inputs[3])
        return self._activated(result, self.attributes.get("activation_params", []))

    def _activated(self, name: str, parameters: list[Any]) -> str:
        if not (activation := self.attributes.get("activation", b"").decode(errors="replace")):
            return name
        if activation == "Clip":
            if self.add.opset < _RANGE_OPSET:
                return self.add("Clip", name, min=parameters[0], max=parameters[1])
            return self.add("Clip", name, *map(self._number, parameters))
        if activation not in _ACTIVATIONS:
            raise NotTakenError(f"its activation is {activation}")
        return self.add(activation, name, **dict(zip(_ACTIVATIONS[activation], parameters, strict=False)))

    def biased_activation(self) -> str:
        kind = self.node.op_type.removeprefix("Bias")
        return self.add(kind, self.add("Add", *self.inputs[:2]), domain=MICROSOFT)

    def skip_norm(self) -> str:
        x, skip, *vectors = self.inputs
        *vectors, bias = vectors[: 2 if "Simplified" in self.node.op_type else 3]
        total = self.add("Add", self._biased(x, bias), skip, output=at(self.node.output, 3))
        eps = self.attributes.get("epsilon", 1e-12)
        return self.add(self.node.op_type.removeprefix("Skip"), total, *filter(None, vectors), axis=-1, epsilon=eps)

    def packed_attention(self) -> str:
        x, weights, bias, mask, past, scores_bias = self.inputs
        if past:
            raise NotTakenError("it has a cache")
        widths = self.attributes.get("qkv_hidden_sizes") or [self._dims(weights)[1] // 3] * 3
        products = [self.add("MatMul", x, part) for part in self._parts(weights, 1, widths)]
        return self._attention(
            list(map(self._biased, products, self._parts(bias, 0, widths))), widths, mask, scores_bias
        )

    def multi_head_attention(self) -> str:
        *tensors, bias, mask, scores_bias = self.inputs
        if not all(tensors) or any(len(self._dims(one)) != 3 for one in tensors):
            raise NotTakenError("its keys and values are packed, or are a cache")
        if self.attributes.get("unidirectional") and len({self._dims(one)[1] for one in tensors}) > 1:
            raise NotTakenError("it is causal, with other keys than its queries")
        widths = [self._dims(one)[2] for one in tensors]
        return self._attention(
            list(map(self._biased, tensors, self._parts(bias, 0, widths))), widths, mask, scores_bias
        )

    def flat_attention(self) -> str:
        """Decomposes ONNX's own `Attention`, where the heads lie side by side in the last axis."""
        add, own, order = self.add, dict(self.attributes), [0, 2, 1, 3]
        heads = [own.pop("q_num_heads"), *[own.pop("kv_num_heads")] * 2]
        depths = [self._dims(name)[2] // count for name, count in zip(self.inputs, heads, strict=False)]
        shapes = (add.constant([0, 0, *pair]) for pair in zip(heads, depths, strict=True))
        split = [add("Transpose", add("Reshape", *pair), perm=order) for pair in zip(self.inputs, shapes, strict=False)]
        attended = add("Attention", *split, *filter(None, self.inputs[3:]), **own)
        return add("Reshape", add("Transpose", attended, perm=order), add.constant([0, 0, heads[0] * depths[2]]))

    def _parts(self, name: str, axis: int, widths: list[int]) -> list[str]:
        """Slices a packed tensor into its parts for the queries, the keys and the values."""
        return [name and self.add.slice(name, axis, sum(widths[:end]), sum(widths[: end + 1])) for end in range(3)]

    def _attention(self, tensors: list[str], widths: list[int], mask: str, scores_bias: str) -> str:
        add, heads = self.add, self.attributes["num_heads"]
        if add.opset < _RANGE_OPSET:
            raise NotTakenError(f"the model's opset is under {_RANGE_OPSET}")
        split = (
            add("Reshape", one, add.constant([0, 0, heads, width // heads]))
            for one, width in zip(tensors, widths, strict=True)
        )
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        q, k, v = (add("Transpose", one, perm=order) for one, order in zip(split, orders, strict=True))
        scores = self._scaled(add("MatMul", q, k), self.attributes.get("scale") or (widths[0] // heads) ** -0.5)
        keys = self.inputs[1 if self.node.op_type == "MultiHeadAttention" else 0]
        added = [scores_bias] if scores_bias else []
        if mask:
            added.append(self._additive_mask(self._visible(mask, keys), self.attributes.get("mask_filter_value", -1e4)))
        if self.attributes.get("unidirectional"):
            later = add("Less", add.unsqueeze(self._positions(keys), 1), self._positions(keys))
            added.append(self._additive_mask(add("Not", later), -float("inf")))
        while added[1:]:
            added.append(add("Add", added.pop(), added.pop()))
        weights = add("Softmax", add("Add", scores, added[0]) if added else scores, axis=3)
        return add(
            "Reshape", add("Transpose", add("MatMul", weights, v), perm=orders[0]), add.constant([0, 0, widths[2]])
        )

    def _positions(self, keys: str) -> str:
        add = self.add
        return add("Range", add.constant(0), add("Gather", add("Shape", keys), add.constant(1)), add.constant(1))

    def _visible(self, mask: str, keys: str) -> str:
        """The mask is each sequence's length, or 1 for each key that may be seen, perhaps by each query."""
        add, dims = self.add, self._dims(mask)
        wide = add("Cast", mask, to=onnx.TensorProto.INT64)
        if dims == self._dims(keys)[:1]:
            return add("Less", self._positions(keys), add.unsqueeze(wide, 1, 2, 3))
        if len(dims) not in (2, 3) or dims[-1] != self._dims(keys)[1]:
            raise NotTakenError("its mask has a form that no kernel takes")
        return add("Greater", add.unsqueeze(wide, *range(1, 5 - len(dims))), add.constant(0))

    def _additive_mask(self, visible: str, hidden: float) -> str:
        return self.add("Where", visible, self._number(0.0), self._number(hidden))


_DECOMPOSITIONS: dict[tuple[str, str], Callable[[_Fused], str]] = {
    (STANDARD, "Gemm"): _Fused.product,
    (STANDARD, "Attention"): _Fused.flat_attention,
    (MICROSOFT, "FusedGemm"): _Fused.product,
    (MICROSOFT, "FusedMatMul"): _Fused.product,
    (MICROSOFT, "FusedConv"): _Fused.convolution,
    (MICROSOFT, "BiasGelu"): _Fused.biased_activation,
    (MICROSOFT, "FastGelu"): _Fused.biased_activation,
    (MICROSOFT, "SkipLayerNormalization"): _Fused.skip_norm,
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): _Fused.skip_norm,
    (MICROSOFT, "Attention"): _Fused.packed_attention,
    (MICROSOFT, "MultiHeadAttention"): _Fused.multi_head_attention,
}


def is_fused(node: onnx.NodeProto, tensors: Mapping[str, Tensor]) -> bool:
    if kind_of(node) == (STANDARD, "Attention"):
        return len(tensors.get(at(node.input, 0), Tensor()).dims or ()) == 3
    return kind_of(node) in _DECOMPOSITIONS and (node.op_type != "FastGelu" or bool(at(node.input, 1)))


def decomposed(node: onnx.NodeProto, tensors: Mapping[str, Tensor], opset: int) -> list[onnx.NodeProto]:
    """Returns the node's plain parts, or raises `NotTakenError`. Of its later outputs only a skip norm's sum stays."""
    fused = _Fused(node, tensors, opset)
    try:
        _DECOMPOSITIONS[kind_of(node)](fused)
    except (TypeError, LookupError, ZeroDivisionError):
        raise NotTakenError("it lacks an attribute or a size") from None
    fused.add.nodes[-1].output[0] = node.output[0]
    return fused.add.nodes
