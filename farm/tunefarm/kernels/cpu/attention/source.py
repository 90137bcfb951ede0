"""A CPU attention kernel's source. A task takes a few vectors of one head's queries through the keys, block by block.

Vectors run along the queries throughout. So the online softmax needs no sum across lanes, both products are one
micro-kernel, and only the queries, the mask and the output are transposed.
"""

import math
from dataclasses import replace

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.elementwise import X
from tunefarm.core.index import Index, Variable, ceil_div, largest, minimum, round_up, total, variables
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config
from tunefarm.core.sizes import KEYS, QUERIES
from tunefarm.kernels.cpu.caches import odd_lines
from tunefarm.kernels.cpu.contraction.task import declare_task, scratch_fields
from tunefarm.kernels.cpu.cursor import Cursor
from tunefarm.kernels.cpu.entry import MINIMUM, argument_pointers, cpu_heading, cpu_source, render_entry, run_tasks
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.cpu.transposing import transposer
from tunefarm.kernels.cpu.vector_math import NEGATIVE_INFINITY, exp_negative, lane_numbers, larger, select
from tunefarm.kernels.cpu.vectors import NARROWEST, Piece, Vectors
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, function, size_parameters, struct
from tunefarm.kernels.view import attention_tensors

_HEAD, _QUERY0, _KEY0, _KEY, _ROWS = map(Variable, ("head", "query0", "key0", "key", "rows"))
_TO, _R, _C, _L = map(Variable, ("to", "r", "c", "l"))


class AttentionSource:
    def __init__(self, workload: Attention, isa: Isa, config: Config) -> None:
        self._workload, self._config, self._vectors, self._lanes = workload, config, Vectors(isa), isa.lanes
        self._tile_keys, self._tile_depth = int(config["tile_keys"]), int(config["tile_depth"])
        self.width = int(config["tile_vectors"]) * isa.lanes
        blocks = ceil_div(workload.keys, int(config["block_keys"]))
        self.block_keys = round_up(ceil_div(workload.keys, blocks), self._tile_keys)
        self._stride = odd_lines(workload.depth)
        self._whole = Piece(0, isa.lanes, isa.lanes)
        self._vector, self._parts = self._vectors.type(isa.lanes), ceil_div(workload.num_queries, self.width)
        self._declared, self._passed = size_parameters(variables(workload.num_keys))
        head, scores = (workload.num_keys + self._tile_keys) * self._stride, self.block_keys * self.width
        floats = {"keys": head, "values": head, "scores": scores, **({"masks": scores} if workload.mask else {})}
        floats |= dict.fromkeys(("queries", "sums"), workload.depth * self.width)
        self._scratch = {name: 4 * round_up(count, 16) for name, count in floats.items()}

    def render(self) -> Source:
        workload, isa, cursors = (
            self._workload,
            self._vectors.isa,
            attention_cursors(self._workload, self._vectors, _QUERY0, 1),
        )
        tasks = workload.batch_size * workload.heads * self._parts
        threads, scratch_bytes = min(workload.threads, largest(tasks)), total(*self._scratch.values())
        functions = [*self._pack(cursors["k"]), *self._pack(cursors["v"]), *self._load_lanes(cursors["q"], "depth")]
        functions += self._load_lanes(cursors["mask"], "key") if workload.mask else []
        functions += self._store_rows(cursors["out"])
        for count in self._vector_counts():
            functions += self._attend(count, cursors)
        functions += self._run_tasks(cursors)
        functions += render_entry(workload, tasks, threads, scratch_bytes, max_chunks=1)  # Each chunk packs its keys.
        task = struct("task", scratch_fields(self._scratch))
        lines = [*cpu_heading(workload, isa, threads, self._config), *self._vectors.definitions(), *MINIMUM, *task]
        tiles = {
            QUERIES: (self.width, self.block_keys),
            KEYS: (math.lcm(self._lanes, self._tile_keys), self.block_keys),
        }
        return cpu_source(workload, isa, [*lines, *functions], threads, scratch_bytes, tiles)

    def _vector_counts(self) -> list[int]:
        """How many vectors of queries a task may have."""
        full = self.width // self._lanes
        if isinstance(queries := self._workload.num_queries, int):
            return sorted({ceil_div((queries - 1) % self.width + 1, self._lanes), full})
        return list(range(1, full + 1))

    def _load(self, address: Index) -> str:
        return self._vectors.load(FLOAT32, address, self._whole)

    def _store(self, value: str, address: Index) -> str:
        return self._vectors.store(FLOAT32, address, self._whole, value)

    def _pack(self, source: Cursor) -> Lines:
        workload, lanes, row = self._workload, self._lanes, []
        for start in range(0, workload.depth, lanes):
            value = source.load("depth", Piece(start, lanes, min(lanes, workload.depth - start)), {"key": _KEY})
            row.append(self._store(value, _TO + _KEY * self._stride + start))
        first, end = (self._stride * keys for keys in (workload.num_keys, workload.num_keys + self._tile_keys))
        zero = self._store(f"({self._vector}){{0}}", _TO + Variable("i"))
        body = block(f"for (long key = 0; key < {workload.num_keys}; key++)", row)
        body.append(f"for (long i = {first}; i < {end}; i += {lanes}) {zero}")
        comment = f"Copies one head of {source.name}, and adds zeros for the last tile."
        return function(comment, f"static void pack_{source.name}(float *to, {source.parameter}{self._declared})", body)

    def _load_lanes(self, source: Cursor, axis: str) -> Lines:
        lanes, place = self._lanes, {"query": minimum(_R + _L, _ROWS - 1), axis: _C}
        each = f"for (long l = 0; l < {lanes}; l++)"
        square = [
            f"{self._vector} square[{lanes}];",
            f"#pragma GCC unroll {lanes}",
            f"{each} square[l] = {source.load(axis, self._whole, place)};",
            f"{transposer(self._vectors)}(square);",
            f"#pragma GCC unroll {lanes}",
            f"{each} {self._store('square[l]', _TO + (_C + _L) * self.width + _R)}",
        ]
        single = [f"{each} to[{_C * self.width + _R + _L}] = {source.scalar(place)};"]
        sizes = f"long rows, long columns{self._declared if axis == 'key' else ''}"
        signature = f"static void transpose_{source.name}(float *to, {source.parameter}, {sizes})"
        comment = "Transposes rows into lanes. Lanes past the last row repeat it."
        return function(comment, signature, self._over_squares(Variable("columns"), square, single))

    def _store_rows(self, out: Cursor) -> Lines:
        vectors, lanes, place = self._vectors, self._lanes, {"query": _R + _L, "depth": _C}
        sums = self._load(Variable("from") + (_C + _L) * self.width + _R)
        each = f"for (long l = 0; l < {minimum(lanes, _ROWS - _R)}; l++)"
        square = [
            f"{self._vector} square[{lanes}];",
            f"#pragma GCC unroll {lanes}",
            f"for (long l = 0; l < {lanes}; l++) square[l] = {sums} * inverse;",
            f"{transposer(vectors)}(square);",
            f"{each} {out.store('depth', self._whole, place, 'square[l]')}",
        ]
        value = vectors.splat(NARROWEST, f"from[{_C * self.width + _R + _L}] * inverse[l]")
        single = [f"{each} {out.store('depth', Piece(0, NARROWEST, 1), place, value)}"]
        start = [f"const {self._vector} inverse = inverses[{_R // lanes}];"]
        parameters = f"{out.parameter}, const float *from, const {self._vector} *inverses, long rows"
        comment = "Divides each query's sums by its weights' sum, and stores them as rows."
        body = self._over_squares(self._workload.depth, square, single, start)
        return function(comment, f"static void store_rows({parameters})", body)

    def _over_squares(self, columns: Index, square: Lines, single: Lines, start: Lines | None = None) -> Lines:
        strip = [*(start or []), "long c = 0;"]
        strip += block(f"for (; c + {self._lanes} <= {columns}; c += {self._lanes})", square)
        strip += block(f"for (; c < {columns}; c++)", single)
        return block(f"for (long r = 0; r < rows; r += {self._lanes})", strip)

    def _product(self, name: str, rows: int, count: int, steps: Index, adds: bool) -> Lines:
        """One register tile. The scores' left operand runs along the steps, and the sums' across them."""
        lanes, right = self._lanes, Variable("right")
        cells = [(j, f"c{i}_{j}", _TO + (i * self.width + j * lanes)) for i in range(rows) for j in range(count)]
        across, down = (1, self._stride) if adds else (self._stride, 1)
        step = [f"const {self._vector} r{j} = {self._load(right + j * lanes)};" for j in range(count)]
        for i in range(rows):
            step.append(" ".join(f"c{i}_{j} += left[{i * across}] * r{j};" for j in range(count)))
        body = [f"{self._vector} {c} = {f'{self._load(at)} * rescale[{j}]' if adds else '{0}'};" for j, c, at in cells]
        body.append(f"#pragma GCC unroll {self._config['unroll']}")
        body += block(f"for (long k = 0; k < {steps}; k++, left += {down}, right += {self.width})", step)
        body += [self._store(c, at) for _, c, at in cells]
        parameters = "float *to, const float *left, const float *right"
        parameters += f", long keys, const {self._vector} *rescale" if adds else ""
        return function("", f"static __attribute__((noinline)) void {name}({parameters})", body)

    def _softmax(self, count: int) -> Lines:
        """A query that has seen no key yet keeps a finite maximum, so its weights are 0 and never NaN."""
        vectors, lanes, workload = self._vectors, self._lanes, self._workload
        exp, first, second, last = exp_negative(vectors, lanes), [], [], []
        for j in range(count):
            scores, masks = (Variable(name) + _KEY * self.width + j * lanes for name in ("scores", "masks"))
            score = self._load(scores) + (f" + {self._load(masks)}" if workload.mask else "")
            if workload.is_causal:
                seen = f"{lane_numbers(vectors, lanes)} + {j * lanes} >= (int)(ahead + key)"
                score = f"{select(vectors, lanes)}({seen}, {score}, {vectors.splat(lanes, NEGATIVE_INFINITY)})"
            first += [f"v = {score};", f"new_max{j} = {larger(vectors, lanes)}(new_max{j}, v);"]
            first += [self._store("v", scores)] if workload.mask or workload.is_causal else []
            second += [f"v = {exp}({self._load(scores)} - new_max{j});", self._store("v", scores), f"sum{j} += v;"]
            last += [f"rescale[{j}] = {exp}(row_max[{j}] - new_max{j});", f"row_max[{j}] = new_max{j};"]
            last.append(f"row_sum[{j}] = row_sum[{j}] * rescale[{j}] + sum{j};")
        starts = ", ".join(f"new_max{j} = row_max[{j}], sum{j} = {{0}}" for j in range(count))
        body = [f"float *const scores = t->scores{', *const masks = t->masks' if workload.mask else ''};"]
        body.append(f"{self._vector} v, {starts};")
        for one in (first, second):
            body += block("for (long key = 0; key < keys; key++)", one)
        arrays = ", ".join(f"{self._vector} *{name}" for name in ("row_max", "row_sum", "rescale"))
        comment = "Online softmax: turns a block's scores into weights, and gives the factor for earlier blocks' sums."
        signature = f"static void softmax{count}(struct task *t, long keys, long ahead, {arrays})"
        return function(comment, signature, [*body, *last])

    def _attend(self, count: int, cursors: dict[str, Cursor]) -> Lines:
        workload, vectors, lanes, width = self._workload, self._vectors, self._lanes, self.width
        depth, tile, adding, d = workload.depth, self._tile_depth, [], Variable("d")
        functions = self._product(f"score{count}", self._tile_keys, count, depth, adds=False)
        for rows, first, end in ((tile, 0, depth - depth % tile), (depth % tile, depth - depth % tile, depth)):
            if first < end:
                functions += self._product(name := f"add{count}x{rows}", rows, count, Variable("keys"), adds=True)
                call = (
                    f"{name}(t->sums + {d * width}, t->values + {_KEY0 * self._stride + d}, t->scores, keys, rescale);"
                )
                adding += block(f"for (long d = {first}; d < {end}; d += {rows})", [call])
        score = f"score{count}(t->scores + {_KEY * width}, t->keys + {(_KEY0 + _KEY) * self._stride}, t->queries);"
        one_block = [f"const long keys = {minimum(self.block_keys, Variable('end') - _KEY0)};"]
        one_block += block(f"for (long key = 0; key < keys; key += {self._tile_keys})", [score])
        if workload.mask:
            masks = cursors["mask"].address({"key": _KEY0})
            one_block.append(f"transpose_mask(t->masks, {masks}, rows, keys{self._passed});")
        one_block += [f"softmax{count}(t, keys, key0 - query0, row_max, row_sum, rescale);", *adding]
        each, zero = f"for (int j = 0; j < {count}; j++)", f"({self._vector}){{0}}"
        clear, keys = self._store(zero, Variable("t->sums") + Variable("i")), workload.num_keys
        body = [
            f"{self._vector} row_max[{count}], row_sum[{count}], rescale[{count}];",
            f"{each} row_max[j] = {vectors.splat(lanes, '-__FLT_MAX__')}, row_sum[j] = {zero};",
            f"for (long i = 0; i < {depth * width}; i += {lanes}) {clear}",
            f"transpose_q(t->queries, q, rows, {depth});",
            f"const long end = {minimum(keys, _QUERY0 + _ROWS) if workload.is_causal else keys};",
            *block(f"for (long key0 = 0; key0 < end; key0 += {self.block_keys})", one_block),
            f"{each} row_sum[j] = {select(vectors, lanes)}(row_sum[j] == 0.0f, {zero}, 1.0f / row_sum[j]);",
            "store_rows(out, t->sums, row_sum, rows);",
        ]
        tensors = ", ".join(cursor.parameter for cursor in _by_query(cursors))
        signature = f"static void attend{count}(struct task *t, {tensors}, long query0, long rows{self._declared})"
        aligned = " `query0` counts as the keys do." if workload.causal_lower_right else ""
        comment = f"For up to {count * lanes} queries.{aligned}"
        return [*functions, *self._softmax(count), *function(comment, signature, body)]

    def _run_tasks(self, cursors: dict[str, Cursor]) -> Lines:
        workload, parts, setup = self._workload, self._parts, declare_task(self._scratch)
        starts = ", ".join(str(cursor.start) for cursor in _by_query(cursors))
        left, index = workload.num_queries - _QUERY0, Variable("index")
        call = f"(t, {starts}, {_QUERY0 + workload.diagonal}, {minimum(self.width, left)}{self._passed});"
        packs = [
            f"pack_{name}(t->{to}, {cursors[name].start}{self._passed});"
            for name, to in (("k", "keys"), ("v", "values"))
        ]
        new_keys = f"(query0 == 0 && head % {workload.group} == 0)" if workload.group > 1 else "query0 == 0"
        task = [
            f"const long head = {index // parts}, query0 = {index % parts * self.width};",
            *block(f"if (index == first || {new_keys})", packs),
        ]
        *fewer, full = self._vector_counts()
        for number, count in enumerate(fewer):
            fits = f"{left} <= {count * self._lanes}"
            if isinstance(workload.num_queries, int):
                fits = f"{index % parts} == {parts - 1}"
            task.append(f"{'else ' if number else ''}if ({fits}) attend{count}{call}")
        task.append(f"{'else ' if fewer else ''}attend{full}{call}")
        body = [*argument_pointers(workload), *setup, *block("for (long index = first; index < last; index++)", task)]
        return run_tasks(workload, body)


def attention_cursors(workload: Attention, vectors: Vectors, query: Index, heads: int) -> dict[str, Cursor]:
    """Each cursor is at the first of a task's `heads` and at `query`, and is passed under its tensor's name."""
    tensors, corner = attention_tensors(workload), {"head": _HEAD, "query": query}
    tensors["q"] = replace(tensors["q"], decode=X * workload.scale)
    return {
        name: Cursor(
            vectors, name, one, Variable(name), {axis: corner.get(axis, 0) for axis in one.strides}, {"head": heads}
        )
        for name, one in tensors.items()
    }


def _by_query(cursors: dict[str, Cursor]) -> list[Cursor]:
    return [cursor for cursor in cursors.values() if "query" in cursor.corner]
