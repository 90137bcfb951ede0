"""Copies a block of an operand into the float32 layout that the tiles read, from any layout and dtype."""

from dataclasses import dataclass

from tunefarm.kernels.cpu.cursor import Cursor
from tunefarm.kernels.cpu.plan import LINE_BYTES, STRETCH, Plan, contiguous_axis
from tunefarm.kernels.cpu.transposing import transposer
from tunefarm.kernels.cpu.vectors import Piece, Vectors, pieces
from tunefarm.kernels.text import Lines, block, function, plus, times
from tunefarm.kernels.view import Tensor

_STARTS = {"row": "t->m0", "column": "t->n0", "depth": "t->k0"}
_COUNTS = {"row": "t->rows", "column": "t->columns", "depth": "t->depth"}


@dataclass(frozen=True)
class Packer:
    """The copy has rows along `inner`, one for each position on `outer`, and is cut into panels of `width`."""

    plan: Plan
    vectors: Vectors
    side: str
    tensor: Tensor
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
            f"__typeof__(t->{self.tensor.name}) const source = t->{self.tensor.name};",
        ]
        across = self.tensor.walks[self.outer]
        transposed = across.step == 1 and across.run >= self.plan.isa.lanes
        body += self._transpose() if transposed else self._copy()
        comment = f"Packs this block of {self.tensor.name} so that its {self.inner} axis is contiguous."
        return function(comment, f"static void pack_{self.side}(const struct task *t)", body)

    def _source(self, outer: str, inner: str, spans: dict[str, int]) -> Cursor:
        return Cursor(self.vectors, "from", self.tensor, "source", {self.outer: outer, self.inner: inner}, spans)

    def _copy(self) -> Lines:
        source = self._source("outer0 + o", "inner0 + i", {self.inner: self.width})

        def panel(width: int) -> Lines:
            lines = [source.declare()]
            lines.append(f"float *to = {plus('packed', times('o', self.row_stride), times('i', self.panel_scale))};")
            for piece in pieces(self.plan.isa, width):
                padded, value = Piece(0, piece.lanes, piece.lanes), source.load(self.inner, piece, {})
                lines.append(self.vectors.store("float32", plus("to", piece.start), padded, value))
            return lines

        row = ["long i = 0;", *block(f"for (; i + {self.width} <= inners; i += {self.width})", panel(self.width))]
        if rest := self.plan.view.extents[self.inner] % self.width:
            row += block("if (i < inners)", panel(rest))
        return block("for (long o = 0; o < outers; o++)", row)

    def _transpose(self) -> Lines:
        """Turns squares in registers. Past the end of `inner` it repeats the last row, which no result depends on."""
        vectors, lanes = self.vectors, self.plan.isa.lanes
        whole, unroll = Piece(0, lanes, lanes), f"#pragma GCC unroll {lanes}"
        ragged = self.plan.view.extents[self.inner] % lanes
        position = "inner0 + (i + l < inners ? i + l : inners - 1)" if ragged else "inner0 + i + l"
        source, each_lane = self._source("outer0 + o", position, {}), f"for (long l = 0; l < {lanes}; l++)"
        square = [
            f"{vectors.type(lanes)} square[{lanes}];",
            unroll,
            *block(each_lane, [source.declare(), f"square[l] = {source.load(self.outer, whole, {})};"]),
            f"{transposer(vectors)}(square);",
            unroll,
            f"{each_lane} {vectors.store('float32', f'to + (o + l) * {self.row_stride}', whole, 'square[l]')}",
        ]
        single = block(each_lane, [source.declare(), f"to[o * {self.row_stride} + l] = {source.scalar({})};"])
        strip = [
            f"float *to = packed + {times(f'i - i % {self.width}', self.panel_scale)} + i % {self.width};",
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
    if plan.pack_right and plan.dot:
        found.append(Packer(plan, vectors, "right", plan.view.right, "column", *along_depth))
    elif plan.pack_right and not plan.fused_packing:
        panels = (plan.tile_columns, plan.tile_columns, plan.block_depth)
        found.append(Packer(plan, vectors, "right", plan.view.right, "depth", "column", *panels))
    return found


def line_lister(plan: Plan, vectors: Vectors) -> Lines:
    """Lists the cache lines of the right operand's next block. The tiles prefetch a few at a time as they multiply."""
    right = plan.view.right
    inner = contiguous_axis(right, ("column", "depth")) or "column"
    outer = "depth" if inner == "column" else "column"
    start, end = {"column": "n0", "depth": "k0"}, {"column": "n1", "depth": "k1"}
    row = [
        f"__typeof__(source) row = {plus('source', vectors.offset(right, outer, 'o'))};",
        f"for (long i = {start[inner]}; i < {end[inner]}; i += {LINE_BYTES // right.item_bytes})",
        f"    *line++ = (const char *)(row + {vectors.offset(right, inner, 'i')});",
        f"*line++ = (const char *)(row + {vectors.offset(right, inner, f'{end[inner]} - 1')});",
    ]
    body = [
        f"const long n1 = least(n0 + {plan.block_columns}, t->n_end);",
        f"const long k1 = least(k0 + {plan.block_depth}, {plan.depth});",
        "const char **line = t->next_line = t->lines;",
        *block(f"for (long o = {start[outer]}; o < {end[outer]}; o++)", row),
        "t->last_line = line; /* Tiles that find the list used up prefetch this harmless padding. */",
        f"for (long i = 0; i < {plan.ahead_rate * (plan.block_depth // STRETCH)}; i++) *line++ = (const char *)t;",
    ]
    signature = f"static void list_lines(struct task *t, __typeof__(t->{right.name}) source, long n0, long k0)"
    return function(f"Lists the cache lines of the block of {right.name} at n0, k0, to be prefetched.", signature, body)
