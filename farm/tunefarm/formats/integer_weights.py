"""One layer's integer weights as `Kernel.pack` takes them, and what the layouts of files have in common."""

import math
from dataclasses import dataclass

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.operators.contraction.quantization import GROUP_MULTIPLE
from tunefarm.core.workload import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantizedWeight:
    """The layer computes `x[..., order] @ ((q - zeros) * scales)`, with one row of scales and zeros for each group."""

    weights: str
    """`int4` or `int8`."""
    group: int
    q: Array
    """uint8 [K, N], with one value in each byte."""
    scales: Array
    """[K / group, N], in the file's type."""
    zeros: Array
    """uint8 [K / group, N]."""
    order: Array | None = None
    """With act-order, the input feature that each row of `q` belongs to."""


def unpacked(words: Array, bits: int) -> Array:
    """The fields of little-endian words, one in each byte, along the last axis and from the lowest bits up."""
    values = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return values
    return np.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:-1], -1)


def even_group(depth: int, group: int) -> int:
    """The largest group that divides the sum and crosses no edge between a file's groups, whose last may be short."""
    if group >= depth:
        return depth
    if (common := math.gcd(depth, group)) % GROUP_MULTIPLE:
        raise InputError(
            f"groups of {group} in a sum of {depth} steps do not split into equal multiples of {GROUP_MULTIPLE}; "
            "quantize the model with another group size"
        )
    return common


def evenly_grouped(
    bits: int, group: int, q: Array, scales: Array, zeros: Array, order: Array | None = None
) -> QuantizedWeight:
    """The same weights, in groups of one size."""
    even = even_group(len(q), group)
    rows = np.arange(0, len(q), even) // group
    if not np.isfinite(scales := np.ascontiguousarray(scales[rows])).all():
        raise InputError("a scale is not finite; copy the file again, or quantize the model again")
    q, zeros = np.ascontiguousarray(q), np.ascontiguousarray(zeros[rows])
    return QuantizedWeight(weights=f"int{bits}", group=even, q=q, scales=scales, zeros=zeros, order=order)
