"""Any contraction, seen as a batch of matrix products with strided operands.

Its indices fall into four axes: batch, row, column and depth. Each axis is counted by one flat number, and a `Walk`
turns that number into an offset in one tensor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tunefarm.core.operators.contraction.indices import Indices
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.workload import ITEM_BYTES
from tunefarm.kernels.text import grouped, plus, times

AXES = ("batch", "row", "column", "depth")


@dataclass(frozen=True)
class Walk:
    levels: tuple[tuple[int, int], ...]
    """Size and stride in elements, innermost first. Levels that continue each other are joined."""

    @cached_property
    def linear(self) -> bool:
        return len(self.levels) <= 1

    @cached_property
    def step(self) -> int:
        return self.levels[0][1] if self.levels else 0

    @property
    def run(self) -> int:
        """How many positions in a row lie `step` apart."""
        return self.levels[0][0] if self.levels else 1

    def even(self, span: int) -> bool:
        """Whether `span` positions lie `step` apart, wherever they start at a multiple of `span`."""
        return self.linear or self.run % span == 0

    def offset(self, position: str) -> str:
        terms, below = [], 1
        for level, (size, stride) in enumerate(self.levels, 1):
            index = position if below == 1 else f"{grouped(position)} / {below}"
            terms.append(times(index if level == len(self.levels) else f"{grouped(index)} % {size}", stride))
            below *= size
        return plus(*reversed(terms))


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    walks: Mapping[str, Walk]

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class View:
    extents: Mapping[str, int]
    left: Tensor
    """The operand that varies by row."""
    right: Tensor
    tensors: Mapping[str, Tensor]
    """Every argument by name, in calling order."""

    @property
    def out(self) -> Tensor:
        return self.tensors["out"]

    def __str__(self) -> str:
        batch, rows, columns, depth = self.extents.values()
        return (
            f"as {batch} products of {rows} x {depth} (left: {self.left.name})"
            f" by {depth} x {columns} (right: {self.right.name})."
        )


def matrix_view(workload: Contraction, *, swapped: bool = False, batch_as_columns: bool = False) -> View:
    """Columns are the side that holds the output's last unshared index, or with `swapped` the other side.

    With `batch_as_columns`, the batch indices take the columns' place, so that both operands vary along them.
    """
    indices = workload.indices
    unshared = [letter for letter in indices.out if letter not in indices.batch]
    left, right, rows, columns = "a", "b", indices.rows, indices.columns
    if (bool(unshared) and unshared[-1] in rows) != swapped:
        left, right, rows, columns = right, left, columns, rows
    batch = indices.batch
    if batch_as_columns:
        batch, columns = columns, batch
    larger = max(indices.a, indices.b, key=indices.count)
    depth = "".join(sorted(indices.summed, key=larger.rfind))
    groups = dict(zip(AXES, (batch, rows, columns, depth), strict=True))
    tensors = {
        argument.name: Tensor(
            argument.name, argument.dtype, {axis: _walk(indices, term, group) for axis, group in groups.items()}
        )
        for argument, term in zip(workload.arguments, workload.terms.values(), strict=True)
    }
    return View({axis: indices.count(group) for axis, group in groups.items()}, tensors[left], tensors[right], tensors)


def _walk(indices: Indices, term: str, group: str) -> Walk:
    shape = indices.shape(term)
    levels: list[tuple[int, int]] = []
    for letter in reversed(group):
        size = indices.sizes[letter]
        # A letter that is missing has stride 0, and one that is repeated walks a diagonal.
        stride = sum(math.prod(shape[place + 1 :]) for place, own in enumerate(term) if own == letter)
        if levels and stride == levels[-1][0] * levels[-1][1]:
            levels[-1] = (levels[-1][0] * size, levels[-1][1])
        elif size > 1:
            levels.append((size, stride))
    return Walk(tuple(levels))
