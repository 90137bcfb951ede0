"""Operand accessors: where a tensor's elements lie, which of them exist, and how each becomes a number.

A kernel counts along named axes. Every load and store of a tensor, on any backend, asks its accessor.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tunefarm.core.dtypes import FLOAT32, DType
from tunefarm.core.elementwise import Node, X
from tunefarm.core.index import (
    Index,
    Operation,
    Predicate,
    Variable,
    all_of,
    divisor_of,
    largest,
    less,
    substitute,
    total,
    variables,
)
from tunefarm.core.workload import Argument

Place = Mapping[str, Index]
"""A position on each of some axes. An axis that is left out is at 0."""


@dataclass(frozen=True)
class Stride:
    """How an offset grows along one axis."""

    distance: Index
    run: int
    """How many positions in a row lie `distance` apart, from any multiple of this."""
    linear: bool
    """Whether all positions lie `distance` apart."""

    @property
    def step(self) -> int:
        """The distance or, where it follows from a range, its largest value. Addresses need the distance."""
        return largest(self.distance)

    def even(self, span: int) -> bool:
        """Whether `span` positions lie `step` apart, wherever they start at a multiple of `span`."""
        return self.linear or self.run % span == 0


@dataclass(frozen=True, eq=False)
class Accessor:
    name: str
    dtype: DType
    index_map: Mapping[str, Index]
    """Each axis's share of the offset in elements, in terms of the variable of that axis's name. It is 0 at 0."""
    extents: Mapping[str, Index]
    origin: Index = 0
    """The offset where every position is 0."""
    valid: Predicate = Predicate()  # noqa: RUF009  It is frozen.
    """Where this predicate on the axes' variables fails, an element is not touched, and counts as a stored 0."""
    decode: Node = X
    """What a stored element means, once it is a float32."""
    operands: Sequence["Accessor"] = ()
    """The tensors that `decode` reads, at the same place."""
    writable: bool = False
    footprint: Index = 0
    """If its places are overlapping windows on a tensor, how many elements lie from any matrix's start to its end."""

    @property
    def slides(self) -> bool:
        return self.footprint != 0

    @property
    def item_bytes(self) -> int:
        return self.dtype.item_bytes

    @property
    def pointer_type(self) -> str:
        return f"{'' if self.writable else 'const '}{self.dtype.c_type} *"

    @cached_property
    def is_raw_float32(self) -> bool:
        return self.dtype is FLOAT32 and self.decode is X

    @cached_property
    def strides(self) -> Mapping[str, Stride]:
        found = {}
        for axis, share in self.index_map.items():
            step, run = _step_and_run(share, axis)
            found[axis] = Stride(step, run or divisor_of(self.extents[axis]), linear=not run)
        return found

    def offset(self, place: Place) -> Index:
        return total(self.origin, *(self.share(axis, position) for axis, position in place.items()))

    def share(self, axis: str, position: Index) -> Index:
        return substitute(self.index_map.get(axis, 0), {axis: position})

    def address(self, place: Place) -> Index:
        """The element's address, in source where the tensor's pointer has its name."""
        return Variable(self.name) + self.offset(place)

    def sizes_in(self, axis: str) -> list[str]:
        """The run-time sizes that the axis's share depends on."""
        return sorted(variables(self.index_map.get(axis, 0)) - {axis})

    def inside(self, place: Place) -> Predicate:
        return all_of(*(less(position, self.extents[axis]) for axis, position in place.items()))

    def valid_at(self, place: Place) -> Predicate:
        return self.valid.substitute(dict.fromkeys(self.index_map, 0) | dict(place))

    def with_axes(self, **renamed: str) -> "Accessor":
        """The same tensor, for code that has other names for its axes. Each is given as old=new."""
        names = {axis: Variable(new) for axis, new in renamed.items()}
        return replace(
            self,
            index_map={renamed[axis]: substitute(share, names) for axis, share in self.index_map.items()},
            extents={renamed[axis]: self.extents[axis] for axis in self.index_map},
            valid=self.valid.substitute(names),
            operands=[operand.with_axes(**renamed) for operand in self.operands],
        )

    def unbroken_run(self, axis: str) -> int:
        """How many positions in a row, from any multiple of this, are adjacent in memory and all valid or all not."""
        sides = [_step_and_run(side, axis) for pair in self.valid.pairs for side in pair]
        if self.strides[axis].step != 1 or any(step != 0 for step, _ in sides):
            return 1
        return math.gcd(self.strides[axis].run, *(run for _, run in sides))

    def widest_access(self, axis: str, max_bytes: int) -> int:
        """How many elements along the axis one aligned access can move, wherever it starts at a multiple of that."""
        return math.gcd(max(1, max_bytes // self.item_bytes), self._aligned_runs[axis])

    @cached_property
    def _aligned_runs(self) -> Mapping[str, int]:
        runs = dict.fromkeys(self.index_map, 1)
        for axis in self.strides:
            if (run := self.unbroken_run(axis)) > 1:
                starts = {one: Variable(one, multiple=run if one == axis else 1) for one in self.index_map}
                runs[axis] = math.gcd(run, divisor_of(self.offset(starts)))
        return runs


def _step_and_run(index: Index, axis: str) -> tuple[Index, int]:
    """Returns an index's step along the axis, and its run: 0 if that has no end, and 1 if nothing can be shown."""
    if axis not in variables(index):
        return 0, 0
    if not isinstance(index, Operation):
        return 1, 0
    steps, runs = zip(*(_step_and_run(one, axis) for one in index.operands), strict=True)
    if index.symbol == "+":
        return total(*steps), math.gcd(*runs)
    if index.symbol == "*" and axis not in variables(index.operands[1]):
        return steps[0] * index.operands[1], runs[0]
    if isinstance(number := index.operands[1], int):
        if steps[0] == 0:
            return 0, runs[0]
        if index.symbol in ("/", "%") and isinstance(index.operands[0], Variable):
            return int(index.symbol == "%"), number
    return 0, 1


def nested(axis: str, levels: Sequence[tuple[Index, Index]]) -> Index:
    """The share of an axis that counts through several dimensions, given as sizes and strides, innermost first."""
    terms, position = [], Variable(axis)
    below: Index = 1
    for level, (size, stride) in enumerate(levels, 1):
        terms.append((position // below if level == len(levels) else position // below % size) * stride)
        below *= size
    return total(*reversed(terms))


def joined_levels(levels: Iterable[tuple[Index, Index]]) -> list[tuple[Index, Index]]:
    """Drops the levels of size 1, and joins those that continue each other."""
    joined: list[tuple[Index, Index]] = []
    for size, stride in levels:
        if joined and stride == joined[-1][0] * joined[-1][1]:
            joined[-1] = (joined[-1][0] * size, joined[-1][1])
        elif size != 1:
            joined.append((size, stride))
    return joined


def strided(name: str, dtype: DType, axes: Mapping[str, tuple[Index, Index]], writable: bool = False) -> Accessor:
    """A tensor whose axes are each given as an extent and a stride."""
    index_map = {axis: Variable(axis) * stride for axis, (_, stride) in axes.items()}
    return Accessor(name, dtype, index_map, {axis: extent for axis, (extent, _) in axes.items()}, writable=writable)


def accessor_of(argument: Argument, index_map: Mapping[str, Index], extents: Mapping[str, Index]) -> Accessor:
    return Accessor(argument.name, argument.dtype, index_map, extents, writable=argument.role != "in")
