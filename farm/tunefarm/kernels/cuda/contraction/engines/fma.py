"""Plain float32 multiply-adds. Lanes form 4 rows of 8, and each holds 4 × 4 sums of a 16 × 32 piece."""

from tunefarm.core.index import Index, Variable
from tunefarm.kernels.cuda.contraction.engines.base import DEPTH, FIRST, LANE, PIECE_ROWS, Engine, K, shared_load
from tunefarm.kernels.cuda.contraction.tiles import Tile
from tunefarm.kernels.cuda.text import unrolled
from tunefarm.kernels.text import Lines


class Fma(Engine):
    words = "plain FMAs"
    layouts = ("padded",)
    piece_columns, slice_depth = 32, 4
    fragment, fragment_reads = ("float", 16), 4
    pipelined = False

    @property
    def adjacent(self) -> int:
        return 1 if self.right.along_depth else 4

    def line(self, lane: Index, element: Index) -> Index:
        return lane // 8 + element // 4 * 4

    def row(self, piece: Index, line: Index) -> Index:
        return piece * PIECE_ROWS + (line if self.left.along_depth else line % 4 * 4 + line // 4)

    def column(self, piece: Index, lane: Index, element: Index) -> Index:
        return piece * self.piece_columns + self._own(self.right, lane, element % 4)

    def _own(self, tile: Tile, lane: Index, value: Index) -> Index:
        """Where a lane's four values lie, so that it reads 16 bytes at a time and neighbours use other banks."""
        place, places = (lane // 8, 4) if tile is self.left else (lane % 8, 8)
        return place + value * places if tile.along_depth else place * 4 + value

    def load(self, tile: Tile, pieces: int) -> Lines:
        start, v = Variable("i") * (PIECE_ROWS if tile is self.left else self.piece_columns), Variable("v")
        further: tuple[Index, Index]
        if tile.along_depth:
            further, item = (start + self._own(tile, 0, v), K), "v * 4 + w"
        else:
            further, item = (start, K // 32 * 32 + K // 4 % 8 + v * 8 if self.left_in_registers else K + v), "w * 4 + v"
        address = tile.address((FIRST + self._own(tile, LANE, 0), DEPTH), further)
        four = ["float four[4];", *shared_load("ld.shared.v4.f32", address, "=f", ["four"], 4)]
        four += unrolled("w", 4, [f"fragments[i].item[{item}] = four[w];"])
        return unrolled("i", pieces, unrolled("v", 4, four))

    def add_product(self) -> Lines:
        return unrolled("d", 4, unrolled("e", 16, ["sums[e] += l.item[e / 4 * 4 + d] * r.item[e % 4 * 4 + d];"]))

    def left_from_sums(self) -> Lines:
        """A slice is the four columns that one lane of each eight has, which lie eight apart."""
        return unrolled("e", 16, ["fragment.item[e] = __shfl_sync(0xffffffff, sums[e], lane / 8 * 8 + slice);"])
