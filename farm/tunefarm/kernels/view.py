"""Each operator's arguments as accessors, which both backends' templates read.

A contraction is seen as a batch of matrix products. Its indices fall into four axes: batch, row, column and depth.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tunefarm.core.elementwise import operands_of
from tunefarm.core.index import Index, Variable, divisor_of, largest, variables
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.indices import Indices
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.operators.rotary.workload import Rotary
from tunefarm.core.operators.rows.workload import RowOperator
from tunefarm.kernels.accessor import Accessor, accessor_of, joined_levels, nested

AXES = ("batch", "row", "column", "depth")


@dataclass(frozen=True)
class View:
    sizes: Mapping[str, Index]
    left: Accessor
    """The operand that varies by row."""
    right: Accessor
    tensors: Mapping[str, Accessor]
    """Every argument by name, in calling order."""
    ranges: Sequence[Variable] = ()

    @cached_property
    def extents(self) -> Mapping[str, int]:
        """The sizes, with each range at its upper end."""
        return {axis: largest(size) for axis, size in self.sizes.items()}

    @property
    def out(self) -> Accessor:
        return self.tensors["out"]

    def range_tiles(self, rows: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """`RangeVariant.tiles` for the size that the rows follow from, if so many rows make its tile and its blocks."""
        each = divisor_of(size := self.sizes["row"])
        return dict.fromkeys(variables(size), tuple(count // math.gcd(count, each) for count in rows))

    def __str__(self) -> str:
        batch, rows, columns, depth = self.sizes.values()
        return (
            f"as {batch} products of {rows} x {depth} (left: {self.left.name})"
            f" by {depth} x {columns} (right: {self.right.name})."
        )


def matrix_view(
    workload: Contraction, *, swapped: bool = False, batch_as_columns: bool = False, a_left: bool = False
) -> View:
    """Columns are the side that holds the output's last unshared index, or with `swapped` the other side.

    With `batch_as_columns`, the batch indices take the columns' place, so that both operands vary along them.
    A range is always on the batch or the rows, so the left operand of a ranged workload is `a`, as with `a_left`.
    The accessor of integer weights says nothing of where they lie: their `Quantization` does.
    """
    indices = workload.indices
    unshared = [letter for letter in indices.out if letter not in indices.batch]
    left, right, rows, columns = "a", "b", indices.rows, indices.columns
    if not (workload.ranges or a_left) and (bool(unshared) and unshared[-1] in rows) != swapped:
        left, right, rows, columns = right, left, columns, rows
    batch = indices.batch
    if batch_as_columns:
        batch, columns = columns, batch
    larger = max(indices.a, indices.b, key=indices.count)
    depth = "".join(sorted(indices.summed, key=larger.rfind))
    groups = dict(zip(AXES, (batch, rows, columns, depth), strict=True))
    extents = {axis: indices.ranged_count(group) for axis, group in groups.items()}
    tensors = {
        argument.name: accessor_of(
            argument, {axis: nested(axis, _levels(indices, term, group)) for axis, group in groups.items()}, extents
        )
        for argument, term in zip(workload.arguments, workload.terms.values(), strict=True)
    }
    return View(extents, tensors[left], tensors[right], tensors, workload.ranges)


def _levels(indices: Indices, term: str, group: str) -> list[tuple[Index, Index]]:
    """The group's sizes and strides in one tensor, innermost first."""

    def stride(letter: str) -> Index:
        """A letter that is missing has stride 0, and one that is repeated walks a diagonal."""
        return sum(indices.ranged_count(term[place + 1 :]) for place, own in enumerate(term) if own == letter)

    return joined_levels((indices.ranged_sizes[letter], stride(letter)) for letter in reversed(group))


def row_tensors(workload: RowOperator) -> dict[str, Accessor]:
    """The axes are row and column. Reading `x` gives what the row holds, with any residual added."""
    extents, tensors = {"row": workload.num_rows, "column": workload.columns}, {}
    for argument in workload.arguments:
        row = Variable("row") * (workload.columns if argument.shape[1:] else 0)
        tensors[argument.name] = accessor_of(argument, {"row": row, "column": Variable("column")}, extents)
    operands = [tensors[name] for name in operands_of(workload.prologue)]
    return tensors | {"x": replace(tensors["x"], decode=workload.prologue, operands=operands)}


def attention_tensors(workload: Attention) -> dict[str, Accessor]:
    """The axes are query head (of the whole batch), query or key, and depth. The mask has both query and key."""
    extents = {"head": workload.batch_size * workload.heads, "depth": workload.depth}
    extents |= {"query": workload.num_queries, "key": workload.num_keys}

    def heads(batch_stride: Index, head_stride: Index, sharing: int = 1) -> Index:
        levels = [(workload.heads // sharing, head_stride), (workload.batch_size, batch_stride)]
        return nested("head", [(sharing, 0), *levels] if sharing > 1 else levels)

    def by_position(axis: str, positions: Index, sharing: int) -> dict[str, Index]:
        batch, head, position = workload.strides(workload.heads // sharing, positions)
        return {"head": heads(batch, head, sharing), axis: Variable(axis) * position, "depth": Variable("depth")}

    queries = by_position("query", workload.num_queries, 1)
    keys = by_position("key", workload.num_keys if workload.capacity is None else workload.capacity, workload.group)
    area = workload.num_queries * workload.num_keys
    by_head = Variable("head") * area if workload.mask_per_head else heads(area, 0)
    mask = {"head": by_head, "query": Variable("query") * workload.num_keys, "key": Variable("key")}
    maps = {"q": queries, "k": keys, "v": keys, "mask": mask, "out": queries}
    return {one.name: accessor_of(one, maps[one.name], extents) for one in workload.arguments}


def rotary_tensors(workload: Rotary) -> dict[str, Accessor]:
    """The axes are row, head, the half of a head, and the column in that half."""
    depth, half = workload.columns, workload.columns // 2
    extents = {"row": workload.num_rows, "head": workload.heads, "half": 2, "column": half}

    def index_map(heads: int, head_stride: int) -> dict[str, Index]:
        strides = zip(extents, (heads * depth, head_stride, half, 1), strict=True)
        return {axis: Variable(axis) * stride for axis, stride in strides}

    maps = {3: index_map(workload.heads, depth), 2: index_map(1, 0)}
    return {one.name: accessor_of(one, maps[len(one.shape)], extents) for one in workload.arguments}
