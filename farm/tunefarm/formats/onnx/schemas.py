"""The inputs and attributes that are understood, for each operator that a kernel may stand in for."""

import onnx

from tunefarm.formats.onnx.graphs import MICROSOFT, STANDARD, kind_of

_CONV = "auto_pad dilations group kernel_shape pads strides"
_GEMM = "alpha beta transA transB"
_NORM = "axis epsilon stash_type"
_HEADS = "num_heads scale mask_filter_value unidirectional"
_STANDARD = {
    **dict.fromkeys(("Relu", "Sigmoid", "Erf", "Tanh", "Sqrt", "Reciprocal", "IsNaN", "Identity"), (1, "")),
    **dict.fromkeys(("MatMul", "Add", "Sub", "Mul", "Div", "Pow", "Expand"), (2, "")),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (2, "axes")),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), (2, _NORM)),
    "Where": (3, ""),
    "Reshape": (2, "allowzero"),
    "Flatten": (1, "axis"),
    "Transpose": (1, "perm"),
    "Dropout": (3, "ratio seed"),
    "Cast": (1, "to saturate round_mode"),
    "CastLike": (2, "saturate round_mode"),
    "Gelu": (1, "approximate"),
    "Swish": (1, "alpha"),
    "Einsum": (2, "equation"),
    "ReduceMean": (2, "axes keepdims noop_with_empty_axes"),
    "Softmax": (1, "axis"),
    "LayerNormalization": (3, _NORM),
    "BatchNormalization": (5, "epsilon momentum"),
    "Conv": (3, _CONV),
    "Gemm": (3, _GEMM),
    "Attention": (4, "scale is_causal q_num_heads kv_num_heads qk_matmul_output_mode softmax_precision"),
}
_MICROSOFT = {
    "Gelu": (1, ""),
    "FastGelu": (2, ""),
    "BiasGelu": (2, ""),
    "QuickGelu": (1, "alpha"),
    "SkipLayerNormalization": (5, "epsilon"),
    "SkipSimplifiedLayerNormalization": (4, "epsilon"),
    "FusedMatMul": (2, "alpha transA transB transBatchA transBatchB"),
    "FusedGemm": (3, f"{_GEMM} activation activation_alpha activation_beta"),
    "FusedConv": (4, f"{_CONV} activation activation_params"),
    "Attention": (6, f"{_HEADS} qkv_hidden_sizes"),
    "MultiHeadAttention": (6, _HEADS),
    "MatMulNBits": (6, "K N bits block_size accuracy_level weight_prepacked"),
}
_KNOWN = {(STANDARD, name): one for name, one in _STANDARD.items()}
_KNOWN |= {(MICROSOFT, name): one for name, one in _MICROSOFT.items()}
_NOOP_VALUES = {
    **dict.fromkeys(("left_window_size", "right_window_size"), -1),
    **dict.fromkeys(("softcap", "training_mode", "do_rotary", "rotary_embedding_dim", "past_present_share_buffer"), 0),
    "spatial": 1,
}
"""Attributes that no kernel takes, each with the value at which it changes nothing."""


def is_known(node: onnx.NodeProto) -> bool:
    return kind_of(node) in _KNOWN


def refusal_of(node: onnx.NodeProto) -> str:
    """Names the first thing about a known operator's node that is not understood, if there is any."""
    inputs, attributes = _KNOWN[kind_of(node)]
    for one in node.attribute:
        if one.name not in attributes.split() and onnx.helper.get_attribute_value(one) != _NOOP_VALUES.get(one.name):
            return f"it has the attribute {one.name}, which no kernel takes"
    for place, name in enumerate(node.input):
        if name and place >= inputs:
            return f"it has the input {_input_name(node, place)}, which no kernel takes"
    return ""


def _input_name(node: onnx.NodeProto, place: int) -> str:
    standard = kind_of(node)[0] == STANDARD and onnx.defs.has(node.op_type)
    formal = onnx.defs.get_schema(node.op_type).inputs if standard else []
    return formal[place].name if place < len(formal) else f"number {place + 1}"
