"""Every built-in operator, as the command line and stored specs name it. Importing this loads no numpy."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Operator:
    name: str
    sizes: str
    folder: str
    """Its `workload.py` has the operator's function and meaning, and its `pattern.py` finds it in a model."""
    options: tuple[str, ...] = ()
    """The options that it takes beside `dtype` and `threads`, which every operator does."""

    @cached_property
    def function(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(f"{__package__}.{self.folder}.workload:{self.name}")  # type: ignore[no-any-return]


_OF_PRODUCTS = ("out_dtype", "epilogue", "constant", "weights", "group")
_OF_ATTENTION = ("keys", "kv_heads", "mask", "mask_per_head", "mask_dtype", "causal", "causal_lower_right")
_OF_CONVOLUTIONS = ("stride", "padding", "dilation", "groups", "layout", "out_dtype", "epilogue", "constant")
EINSUM = Operator("einsum", "'mk,kn->mn' m=8 n=8 k=8", "contraction", _OF_PRODUCTS)
OPERATORS = {
    operator.name: operator
    for operator in (
        Operator("matmul", "M N K", "contraction", _OF_PRODUCTS),
        Operator("bmm", "B M N K", "contraction", _OF_PRODUCTS),
        EINSUM,
        Operator("conv1d", "N C W K S", "convolution", _OF_CONVOLUTIONS),
        Operator("conv2d", "N C H W K R S", "convolution", _OF_CONVOLUTIONS),
        Operator("softmax", "ROWS COLS", "rows"),
        Operator("layernorm", "ROWS COLS", "rows", ("eps", "residual")),
        Operator("rmsnorm", "ROWS COLS", "rows", ("eps", "residual")),
        Operator("rotary", "ROWS H D", "rotary"),
        Operator("attention", "B H S D", "attention", (*_OF_ATTENTION, "scale", "layout")),
    )
}
OPERATOR_WORDS = ", ".join(f"{operator.name} {operator.sizes}" for operator in OPERATORS.values())
