"""The micro-kernel: multiply one register tile over one depth block, then finish and store it."""

from collections.abc import Sequence

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Index, Variable, ceil_div, minimum
from tunefarm.kernels.accessor import Accessor, Place, strided
from tunefarm.kernels.cpu.caches import LINE_BYTES
from tunefarm.kernels.cpu.contraction.plan import STRETCH, Plan
from tunefarm.kernels.cpu.contraction.task import (
    COLUMNS,
    K0,
    M0,
    M_BEGIN,
    N0,
    N_BEGIN,
    ROWS,
    SCOPE,
    field,
    pointer_to,
    sized,
)
from tunefarm.kernels.cpu.cursor import Cursor
from tunefarm.kernels.cpu.vector_math import vector_printer
from tunefarm.kernels.cpu.vectors import Piece, Vectors, pieces
from tunefarm.kernels.text import Lines, bare, block, function

M, N = Variable("m"), Variable("n")
"""A tile's first row and column."""
_K, _I = Variable("k"), Variable("i")
_Cell = tuple[str, Piece, Place]
"""An accumulator's name, and its outputs."""


class Tile:
    """One function for each tile size, so that edges cost no test and no wasted row."""

    def __init__(self, plan: Plan, vectors: Vectors, rows: int, columns: int, packs: bool = False) -> None:
        self.plan, self.vectors, self.rows, self.columns = plan, vectors, rows, columns
        self.name, self.packs = f"{'pack_and_' if packs else ''}tile_{rows}x{columns}", packs
        self.pieces = pieces(plan.isa, columns)
        self.left, self.right = self._left(), self._right()
        self.copy = self._panel("copy", writable=True)
        self.out = self._output(plan.view.out)
        self.next_out = self._cursor(
            "next_out", plan.view.out, {"row": Variable("next_m"), "column": Variable("next_n")}
        )
        minor = (rows < plan.tile_rows and plan.rows > 8 * rows) or (
            columns < plan.tile_columns and plan.columns > 8 * columns
        )
        if plan.ranged_rows:  # Tiles of about equal height share out the rows, so the two tallest do most of the work.
            minor = rows < plan.tile_rows - 1 or (columns < plan.tile_columns and plan.columns > 8 * columns)
        self.shares_finish = plan.ranged_rows and (minor or packs or plan.workload.has_transcendental)
        """Whether it ends in the function that tiles of all heights share, which keeps a range's compile short."""
        self.unroll = 1 if minor or packs else int(plan.config["unroll"])

    def render(self) -> Lines:
        plan = self.plan
        depth = "t->depth" if plan.depth % plan.block_depth else plan.block_depth
        body = [f"const long depth = {depth};", self.left.declare(), self._declare_right()]
        body += [self.copy.declare()] if self.packs else []
        body += [self.out.declare()] if not self.shares_finish or plan.config["prefetch_out"] == "this" else []
        body += self._prefetch_output()
        body += self._dot_products() if plan.dot else self._outer_products()
        body += (
            self._call_shared_finish()
            if self.shares_finish
            else [*self._sums()[1], *self._carry_sums(self._cells(), "return;"), *self._finish()]
        )
        signature = f"static __attribute__((noinline)) void {self.name}(struct task *t, long m, long n)"
        return function(
            f"The {self.rows} x {self.columns} outputs from row m and column n.", signature, sized(plan, body)
        )

    def _declare_right(self) -> str:
        return self.right.declare()

    def render_finish(self) -> Lines:
        """The end of the tiles of this width that share one. It takes their sums row after row."""
        plan, count = self.plan, len(self.pieces)
        operands = self._operands()
        cells: list[_Cell] = [(f"v{j}", piece, {"row": _I}) for j, piece in enumerate(self.pieces)]
        row = [
            f"{self.vectors.type(one.lanes)} {name} = {self._in_tile(_I * count + j, one)};"
            for j, (name, one, _) in enumerate(cells)
        ]
        declared, carry = self._sums()[1], self._carry_sums(cells, "continue;")
        row += [*carry, *(line for name, piece, _ in cells for line in self._finish_vector(name, piece, _I, operands))]
        body = [
            *(["const long depth = t->depth;"] if any("depth" in line for line in carry) else []),
            self.out.declare(),
            *declared,
        ]
        body += [*(cursor.declare() for cursor in operands.values()), "#pragma GCC unroll 1"]
        body += block("for (long i = 0; i < rows; i++)", row)
        parameters = "struct task *t, long m, long n, long rows, const float *tile"
        return function(
            "", f"static __attribute__((noinline)) void finish_{self.columns}({parameters})", sized(plan, body)
        )

    def _in_tile(self, number: Index, piece: Piece, value: str = "") -> str:
        """Loads one vector of the array in which a tile hands over its sums, or stores the value there."""
        address, whole = Variable("tile") + number * self.plan.isa.lanes, Piece(0, piece.lanes, piece.lanes)
        return (
            self.vectors.store(FLOAT32, address, whole, value) if value else self.vectors.load(FLOAT32, address, whole)
        )

    def _call_shared_finish(self) -> Lines:
        cells = self._cells()
        return [
            f"float tile[{len(cells) * self.plan.isa.lanes}] __attribute__((aligned({LINE_BYTES})));",
            *(self._in_tile(number, piece, name) for number, (name, piece, _) in enumerate(cells)),
            f"finish_{self.columns}(t, m, n, {self.rows}, tile);",
        ]

    def _cells(self) -> list[_Cell]:
        return [(f"c{i}_{j}", piece, {"row": i}) for i in range(self.rows) for j, piece in enumerate(self.pieces)]

    def _operands(self) -> dict[str, Cursor]:
        return {name: self._output(self.plan.view.tensors[name]) for name in self.plan.workload.epilogue_operands}

    def _left(self) -> Cursor:
        plan = self.plan
        if plan.pack_left:
            return self._scratch("left", field("packed_left"), row=(M - M0, plan.packed_stride), depth=(0, 1))
        return self._cursor("left", plan.view.left, {"row": M, "column": N, "depth": K0 + _K})

    def _right(self) -> Cursor:
        plan = self.plan
        if self.packs or not plan.pack_right:
            return self._cursor("right", plan.view.right, {"column": N, "depth": K0 + _K})
        if plan.panelled and plan.dot:
            return self._scratch("right", field("packed_right"), column=(N, plan.panel_floats), depth=(K0, 1))
        if plan.panelled:
            start = field("packed_right") + N * (plan.panel_floats // plan.panel_width)
            return self._scratch("right", start, column=(0, 1), depth=(K0, plan.panel_width))
        if plan.dot:
            return self._scratch("right", field("packed_right"), column=(N - N0, plan.packed_stride), depth=(0, 1))
        return self._panel("right")

    def _panel(self, name: str, writable: bool = False) -> Cursor:
        start = field("packed_right") + (N - N0) * self.plan.block_depth
        return self._scratch(name, start, writable, column=(0, 1), depth=(0, self.plan.tile_columns))

    def _output(self, tensor: Accessor) -> Cursor:
        return self._cursor(tensor.name, tensor, {"row": M, "column": N})

    def _cursor(self, name: str, tensor: Accessor, corner: Place) -> Cursor:
        spans = {"column": self.plan.tile_columns} | ({} if self.plan.ranged_rows else {"row": self.plan.tile_rows})
        return Cursor(self.vectors, name, tensor, pointer_to(tensor), corner, spans, _K.name, SCOPE)

    def _scratch(self, name: str, base: Index, writable: bool = False, **axes: tuple[Index, int]) -> Cursor:
        """Each axis is given as the corner's position and the stride."""
        sizes = {axis: (self.plan.view.extents[axis], stride) for axis, (_, stride) in axes.items()}
        corner = {axis: position for axis, (position, _) in axes.items()}
        return Cursor(self.vectors, name, strided(name, FLOAT32, sizes, writable), base, corner)

    def _outer_products(self) -> Lines:
        plan = self.plan
        lines = [
            " ".join(f"{self.vectors.type(piece.lanes)} c{i}_{j} = {{0}};" for j, piece in enumerate(self.pieces))
            for i in range(self.rows)
        ]
        step, prefetches = self._outer_step(), self._prefetch_stretch()
        unroll = f"#pragma GCC unroll {self.unroll}"
        if not prefetches:
            return [*lines, unroll, *block("for (long k = 0; k < depth; k++)", step)]
        if plan.config["prefetch_left"] and plan.rows_ahead < self.rows:
            lines.append(f"const long ahead = {(N - N0) // plan.tile_columns * plan.rows_ahead % plan.tile_rows};")
        lines += self._first_line_ahead() if plan.config["prefetch_block"] else []
        stretch = [*prefetches, unroll, *block(f"for (int step = 0; step < {STRETCH}; step++, k++)", step)]
        # Inside a `while`, gcc 12 drops the inner loop's pragma.
        lines += ["long k = 0;", *block(f"for (long stretch = 0; stretch < depth / {STRETCH}; stretch++)", stretch)]
        if plan.block_depth % STRETCH or plan.depth % STRETCH:
            lines += ["#pragma GCC unroll 1", *block("for (; k < depth; k++)", step)]
        if plan.config["prefetch_block"] and not plan.panelled:
            lines.append("t->next_line = line < t->last_line ? line : t->last_line;")
        return lines

    def _first_line_ahead(self) -> Lines:
        """Tiles that read the same panels share out the next block's lines by their rows."""
        plan = self.plan
        if not plan.panelled:
            return [f"{plan.line_type}line = t->next_line;"]
        above, share = M - (M_BEGIN if plan.columns_outermost else M0), field("lines_a_row")
        return [
            f"const char *line = (const char *)right + t->next_block + {above * share // 256 * LINE_BYTES};",
            f"const long rate = {ceil_div(share * self.rows, 256 * (plan.block_depth // STRETCH))};",
        ]

    def _in_right(self, start: int) -> int:
        """Where a column that starts a vector lies in the right operand's cursor."""
        plan = self.plan
        return start // plan.panel_width * plan.panel_floats if plan.panelled else start

    def _outer_step(self) -> Lines:
        plan, lines = self.plan, self._prefetch_right()
        for j, piece in enumerate(self.pieces):
            padded = Piece(self._in_right(piece.start), piece.lanes, piece.lanes)
            loaded = self.right.load("column", padded if plan.pack_right and not self.packs else piece, {})
            lines.append(f"{self.vectors.type(piece.lanes)} r{j} = {loaded};")
            lines += [self.copy.store("column", padded, {}, f"r{j}")] if self.packs else []
        lines += self.copy.advance("depth", 1) if self.packs else []
        for i in range(self.rows):
            if plan.elementwise:
                loads = [self.left.load("column", piece, {"row": i}) for piece in self.pieces]
                lines += [f"c{i}_{j} += {load} * r{j};" for j, load in enumerate(loads)]
            else:
                lines.append(self._row_products(i))
        return [*lines, *self.left.advance("depth", 1), *self.right.advance("depth", 1)]

    def _row_products(self, i: int) -> str:
        """A narrower last vector takes part of the one broadcast, since another would need a shuffle."""
        kind, value, factors = "float", self.left.scalar({"row": i}), [f"l{i}"] * len(self.pieces)
        if (narrow := self.pieces[-1].lanes) < (wide := self.pieces[0].lanes):
            kind, value = self.vectors.type(wide), self.vectors.splat(wide, value)
            factors[-1] = self.vectors.low(narrow, wide, f"l{i}")
        return f"{kind} l{i} = {value}; " + " ".join(f"c{i}_{j} += {one} * r{j};" for j, one in enumerate(factors))

    def _dot_products(self) -> Lines:
        plan, vectors = self.plan, self.vectors
        lanes = plan.isa.narrowest(plan.depth)
        rows, columns = range(self.rows), range(self.columns)

        def step(count: int) -> Lines:
            piece, vector = Piece(0, lanes, count), vectors.type(lanes)
            lines = [f"{vector} l{i} = {self.left.load('depth', piece, {'row': i})};" for i in rows]
            for j in columns:
                products = " ".join(f"d{i}_{j} += l{i} * r{j};" for i in rows)
                lines.append(f"{vector} r{j} = {self.right.load('depth', piece, {'column': j})}; {products}")
            return lines

        lines = [f"{vectors.type(lanes)} {', '.join(f'd{i}_{j} = {{0}}' for j in columns)};" for i in rows]
        whole = [*step(lanes), *self.left.advance("depth", lanes), *self.right.advance("depth", lanes)]
        lines += ["long k = 0;", f"#pragma GCC unroll {self.unroll}"]
        lines += block(f"for (; k + {lanes} <= depth; k += {lanes})", whole)
        if plan.depth % lanes:
            lines += block("if (k < depth)", step(plan.depth % lanes))
        for i in rows:
            for j, piece in enumerate(self.pieces):
                totals = [vectors.total(lanes, f"d{i}_{piece.start + lane}") for lane in range(piece.count)]
                lines.append(f"{vectors.type(piece.lanes)} c{i}_{j} = {{{', '.join(totals)}}};")
        return lines

    def _prefetch_output(self) -> Lines:
        """Prefetches this tile's outputs at once, or sets out to prefetch the next tile's as the stretches pass."""
        plan, choice = self.plan, self.plan.config["prefetch_out"]
        if choice == "this":
            return block(f"for (long i = 0; i < {self.rows}; i++)", self._prefetch_row(self.out, self.columns))
        if choice == "none":
            return []
        if plan.config["sweep"] == "across":
            stays = f"{N + plan.tile_columns} < {N0 + COLUMNS}"
            corner = f"next_m = stays ? m : {M + plan.tile_rows}, next_n = stays ? {N + plan.tile_columns} : {N0}"
        else:
            stays = f"{M + plan.tile_rows} < {M0 + ROWS}"
            corner = f"next_m = stays ? {M + plan.tile_rows} : {M0}, next_n = stays ? n : {N + plan.tile_columns}"
        return [f"const long stays = {stays}, {corner};", self.next_out.declare()]

    @staticmethod
    def _prefetch_row(cursor: Cursor, columns: int) -> Lines:
        starts = sorted({*range(0, columns, LINE_BYTES // cursor.tensor.item_bytes), columns - 1})
        return [f"__builtin_prefetch({cursor.address({'row': _I, 'column': start})}, 1);" for start in starts]

    def _prefetch_right(self) -> Lines:
        """Prefetches the right operand some steps down, or in the next tile across."""
        choice = self.plan.config["prefetch_right"]
        if choice == "none" or (self.plan.fused_packing and not self.packs):
            return []
        down, across = {"near": (6, 0), "far": (16, 0), "across": (0, self.plan.tile_columns)}[str(choice)]
        apart = self.plan.panel_width if self.plan.panelled else LINE_BYTES // self.right.tensor.item_bytes
        places = [{"depth": down, "column": self._in_right(across + start)} for start in range(0, self.columns, apart)]
        return [f"__builtin_prefetch({self.right.address(place)});" for place in places]

    def _prefetch_stretch(self) -> Lines:
        """Prefetches the left operand's next rows, and a few lines of the right operand's next block."""
        plan, lines = self.plan, []
        if plan.config["prefetch_left"]:
            first = plan.tile_rows + (Variable("ahead") if plan.rows_ahead < self.rows else 0)
            addresses = [self.left.address({"row": first + i}) for i in range(min(self.rows, plan.rows_ahead))]
            lines += [f"__builtin_prefetch({address}, 0, 2);" for address in addresses]
        if plan.config["prefetch_block"] and plan.panelled:
            each = [f"__builtin_prefetch(line + {4 * self._in_right(one.start)}, 0, 2);" for one in self.pieces]
            lines += ["#pragma GCC unroll 1", *block(f"for (long i = 0; i < rate; i++, line += {LINE_BYTES})", each)]
        elif plan.config["prefetch_block"]:
            form, step = ("line[{}]", 1) if plan.lists_lines else ("line + {}", LINE_BYTES)
            lines += [f"__builtin_prefetch({form.format(index * step)}, 0, 2);" for index in range(plan.ahead_rate)]
            lines.append(f"line += {plan.ahead_rate * step};")
        if plan.config["prefetch_out"] == "next":
            count = ceil_div(plan.tile_rows, plan.block_depth // STRETCH)
            first = _K // STRETCH * count
            head = f"for (long i = {first}; i < {minimum(first + count, plan.tile_rows)}; i++)"
            lines += block(head, self._prefetch_row(self.next_out, plan.tile_columns))
        return lines

    def _sums(self) -> tuple[Cursor, Lines]:
        """Where partial sums wait between depth blocks, with any declaration that it needs."""
        plan = self.plan
        if plan.sums_in_output or plan.depth_blocks == 1:
            return self.out, []
        row, column = (M - M_BEGIN, N - N0) if plan.columns_outermost else (M - M0, N - N_BEGIN)
        sums = self._scratch("sums", field("sums"), True, row=(row, plan.sums_stride), column=(column, 1))
        return sums, [sums.declare()]

    def _carry_sums(self, cells: Sequence[_Cell], leave: str) -> Lines:
        """Adds the earlier depth blocks' sums, and leaves unless this block is the last."""
        plan, sums = self.plan, self._sums()[0]
        if plan.depth_blocks == 1:
            return []
        lines = block("if (t->k0 > 0)", [f"{c} += {sums.load('column', piece, at)};" for c, piece, at in cells])
        if plan.workload.epilogue or not plan.sums_in_output:
            stores = [sums.store("column", piece, at, c) for c, piece, at in cells]
            lines += block(f"if (t->k0 + depth < {plan.depth})", [*stores, leave])
        return lines

    def _finish(self) -> Lines:
        operands = self._operands()
        lines = [cursor.declare() for cursor in operands.values()]
        simple = self.out.even("column") and self.out.tensor.strides["column"].step <= 1
        if self.rows == 1 or (simple and not self.plan.workload.has_transcendental):
            for i in range(self.rows):
                for j, piece in enumerate(self.pieces):
                    lines += self._finish_vector(f"c{i}_{j}", piece, i, operands)
            return lines
        # Long code is written once, in a loop over rows, which keeps the compile short and the code in cache.
        row = []
        for j, piece in enumerate(self.pieces):
            vector, cells = self.vectors.type(piece.lanes), ", ".join(f"c{i}_{j}" for i in range(self.rows))
            lines.append(f"const {vector} column{j}[] = {{{cells}}};")
            row += [f"{vector} v{j} = column{j}[i];", *self._finish_vector(f"v{j}", piece, _I, operands)]
        return [*lines, "#pragma GCC unroll 1", *block(f"for (long i = 0; i < {self.rows}; i++)", row)]

    def _finish_vector(self, name: str, piece: Piece, row: Index, operands: dict[str, Cursor]) -> Lines:
        place, printer = {"row": row}, vector_printer(self.vectors, piece.lanes)
        loaded = {own: cursor.load("column", piece, place) for own, cursor in operands.items()}
        lines = [f"{name} = {bare(printer(step.tree, name, loaded))};" for step in self.plan.workload.epilogue]
        return [*lines, self.out.store("column", piece, place, name)]
