"""Lets keys and values that are the first positions of a larger cache be read where they lie."""

import math
from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]


def capacity_of(shape: Sequence[int], strides: Sequence[int], axis: int) -> int | None:
    """The positions along the axis of the contiguous tensor that has these strides, in elements, if one has."""
    outer = next((place for place in reversed(range(axis)) if shape[place] > 1), None)
    capacity = shape[axis]
    if outer is not None:
        capacity = strides[outer] // (math.prod(shape[outer + 1 :]) // shape[axis])
    whole = [*shape[:axis], capacity, *shape[axis + 1 :]]
    fits = all(size == 1 or strides[place] == math.prod(whole[place + 1 :]) for place, size in enumerate(shape))
    return capacity if fits and capacity >= shape[axis] else None


def strides_of(tensor: Any) -> Shape | None:
    """In elements, for PyTorch's, numpy's and CuPy's tensors. Any other must be contiguous."""
    if hasattr(tensor, "is_contiguous"):
        return None if tensor.is_nested or tensor.is_sparse or tensor.is_contiguous() else tensor.stride()
    if getattr(getattr(tensor, "flags", None), "c_contiguous", True) or not getattr(tensor.flags, "aligned", True):
        return None
    return tuple(stride // tensor.itemsize for stride in tensor.strides)


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of its storage lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
