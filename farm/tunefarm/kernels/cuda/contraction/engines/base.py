"""What every engine gives a kernel.

A warp's tile is a grid of pieces, each of 16 rows. Its sums are `float sums[row pieces][column pieces][elements]`.
It multiplies one slice of the reduction at a time, from a `Fragment` of each piece of each operand.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tunefarm.core.index import Index, Variable
from tunefarm.kernels.cuda.contraction.tiles import Tile, render_addressing
from tunefarm.kernels.cuda.instructions import Instruction
from tunefarm.kernels.cuda.text import WARP, asm_operands, assembly, device, registers, unrolled
from tunefarm.kernels.text import Lines

PIECE_ROWS = 16
LANE = Variable("lane", high=WARP - 1)
FIRST, DEPTH, K = map(Variable, ("first", "depth", "k"))


@dataclass
class Engine(ABC):
    left: Tile
    right: Tile
    warp_rows: int
    warp_columns: int
    sm: int
    left_in_registers: bool = False
    """Whether the left fragments come from `left_from_sums`, and there is no left tile."""

    words: ClassVar[str]
    layouts: ClassVar[tuple[str, ...]]
    """The layouts of a tile that it reads with no bank conflict."""
    piece_columns: ClassVar[int] = 16
    slice_depth: ClassVar[int]
    fragment: ClassVar[tuple[str, int]] = "unsigned", 4
    """The type and the number of a fragment's registers."""
    fragment_reads: ClassVar[int]
    """How many times a warp's loads move each value of its tiles."""
    pipelined: ClassVar[bool] = True
    """Whether there are registers for the next slice's fragments while one is multiplied."""

    @property
    def elements(self) -> int:
        return PIECE_ROWS * self.piece_columns // WARP

    @property
    def row_pieces(self) -> int:
        return self.warp_rows // PIECE_ROWS

    @property
    def column_pieces(self) -> int:
        return self.warp_columns // self.piece_columns

    @property
    def adjacent(self) -> int:
        """How many of a lane's sums in a row have adjacent columns."""
        return 2

    @property
    def sums_shape(self) -> str:
        return f"[{self.row_pieces}][{self.column_pieces}][{self.elements}]"

    @abstractmethod
    def line(self, lane: Index, element: Index) -> Index:
        """Which of its piece's 16 lines a sum is in. Each 16 lanes hold four adjacent lines of an element."""

    @abstractmethod
    def row(self, piece: Index, line: Index) -> Index:
        """A line's row in the warp's tile."""

    @abstractmethod
    def column(self, piece: Index, lane: Index, element: Index) -> Index:
        """A sum's column in the warp's tile."""

    @abstractmethod
    def load(self, tile: Tile, pieces: int) -> Lines:
        """Fills `fragments` from `tile`, for the slice at `k` of the warp's share, from `first` and `depth` on."""

    @abstractmethod
    def add_product(self) -> Lines:
        """Adds the product of the fragments `l` and `r` to a piece's `sums`."""

    @abstractmethod
    def left_from_sums(self) -> Lines:
        """Fills a left `fragment` with one `slice` of the `sums` that an earlier product left in a piece."""

    def render(self) -> Lines:
        sides = [] if self.left_in_registers else [(self.left, self.row_pieces)]
        lines = ["typedef Vector<{}, {}> Fragment;".format(*self.fragment), ""]
        for tile, pieces in [*sides, (self.right, self.column_pieces)]:
            parameters = f"Fragment *fragments, const {tile.dtype.c_type} *tile, int first, int depth, int k, int lane"
            lines += render_addressing(tile)
            lines += device("", f"void load_{tile.name}({parameters})", self.load(tile, pieces))
        if self.left_in_registers:
            lines += self._render_left_from_sums()
        each = unrolled("j", self.column_pieces, ["add_product(sums[i][j], left[i], right[j]);"])
        return [
            *lines,
            *device("", "void add_product(float *sums, const Fragment &l, const Fragment &r)", self.add_product()),
            *device(
                f"Adds the products of a slice of {self.slice_depth} to the warp's sums.",
                f"void multiply(float sums{self.sums_shape}, const Fragment *left, const Fragment *right)",
                unrolled("i", self.row_pieces, each),
            ),
        ]

    def _render_left_from_sums(self) -> Lines:
        each = [
            "Fragment &fragment = fragments[i];",
            "const float *sums = earlier[i][piece];",
            *self.left_from_sums(),
        ]
        earlier = f"const float earlier[][{self.left.depth // self.piece_columns}][{self.elements}]"
        return device(
            "An earlier product's sums become the left operand, without leaving the registers.",
            f"void left_from_sums(Fragment *fragments, {earlier}, int piece, int slice, int lane)",
            unrolled("i", self.row_pieces, each),
        )


def shared_load(opcode: str, address: str, constraint: str, targets: Sequence[str], words: int) -> Lines:
    """One load, which gives so many words to each of the arrays. In assembly, or the compiler might split it."""
    count, outputs = words * len(targets), ", ".join(asm_operands(constraint, array, range(words)) for array in targets)
    return assembly(f"{opcode} {registers(0, count)}, [%{count}]", outputs, f'"r"({address})', memory=True)


def issue(instruction: Instruction, layouts: str, first_sum: int, left: Sequence[int], right: Sequence[int]) -> Lines:
    """One instruction, on `sums` and on these registers of the fragments `l` and `r`."""
    count = instruction.c.elements
    shapes = ((0, count), (count, len(left)), (count + len(left), len(right)), (0, count))
    return assembly(
        f"{instruction.opcode.format(layouts)} {', '.join(registers(*shape) for shape in shapes)}",
        asm_operands("+f", "sums", range(first_sum, first_sum + count)),
        f"{asm_operands('r', 'l.item', left)}, {asm_operands('r', 'r.item', right)}",
    )
