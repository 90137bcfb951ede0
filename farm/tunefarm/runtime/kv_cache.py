"""Lets keys and values that are the first positions of a larger cache be read where they lie."""

import math
from collections.abc import Sequence
from typing import Any

from tunefarm.runtime.torch_tensors import is_dense, is_lazy, is_tensor

Shape = tuple[int, ...]


def shared_capacity(k: Any, v: Any, axis: int) -> int | None:
    """That of the caches which these two, of one shape, are parts of. None if they are whole, or lie in another way."""
    capacities = {strides and _capacity_of(k.shape, strides, axis) for strides in (_strides_of(k), _strides_of(v))}
    return (capacities.pop() or None) if len(capacities) == 1 else None


def cache_span(shape: Sequence[int], axis: int, capacity: int) -> int:
    """How many elements lie from the first of such a part to its last."""
    return (math.prod(shape[:axis]) - 1) * capacity * math.prod(shape[axis + 1 :]) + math.prod(shape[axis:])


def _capacity_of(shape: Sequence[int], strides: Sequence[int], axis: int) -> int | None:
    """The positions along the axis of the contiguous tensor that has these strides, in elements, if one has."""
    outer = next((place for place in reversed(range(axis)) if shape[place] > 1), None)
    capacity = shape[axis]
    if outer is not None:
        capacity = strides[outer] // (math.prod(shape[outer + 1 :]) // shape[axis])
    whole = [*shape[:axis], capacity, *shape[axis + 1 :]]
    fits = all(size == 1 or strides[place] == math.prod(whole[place + 1 :]) for place, size in enumerate(shape))
    return capacity if fits and capacity >= shape[axis] else None


def _strides_of(tensor: Any) -> Shape | None:
    """In elements, for PyTorch's, numpy's and CuPy's tensors. None for one that is contiguous, or must be copied."""
    if is_tensor(tensor):
        return None if not is_dense(tensor) or tensor.is_contiguous() or is_lazy(tensor) else tensor.stride()
    if getattr(getattr(tensor, "flags", None), "c_contiguous", True) or not getattr(tensor.flags, "aligned", True):
        return None
    return tuple(stride // tensor.itemsize for stride in tensor.strides)
