"""Reads a call's sizes from its tensors, for a kernel that takes them at run time."""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tunefarm.core.dispatch import Dispatch
from tunefarm.core.errors import InputError
from tunefarm.core.index import Variable, evaluator
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.ranges import sizes_within
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Workload
from tunefarm.runtime.kv_cache import Shape, cache_span, shared_capacity

_MAX_KNOWN = 1024


def tuned_workload(dispatch: Dispatch) -> Workload:
    return workload_from_spec(json.loads(dispatch.workload_json))


def built_for(asked: Workload, binary: Binary) -> Workload:
    return tuned_workload(binary.entrypoint.dispatch) if binary.entrypoint.dispatch else asked


class Sizing:
    """The workload may be the range that was tuned, a part of it, or one size, and be spelt in another way.

    A built-in operator has no scalars, so a call's tensors are its arguments in order, with the output last.
    """

    def __init__(self, workload: Workload, dispatch: Dispatch) -> None:
        self._workload, self._arguments, ranges = workload, workload.arguments, workload.ranges
        if (sizes := sizes_within(tuned := tuned_workload(dispatch), workload)) is None:
            raise InputError(f"the kernel is for {tuned}, which does not hold {workload}; tune that")
        self._formulas = [evaluator(size, ranges) for size in sizes]
        shapes = [one.ranged_shape or one.shape for one in self._arguments]
        self._fixed = tuple({size for shape in shapes for size in shape if isinstance(size, int)})
        self._shapes = [_picker([(*ranges, *self._fixed).index(size) for size in shape]) for shape in shapes]
        self._ranged = [place for place, one in enumerate(self._arguments) if one.ranged_shape]
        self._sources = [
            next((place, shape.index(size), size.low, size.high) for place, shape in enumerate(shapes) if size in shape)
            for size in ranges
        ]
        self._dispatch, self._cache_axis = dispatch, self._arguments[1].cache_axis if dispatch.max_capacity else None
        self._known = functools.lru_cache(_MAX_KNOWN)(self._work_out)

    def read(self, tensors: Sequence[Any]) -> tuple[list[int], list[Shape]]:
        """The kernel's sizes, and each argument's shape, in lists that calls share. The output may be left out."""
        try:
            given = tuple([tuple(tensors[place].shape) for place in self._ranged if place < len(tensors)])
            found = self._known(given)
        except (AttributeError, LookupError, TypeError, RuntimeError):
            found = None
        if found is None:
            raise InputError(self._fault(tensors))
        return found

    def read_in_place(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], list[int], list[Shape]]:
        """As `read`, after the tensors. For keys and values that are part of a cache, their first row stands in."""
        sizes, shapes = self.read(tensors)
        if self._cache_axis is None:
            return tensors, sizes, shapes
        q, k, v, *rest = tensors
        if not (capacity := shared_capacity(k, v, self._cache_axis)) or capacity > self._dispatch.max_capacity:
            return tensors, sizes, shapes
        span = (cache_span(shapes[1], self._cache_axis, capacity),)
        return [q, k[0, 0, 0], v[0, 0, 0], *rest], [*sizes[:-1], capacity], [shapes[0], span, span, *shapes[3:]]

    def _work_out(self, given: tuple[Shape, ...]) -> tuple[list[int], list[Shape]] | None:
        own = dict(zip(self._ranged, given, strict=False))
        values = [own[place][axis] for place, axis, _, _ in self._sources]
        shapes = [pick((*values, *self._fixed)) for pick in self._shapes]
        inside = all(low <= value <= high for value, (_, _, low, high) in zip(values, self._sources, strict=True))
        if not inside or any(shape != shapes[place] for place, shape in own.items()):
            return None
        return self._dispatch.dense([formula(values) for formula in self._formulas]), shapes

    def _fault(self, tensors: Sequence[Any]) -> str:
        first: dict[Variable, tuple[int, str]] = {}
        for argument, tensor in zip(self._arguments, tensors, strict=False):
            if not argument.ranged_shape:
                continue
            try:
                shape = tuple(map(operator.index, tensor.shape))
            except (AttributeError, TypeError, RuntimeError):
                return f"{argument.name} is a {type(tensor).__name__}, with no plain shape; pass an array or a tensor"
            given, pairs = f"{argument.name} is {list(shape)}", list(zip(argument.ranged_shape, shape, strict=False))
            if len(shape) != len(argument.shape) or any(own != size for own, size in pairs if isinstance(own, int)):
                return f"{given}, but the kernel takes {argument.spelt_shape}; reshape it, or load another kernel"
            for own, size in pairs:
                if isinstance(own, Variable):
                    if size == 0:
                        return f"{given}, which is empty; a kernel takes sizes of 1 or more, so skip the call"
                    if not own.low <= size <= own.high:
                        return (
                            f"{given}, and {size} is outside the range {own.low}..{own.high} of {self._workload}; "
                            "tune a wider range"
                        )
                    earlier, other = first.setdefault(own, (size, given))
                    if size != earlier:
                        return f"{other} and {given}, which disagree on a size: {earlier} and {size}; make them equal"
        return "a tensor's shape is not a tuple of numbers; pass arrays or tensors"


def _picker(places: Sequence[int]) -> Callable[[Sequence[int]], Shape]:
    return operator.itemgetter(*places) if places[1:] else lambda known: tuple(known[place] for place in places)


def sizing_for(workload: Workload, dispatch: Dispatch | None) -> Sizing | None:
    return Sizing(workload, dispatch) if dispatch else None
