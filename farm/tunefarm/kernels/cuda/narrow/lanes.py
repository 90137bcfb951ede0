"""How a streaming warp multiplies a decoded slab by its rows of activations, all in registers.

A lane has `weights[4]`, a run for each of its columns, and `activations[loads]`, the same run of some rows. Its sums
are `float sums[pieces][loads][elements]`. The weights are a tensor core's left operand, so eight rows fill its right.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tunefarm.core.dtypes import FLOAT16
from tunefarm.core.index import Index, Variable
from tunefarm.kernels.cuda.contraction.engines.base import LANE, issue
from tunefarm.kernels.cuda.instructions import Instruction, instructions_for
from tunefarm.kernels.cuda.narrow.dequantizing import float_in_words
from tunefarm.kernels.cuda.narrow.layout import COLUMN_STRIDE, LANE_COLUMNS, PANEL, RUN, Layout
from tunefarm.kernels.cuda.text import unrolled
from tunefarm.kernels.text import Lines


@dataclass
class Lanes(ABC):
    layout: Layout
    load_rows: int
    """How many rows the warp's lanes hold after one load of activations."""
    pieces: int
    elements: int

    @property
    def partial(self) -> bool:
        """Whether each piece is one column's sum over the lane's own runs, to which three other lanes must add."""
        return self.pieces == LANE_COLUMNS

    @property
    @abstractmethod
    def line_stride(self) -> int:
        """With rows of sums so far apart in shared memory, a warp's stores share no bank."""

    @abstractmethod
    def place(self, piece: Index, element: Index) -> tuple[Index, Index]:
        """A sum's row among those of its load, and its column in the panel."""

    @abstractmethod
    def add_products(self) -> Lines:
        """Adds the products of `weights` and the run `activations` to `all[piece][load]`, for each piece."""


class FmaLanes(Lanes):
    line_stride = PANEL

    def place(self, piece: Index, element: Index) -> tuple[Index, Index]:
        return 0, piece * COLUMN_STRIDE + self.layout.column_of(LANE)

    def add_products(self) -> Lines:
        dtype = self.layout.workload.dtype
        each = [
            f"const float x = {float_in_words(dtype)};",
            *unrolled("piece", self.pieces, ["all[piece][load][0] += weights[piece][i] * x;"]),
        ]
        copy = [f"unsigned words[{RUN * dtype.bits // 32}];", "memcpy(words, &activations, sizeof words);"]
        return [*copy, *unrolled("i", RUN, each)]


@dataclass
class TensorLanes(Lanes):
    instruction: Instruction

    @property
    def line_stride(self) -> int:
        return PANEL + (1 if self.partial else 4)

    def place(self, piece: Index, element: Index) -> tuple[Index, Index]:
        column, row = self.instruction.c.position(LANE, element)
        return row, piece * self.instruction.shape[0] + column

    def add_products(self) -> Lines:
        """The order of a sum's steps is free, so each instruction takes the next pairs of every lane's run."""
        columns, pairs, at_once = LANE_COLUMNS // self.pieces, RUN // 2, self.instruction.b.elements // 2
        each = [
            "float *sums = all[piece][load];",
            f"Vector<unsigned, {columns * pairs}> l;",
            f"memcpy(&l, weights + {Variable('piece') * columns}, sizeof l);",
        ]
        for first in range(0, pairs, at_once):
            right = range(first, first + at_once)
            left = [column * pairs + pair for pair in right for column in range(columns)]
            each += issue(self.instruction, "row.col", 0, left, right)
        copy = [f"Vector<unsigned, {pairs}> r;", "memcpy(&r, &activations, sizeof r);"]
        return [*copy, *unrolled("piece", self.pieces, each)]


def lanes_for(layout: Layout, sm: int) -> Lanes:
    if layout.engine == "fma":
        return FmaLanes(layout, 1, LANE_COLUMNS, 1)
    instruction = instructions_for(FLOAT16, sm)[layout.engine]
    columns, rows, _ = instruction.shape
    return TensorLanes(layout, rows, PANEL // columns, instruction.c.elements, instruction)
