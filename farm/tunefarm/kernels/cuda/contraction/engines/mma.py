"""Tensor cores from Turing on: mma.sync, on fragments that ldmatrix loads."""

import itertools
from functools import cached_property

from tunefarm.core.index import Index, Variable
from tunefarm.kernels.cuda.contraction.engines.base import DEPTH, FIRST, LANE, PIECE_ROWS, Engine, K, issue, shared_load
from tunefarm.kernels.cuda.contraction.tiles import Tile
from tunefarm.kernels.cuda.instructions import Fragment, Instruction, instructions_for
from tunefarm.kernels.cuda.text import unrolled
from tunefarm.kernels.text import Lines


def _quarter(matrix: Index) -> tuple[Index, Index]:
    """Where in a piece lies each of the four 8 × 8 matrices that ldmatrix loads, as a row and a column of a or of b."""
    return matrix % 2 * 8, matrix // 2 * 8


class Mma(Engine):
    words = "tensor cores (mma.sync)"
    layouts = ("swizzled", "padded")
    slice_depth, fragment_reads = 16, 1

    @cached_property
    def _instruction(self) -> Instruction:
        return instructions_for(self.left.dtype, self.sm)["mma"]

    def line(self, lane: Index, element: Index) -> Index:
        return self._instruction.c.position(lane, element % 4)[0]

    def row(self, piece: Index, line: Index) -> Index:
        return piece * PIECE_ROWS + line

    def column(self, piece: Index, lane: Index, element: Index) -> Index:
        return piece * self.piece_columns + element // 4 * 8 + self._instruction.c.position(lane, element % 4)[1]

    def load(self, tile: Tile, pieces: int) -> Lines:
        """Each eight lanes give the lines of one matrix."""
        position, depth = _quarter(LANE // 8)[:: 1 if tile is self.left else -1]
        position, depth = (position + LANE % 8, depth) if tile.along_depth else (position, depth + LANE % 8)
        opcode = f"ldmatrix.sync.aligned.m8n8.x4{'' if tile.along_depth else '.trans'}.shared.b16"
        address = tile.address((FIRST + position, DEPTH + depth), (Variable("i") * 16, K))
        return unrolled("i", pieces, shared_load(opcode, address, "=r", ["fragments[i].item"], 4))

    def add_product(self) -> Lines:
        instruction, body = self._instruction, []
        _, columns, depth = instruction.shape
        for k, n in itertools.product(range(0, self.slice_depth, depth), range(0, self.piece_columns, columns)):
            left, right = self._held_in(instruction.a, 0, k), self._held_in(instruction.b, k, n)
            body += issue(instruction, "row.col", n // columns * instruction.c.elements, left, right)
        return body

    def _held_in(self, fragment: Fragment, top: int, left: int) -> list[int]:
        """Which of a piece's registers make the instruction's fragment at that corner."""
        quarters = [_quarter(number) for number in range(4)]
        elements = range(0, fragment.elements, self._instruction.elements_in_a_register)
        positions = (fragment.position(0, element) for element in elements)
        return [quarters.index((top + row, left + column)) for row, column in positions]

    def left_from_sums(self) -> Lines:
        """The sums of a piece lie in the very lanes that a left fragment does."""
        return unrolled("i", 4, ["fragment.item[i] = pack_halves(sums[2 * i], sums[2 * i + 1]);"])
