"""The outputs of one node, by ONNX's own inference or, for ONNX Runtime's operators, by the rules here."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from tunefarm.core.dtypes import BFLOAT16
from tunefarm.core.workload import Array
from tunefarm.formats.onnx.graphs import MICROSOFT, STANDARD, at, attributes_of, kind_of
from tunefarm.formats.onnx.tensors import MAX_VALUES, Tensor, typed, widened

_MAX_SHAPE_DATA = 64
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_Rule = Callable[[Sequence[Tensor], Mapping[str, Any]], list[Tensor]]
"""A shape rule takes the inputs, with an unknown tensor for each that is left out. It may fail on unknown sizes."""


def outputs_of(node: onnx.NodeProto, tensors: Mapping[str, Tensor], opset: int) -> dict[str, Tensor]:
    """Infers a node's outputs, and leaves out those of which nothing can be told."""
    given = {name: tensors.get(name, Tensor()) for name in node.input if name}
    if rule := _RULES.get(kind_of(node)):
        inputs = [given.get(name, Tensor()) for name in (*node.input, *[""] * 12)]
        with contextlib.suppress(TypeError, LookupError, ZeroDivisionError):
            return dict(zip(node.output, rule(inputs, attributes_of(node)), strict=False))
        return {}
    if kind_of(node)[0] != STANDARD or not all(one.kind for one in given.values()):
        return {}
    found = _as_onnx_runtime(node, given, _inferred(node, given, opset))
    certain = not node.op_type.startswith(_RANDOM)
    values = _evaluate(node, given, found, opset) if certain else {}
    weight = certain and all(one.weight for one in given.values())
    overridable = node.op_type not in ("Shape", "Size") and any(one.overridable for one in given.values())
    return {
        name: Tensor(
            values[name].shape if name in values else one.dims, one.kind, values.get(name), weight, overridable
        )
        for name, one in found.items()
    }


def _inferred(node: onnx.NodeProto, given: Mapping[str, Tensor], opset: int) -> dict[str, Tensor]:
    """Infers shapes in a model of this node alone. A bare node fails for operators that ONNX defines as functions."""
    small = {
        name: one.values
        for name, one in given.items()
        if one.values is not None and one.values.size <= _MAX_SHAPE_DATA and one.dtype != BFLOAT16
    }
    inputs = [
        helper.make_tensor_value_info(name, one.kind, one.dims) for name, one in given.items() if name not in small
    ]
    constants = [numpy_helper.from_array(one, name) for name, one in small.items()]
    graph = helper.make_graph([node], "node", inputs, [], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(one, opset) for one in {"", node.domain}])
    strict = all(one.shape is not None for one in given.values())
    return {
        one.name: typed(one.type, {})
        for one in shape_inference.infer_shapes(model, strict_mode=strict).graph.value_info
    }


def _as_onnx_runtime(node: onnx.NodeProto, given: Mapping[str, Tensor], found: dict[str, Tensor]) -> dict[str, Tensor]:
    """ONNX Runtime drops a last window that starts in the padding, and scales a size in float32."""
    x, out, attributes = (
        given.get(at(node.input, 0), Tensor()).shape,
        found.get(at(node.output, 0)),
        attributes_of(node),
    )
    if not (x and out and out.shape):
        return found
    dims = list(out.shape)
    if node.op_type.endswith("Pool") and attributes.get("ceil_mode"):
        for axis in range(2, len(dims)):
            stride, before = (
                attributes.get(name, [usual] * len(x))[axis - 2] for name, usual in (("strides", 1), ("pads", 0))
            )
            dims[axis] -= (dims[axis] - 1) * stride >= x[axis] + before
    elif node.op_type in ("Resize", "Upsample"):
        scales = given.get(at(node.input, 1 if len(node.input) == 2 else 2), Tensor()).values
        for axis, scale in zip(attributes.get("axes", range(len(x))), () if scales is None else scales, strict=False):
            dims[axis] = int(np.float32(scale) * np.float32(x[axis]))
    else:
        return found
    return {name: Tensor(tuple(dims), one.kind) for name, one in found.items()}


def _evaluate(
    node: onnx.NodeProto, given: Mapping[str, Tensor], found: Mapping[str, Tensor], opset: int
) -> dict[str, Array]:
    """Folds constants that are small and quick. The reference fails in many ways, which only leave a gap."""
    feeds = {name: one.values for name, one in given.items()}
    if node.op_type in ("Shape", "Size"):
        feeds = {
            name: None if one.shape is None else np.broadcast_to(np.int8(0), one.shape) for name, one in given.items()
        }
    bounded = all(one.shape is not None and math.prod(one.shape) <= MAX_VALUES for one in found.values())
    if bounded and "Conv" not in node.op_type and all(one is not None for one in feeds.values()):
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            inputs, outputs = ([helper.make_empty_tensor_value_info(name) for name in one] for one in (feeds, found))
            results = ReferenceEvaluator(helper.make_graph([node], "", inputs, outputs), {"": opset}).run(None, feeds)
            pairs = zip(found.items(), results, strict=True)
            return {name: widened(np.asarray(values), one.kind) for (name, one), values in pairs}
    return {}


def _dims(tensor: Tensor) -> Any:
    """Returns the sizes unchecked. Using one that is not known raises `TypeError`."""
    return tensor.dims


def _like_input(inputs: Sequence[Tensor], _: object) -> list[Tensor]:
    return [Tensor(inputs[0].dims, inputs[0].kind)]


def _skip_norm(inputs: Sequence[Tensor], _: object) -> list[Tensor]:
    (out,), statistic = _like_input(inputs, _), Tensor((*_dims(inputs[0])[:-1], 1), onnx.TensorProto.FLOAT)
    return [out, statistic, statistic, out]


def _with_columns(x: Tensor, columns: int) -> Tensor:
    return Tensor((*_dims(x)[:-1], columns), x.kind)


def _quantized_product(inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    if _dims(inputs[0])[-1] not in (attributes["K"], None):
        raise ValueError(f"a MatMulNBits with K={attributes['K']} is given {list(_dims(inputs[0]))}")
    return [_with_columns(inputs[0], attributes["N"])]


def _integer_product(inputs: Sequence[Tensor], _: object) -> list[Tensor]:
    return [Tensor((*_dims(inputs[0])[:-1], _dims(inputs[1])[-1]), inputs[2].kind)]


def _embedding_norm(inputs: Sequence[Tensor], _: object) -> list[Tensor]:
    out = Tensor((*_dims(inputs[0]), _dims(inputs[2])[1]), inputs[2].kind)
    return [out, Tensor(_dims(inputs[0])[:1], onnx.TensorProto.INT32), out]


def _longer(past: Tensor, length: int | None) -> Tensor:
    """A KV cache with so many positions."""
    return Tensor(past.dims and (*past.dims[:-2], length, past.dims[-1]), past.kind)


def _packed_attention(inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    x, weights, _, _, past, *_ = inputs
    out = _with_columns(x, attributes.get("qkv_hidden_sizes", [_dims(weights)[1] // 3])[-1])
    added = 0 if attributes.get("past_present_share_buffer") else _dims(x)[1]
    return [out, _longer(past, _dims(past)[-2] + added)] if past.shape else [out]


def _quantized_attention(inputs: Sequence[Tensor], _: object) -> list[Tensor]:
    return [Tensor((*_dims(inputs[0])[:-1], _dims(inputs[1])[1] // 3), inputs[2].kind)]


def _multi_head_attention(inputs: Sequence[Tensor], _: object) -> list[Tensor]:
    q, k, v = map(_dims, inputs[:3])
    packed = q if len(q) == 5 else k if len(k) == 5 else None
    width = packed[2] * packed[4] if packed else v[2] if len(v) == 3 else v[1] * v[3]
    caches = [_longer(past, _dims(past)[2] + (0 if inputs[8].kind else k[1])) for past in inputs[6:8] if past.shape]
    return [Tensor((*q[:2], width), inputs[0].kind), *caches]


def _grouped_attention(inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    q, heads, total = inputs[0], attributes["num_heads"], inputs[6].values
    width = _dims(q)[2] if inputs[1].kind else _dims(q)[2] // (heads + 2 * attributes["kv_num_heads"]) * heads
    caches = [
        _longer(past, None if total is None else max(_dims(past)[2], int(total.item())))
        for past in inputs[3:5]
        if past.shape
    ]
    return [_with_columns(q, width), *caches]


_RULES: dict[tuple[str, str], _Rule] = {
    # ONNX Runtime has these in ONNX's own domain, in versions for which onnx has no schema.
    **{
        (STANDARD, name): _like_input
        for name in ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", "Swish")
    },
    **{
        (MICROSOFT, name): _like_input
        for name in (
            *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasAdd", "BiasSoftmax", "BiasDropout", "RotaryEmbedding"),
            *("GroupNorm", "SkipGroupNorm", "MoE", "QMoE", "LongformerAttention", "Trilu"),
        )
    },
    **{(MICROSOFT, name): _skip_norm for name in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")},
    **{(MICROSOFT, name): _quantized_product for name in ("MatMulNBits", "MatMulBnb4")},
    **{(MICROSOFT, name): _integer_product for name in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")},
    (MICROSOFT, "BiasSplitGelu"): lambda inputs, _: [_with_columns(inputs[0], _dims(inputs[0])[-1] // 2)],
    (MICROSOFT, "EmbedLayerNormalization"): _embedding_norm,
    (MICROSOFT, "Attention"): _packed_attention,
    (MICROSOFT, "QAttention"): _quantized_attention,
    (MICROSOFT, "MultiHeadAttention"): _multi_head_attention,
    (MICROSOFT, "GroupQueryAttention"): _grouped_attention,
}
