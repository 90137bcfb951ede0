"""Copies a block of an operand into the float32 layout that the tiles read, from any layout and dtype."""

from dataclasses import dataclass

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Index, Variable, minimum
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.caches import LINE_BYTES
from tunefarm.kernels.cpu.contraction.plan import STRETCH, Plan, contiguous_axis
from tunefarm.kernels.cpu.contraction.task import COLUMNS, DEPTH, K0, M0, N0, N_END, ROWS, SCOPE, pointer_to, sized
from tunefarm.kernels.cpu.cursor import Cursor
from tunefarm.kernels.cpu.transposing import transposer
from tunefarm.kernels.cpu.vectors import Piece, Vectors, pieces
from tunefarm.kernels.text import Lines, block, function

_STARTS = {"row": M0, "column": N0, "depth": K0}
_COUNTS = {"row": ROWS, "column": COLUMNS, "depth": DEPTH}
_OUTER0, _INNER0, _PACKED, _TO = map(Variable, ("outer0", "inner0", "packed", "to"))
_O, _I, _L = map(Variable, "oil")


@dataclass(frozen=True)
class Packer:
    """The copy has rows along `inner`, one for each position on `outer`, and is cut into panels of `width`."""

    plan: Plan
    vectors: Vectors
    side: str
    tensor: Accessor
    outer: str
    inner: str
    width: int
    row_stride: int
    panel_scale: int
    """The panel that starts at position i of `inner` lies at i times this."""

    def render(self) -> Lines:
        body = [
            f"const long outer0 = {_STARTS[self.outer]}, outers = {_COUNTS[self.outer]};",
            f"const long inner0 = {_STARTS[self.inner]}, inners = {_COUNTS[self.inner]};",
            f"float *const packed = t->packed_{self.side};",
            f"{self.tensor.pointer_type}const source = {pointer_to(self.tensor)};",
        ]
        body += self.body()
        comment = f"Packs this block of {self.tensor.name} so that its {self.inner} axis is contiguous."
        return function(comment, f"static void pack_{self.side}(const struct task *t)", sized(self.plan, body))

    def body(self) -> Lines:
        across = self.tensor.strides[self.outer]
        return self._transpose() if across.step == 1 and across.run >= self.plan.isa.lanes else self._copy()

    def _source(self, inner: Index, spans: dict[str, int]) -> Cursor:
        corner = {self.outer: _OUTER0 + _O, self.inner: _INNER0 + inner}
        return Cursor(self.vectors, "from", self.tensor, Variable("source"), corner, spans, scope=SCOPE)

    def _copy(self) -> Lines:
        source = self._source(_I, {self.inner: self.width})

        def panel(width: int) -> Lines:
            lines = [source.declare(), f"float *to = {_PACKED + _O * self.row_stride + _I * self.panel_scale};"]
            for piece in pieces(self.plan.isa, width):
                padded, value = Piece(0, piece.lanes, piece.lanes), source.load(self.inner, piece, {})
                lines.append(self.vectors.store(FLOAT32, _TO + piece.start, padded, value))
            return lines

        row = ["long i = 0;", *block(f"for (; i + {self.width} <= inners; i += {self.width})", panel(self.width))]
        if rest := self.plan.view.extents[self.inner] % self.width:
            row += block("if (i < inners)", panel(rest))
        return block("for (long o = 0; o < outers; o++)", row)

    def _transpose(self) -> Lines:
        """Transposes squares in registers. Past the end of `inner` it repeats the last row, which is not used."""
        vectors, lanes = self.vectors, self.plan.isa.lanes
        whole, unroll = Piece(0, lanes, lanes), f"#pragma GCC unroll {lanes}"
        ragged = self.plan.view.extents[self.inner] % lanes
        position = minimum(_I + _L, Variable("inners") - 1) if ragged else _I + _L
        source, each_lane = self._source(position, {}), f"for (long l = 0; l < {lanes}; l++)"
        square = [
            f"{vectors.type(lanes)} square[{lanes}];",
            unroll,
            *block(each_lane, [source.declare(), f"square[l] = {source.load(self.outer, whole, {})};"]),
            f"{transposer(vectors)}(square);",
            unroll,
            f"{each_lane} {vectors.store(FLOAT32, _TO + (_O + _L) * self.row_stride, whole, 'square[l]')}",
        ]
        single = block(each_lane, [source.declare(), f"to[{_O * self.row_stride + _L}] = {source.scalar({})};"])
        strip = [
            f"float *to = {_PACKED + (_I - _I % self.width) * self.panel_scale + _I % self.width};",
            "long o = 0;",
            *block(f"for (; o + {lanes} <= outers; o += {lanes})", square),
            *block("for (; o < outers; o++)", single),
        ]
        return block(f"for (long i = 0; i < inners; i += {lanes})", strip)


def packers(plan: Plan, vectors: Vectors) -> list[Packer]:
    along_depth = ("depth", plan.isa.lanes, plan.packed_stride, 1)
    found = []
    if plan.pack_left:
        found.append(Packer(plan, vectors, "left", plan.view.left, "row", *along_depth))
    if plan.panelled or plan.weights:
        return found
    if plan.pack_right and plan.dot:
        found.append(Packer(plan, vectors, "right", plan.view.right, "column", *along_depth))
    elif plan.pack_right and not plan.fused_packing:
        panels = (plan.tile_columns, plan.tile_columns, plan.block_depth)
        found.append(Packer(plan, vectors, "right", plan.view.right, "depth", "column", *panels))
    return found


def panel_packer(plan: Plan, vectors: Vectors) -> Packer:
    """Packs the whole of one of the constant's matrices, as one block."""
    axes, lanes = ("column", "depth") if plan.dot else ("depth", "column"), plan.isa.lanes
    strides = (plan.panel_floats, 1) if plan.dot else (lanes, plan.panel_floats // lanes)
    return Packer(plan, vectors, "right", plan.view.right, *axes, lanes, *strides)


def line_lister(plan: Plan, vectors: Vectors) -> Lines:
    """Lists the cache lines of the right operand's next block. The tiles prefetch a few at a time as they multiply."""
    right = plan.view.right
    inner = contiguous_axis(right, ("column", "depth")) or "column"
    outer = "depth" if inner == "column" else "column"
    start, end = ({"column": Variable(f"n{side}"), "depth": Variable(f"k{side}")} for side in "01")
    row = [
        f"{right.pointer_type}row = {Variable('source') + vectors.offset(right, outer, _O)};",
        f"for (long i = {start[inner]}; i < {end[inner]}; i += {LINE_BYTES // right.item_bytes})",
        f"    *line++ = (const char *)(row + {vectors.offset(right, inner, _I)});",
        f"*line++ = (const char *)(row + {vectors.offset(right, inner, end[inner] - 1)});",
    ]
    body = [
        f"const long n1 = {minimum(start['column'] + plan.block_columns, N_END)};",
        f"const long k1 = {minimum(start['depth'] + plan.block_depth, plan.depth)};",
        "const char **line = t->next_line = t->lines;",
        *block(f"for (long o = {start[outer]}; o < {end[outer]}; o++)", row),
        "t->last_line = line; /* Tiles that find the list used up prefetch this harmless padding. */",
        f"for (long i = 0; i < {plan.ahead_rate * (plan.block_depth // STRETCH)}; i++) *line++ = (const char *)t;",
    ]
    signature = f"static void list_lines(struct task *t, {right.pointer_type}source, long n0, long k0)"
    return function(
        f"Lists the cache lines of the block of {right.name} at n0, k0, to be prefetched.", signature, sized(plan, body)
    )
