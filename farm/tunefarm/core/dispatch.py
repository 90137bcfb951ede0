"""What a ranged kernel's binary holds: a few variants, and the table that picks one from the sizes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tunefarm.core.errors import TunefarmError
from tunefarm.core.index import Variable, evaluator, parse_index

Formula = Callable[[Sequence[int]], int]


@dataclass(frozen=True)
class Grid:
    """One CUDA kernel that a variant launches. `Entrypoint.steps` has the rest of its launch."""

    launch: str
    blocks: str
    """At sizes where there are none, it is not launched."""


@dataclass(frozen=True)
class RangeVariant:
    """Its formulas are integer arithmetic on the sizes, as C writes it."""

    workspace_bytes: str
    tiles: tuple[tuple[int, ...], ...]
    """For each size, the tile whose remainders take other paths through the code, and then the blocks that cut it."""
    grids: tuple[Grid, ...] = ()


@dataclass(frozen=True)
class TableRow:
    up_to: tuple[int, ...]
    variant: int


def read_table(rows: Sequence[Mapping[str, Any]]) -> tuple[TableRow, ...]:
    return tuple(TableRow(tuple(map(operator.index, row["up_to"])), operator.index(row["variant"])) for row in rows)


def look_up(table: Sequence[TableRow], sizes: Sequence[int]) -> int | None:
    """The variant of the first row that no size exceeds."""
    for row in table:
        if all(map(operator.le, sizes, row.up_to)):
            return row.variant
    return None


def lower_ends(table: Sequence[TableRow], row: TableRow, lows: Sequence[int]) -> tuple[int, ...]:
    """The smallest sizes that a row serves. Rows are sorted, and those that agree on the first sizes cut the next."""
    ends = []
    for axis, low in enumerate(lows):
        before = (one.up_to[axis] for one in table if one.up_to[:axis] == row.up_to[:axis] and one.up_to < row.up_to)
        ends.append(max((end + 1 for end in before if end < row.up_to[axis]), default=low))
    return tuple(ends)


@dataclass(frozen=True)
class Dispatch:
    workload_json: str
    """The simplified workload that the binary was built for."""
    sizes: tuple[Variable, ...]
    variants: tuple[RangeVariant, ...]
    table: tuple[TableRow, ...]
    """A trial's table may stop short of the ranges' upper ends."""
    max_capacity: int = 0
    """If the kernel also takes its KV cache's capacity, after its sizes, the largest that it may be given."""

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON. Damage raises `ValueError` or `TypeError`."""
        variants = tuple(
            RangeVariant(
                one["workspace_bytes"], tuple(map(tuple, one["tiles"])), tuple(Grid(**grid) for grid in one["grids"])
            )
            for one in data["variants"]
        )
        sizes = tuple(Variable(one["name"], one["low"], one["high"]) for one in data["sizes"])
        own = cls(
            data["workload_json"],
            sizes,
            variants,
            read_table(data["table"]),
            operator.index(data.get("max_capacity", 0)),
        )
        if not own.table or any(
            len(row.up_to) != len(sizes) or not 0 <= row.variant < len(variants) for row in own.table
        ):
            raise ValueError("its table does not fit its sizes or its variants")
        for variant in variants:
            for formula in (variant.workspace_bytes, *(grid.blocks for grid in variant.grids)):
                parse_index(formula, sizes)
        return own

    @property
    def parameters(self) -> int:
        """How many numbers a call takes."""
        return len(self.sizes) + bool(self.max_capacity)

    def dense(self, sizes: Sequence[int]) -> list[int]:
        """A call's numbers, if any KV cache has no more room than keys. Those are the last size."""
        return [*sizes, sizes[-1]] if self.max_capacity else list(sizes)

    def formula(self, text: str) -> Formula:
        return evaluator(parse_index(text, self.sizes), self.sizes)

    @cached_property
    def _workspaces(self) -> list[Formula]:
        return [self.formula(variant.workspace_bytes) for variant in self.variants]

    def variant_for(self, sizes: Sequence[int]) -> int:
        if (variant := look_up(self.table, sizes)) is None:
            raise TunefarmError(f"the kernel's table has no variant for the sizes {list(sizes)}; tune it again")
        return variant

    def lower_ends(self, row: TableRow) -> tuple[int, ...]:
        return lower_ends(self.table, row, [size.low for size in self.sizes])

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return self._workspaces[self.variant_for(sizes)](sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.workload_json, self.sizes, self.variants, self.table, self.max_capacity)
