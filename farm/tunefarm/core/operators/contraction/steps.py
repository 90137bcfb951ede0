"""The steps that a product's epilogue may name. Each is defined here alone. Importing this loads no numpy."""

import math
from collections.abc import Mapping

from tunefarm.core.elementwise import Input, Node, X, normal_cdf, operands_of, relu, sigmoid

_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
STEPS: Mapping[str, tuple[Node, float]] = {
    "bias": (X + Input("bias"), 1.0),
    "relu": (relu(X), 1.0),
    "gelu": (X * normal_cdf(X), 1.13),
    "gelu_tanh": (X * sigmoid(X * (_TANH_SLOPE + _TANH_SLOPE * 0.044715 * X * X)), 1.13),
    "silu": (X * sigmoid(X), 1.1),
    "residual": (X + Input("residual"), 1.0),
    "gate": (X * Input("gate"), 1.0),
}
"""Each step has its tree, and its steepest slope, by which it may magnify a sum's error."""
ACTIVATIONS = tuple(name for name, (tree, _) in STEPS.items() if not operands_of(tree))
STEP_WORDS = f"{', '.join(STEPS)} or scale=V"
