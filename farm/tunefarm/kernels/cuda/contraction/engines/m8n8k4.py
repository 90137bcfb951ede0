"""Volta's tensor cores. A warp's four quadpairs each multiply 8 × 8 × 4, and lie two by two in a piece.

A lane's fragment is either four steps of the sum at one position, or four positions at one step. So a tile is read
the way it lies, 16 bytes at a time: eight steps for one piece, or eight positions, which two pieces then share.
"""

from functools import cached_property

from tunefarm.core.index import Index, Variable, minimum
from tunefarm.kernels.cuda.contraction.engines.base import DEPTH, FIRST, LANE, Engine, K, issue, shared_load
from tunefarm.kernels.cuda.contraction.tiles import Tile
from tunefarm.kernels.cuda.instructions import Instruction, instructions_for
from tunefarm.kernels.cuda.text import unrolled
from tunefarm.kernels.text import Lines

_HALF = Variable("half")
"""Which four of a slice's eight steps."""


class M8n8k4(Engine):
    words = "tensor cores (mma.sync.m8n8k4)"
    layouts = ("swizzled",)
    slice_depth, fragment_reads = 8, 2

    @cached_property
    def _instruction(self) -> Instruction:
        return instructions_for(self.left.dtype, self.sm)["m8n8k4"]

    def _side(self, tile: Tile, lane: Index) -> Index:
        """Which of the two places along the tile's axis this lane's quadpair has."""
        return lane // (4 if tile is self.left else 8) % 2

    def _position(self, tile: Tile, piece: Index, side: Index, index: Index) -> Index:
        """Where in the warp's tile a quadpair has its row or its column of that index, from 0 to 7."""
        group = index // 4 * 2 + side
        if tile.along_depth:
            return piece * 16 + group * 4 + index % 4
        pieces = self.row_pieces if tile is self.left else self.column_pieces
        sharing = minimum(2, pieces - piece // 2 * 2) if pieces % 2 else 2
        return piece // 2 * 32 + (group * sharing + piece % 2) * 4 + index % 4

    def line(self, lane: Index, element: Index) -> Index:
        index = self._instruction.c.position(lane, element)[0]
        return index % 2 + self._side(self.left, lane) * 2 + index // 2 * 4

    def row(self, piece: Index, line: Index) -> Index:
        return self._position(self.left, piece, line // 2 % 2, line % 2 + line // 4 * 2)

    def column(self, piece: Index, lane: Index, element: Index) -> Index:
        index = self._instruction.c.position(lane, element)[1]
        return self._position(self.right, piece, self._side(self.right, lane), index)

    def load(self, tile: Tile, pieces: int) -> Lines:
        side, i = self._side(tile, LANE), Variable("i")
        if tile.along_depth:
            position = self._position(tile, 0, side, self._instruction.a.position(LANE, 0)[0])
            address = tile.address((FIRST + position, DEPTH), (i * 16, K))
            return unrolled("i", pieces, shared_load("ld.shared.v4.b32", address, "=r", ["fragments[i].item"], 4))
        depth = DEPTH + ((_HALF + side) % 2 if self.left_in_registers else _HALF) * 4 + LANE % 4
        body = []
        for piece in range(0, pieces, 2):
            targets = [f"(fragments[{one}].item + 2 * half)" for one in range(piece, min(pieces, piece + 2))]
            position = self._position(tile, piece, side, LANE // 16 * 4) - piece * 16
            address = tile.address((FIRST + position, depth), (piece * 16, K))
            body += shared_load(f"ld.shared.v{2 * len(targets)}.b32", address, "=r", targets, 2)
        return unrolled(_HALF.name, 2, body)

    def add_product(self) -> Lines:
        layouts = f"{'row' if self.left.along_depth else 'col'}.{'col' if self.right.along_depth else 'row'}"
        return [line for half in ((0, 1), (2, 3)) for line in issue(self._instruction, layouts, 0, half, half)]

    def left_from_sums(self) -> Lines:
        return [
            "/* Two lanes each hold half of two rows, and swap so that each has one. */",
            "const unsigned upper = pack_halves(sums[4 * slice], sums[4 * slice + 1]);",
            "const unsigned lower = pack_halves(sums[4 * slice + 2], sums[4 * slice + 3]);",
            "const unsigned swapped = __shfl_xor_sync(0xffffffff, lane & 2 ? upper : lower, 2);",
            "fragment.item[0] = lane & 2 ? swapped : upper, fragment.item[1] = lane & 2 ? lower : swapped;",
            "/* The other four steps come from the quadpair beside this one. So each takes its own four first. */",
            *unrolled("i", 2, ["fragment.item[2 + i] = __shfl_xor_sync(0xffffffff, fragment.item[i], 8);"]),
        ]
