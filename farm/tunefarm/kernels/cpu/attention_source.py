"""A CPU attention kernel's source. A task takes a few vectors of one head's queries through the keys, block by block.

Vectors run along the queries throughout. So the softmax needs no sum across lanes, both products are one micro-kernel,
and only the queries, the mask and the output are transposed.
"""

from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config, Entrypoint
from tunefarm.core.sizes import ceil_div, round_up
from tunefarm.kernels.cpu.activations import exp_negative, lane_numbers, larger, select
from tunefarm.kernels.cpu.entry import LEAST, RUN_TASKS, argument_pointers, cpu_heading, render_entry, symbol_of
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.cpu.transposing import transposer
from tunefarm.kernels.cpu.vectors import Piece, Vectors
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import C_TYPES, Lines, block, function, plus, times


class AttentionSource:
    def __init__(self, workload: Attention, isa: Isa, config: Config) -> None:
        self._workload, self._config, self._vectors, self._lanes = workload, config, Vectors(isa), isa.lanes
        self._tile_keys, self._tile_depth = int(config["tile_keys"]), int(config["tile_depth"])
        self.width = int(config["tile_vectors"]) * isa.lanes
        blocks = ceil_div(workload.keys, int(config["block_keys"]))
        self.block_keys = round_up(ceil_div(workload.keys, blocks), self._tile_keys)
        self._stride = (ceil_div(workload.depth, 16) | 1) * 16  # An odd number of lines, to spread over cache sets.
        self._whole, self._item = Piece(0, isa.lanes, isa.lanes), C_TYPES[workload.dtype]
        self._vector, self._parts = self._vectors.type(isa.lanes), ceil_div(workload.queries, self.width)
        head, scores = (workload.keys + self._tile_keys) * self._stride, self.block_keys * self.width
        floats = {"keys": head, "values": head, "scores": scores, "masks": scores * workload.mask}
        floats |= dict.fromkeys(("queries", "sums"), workload.depth * self.width)
        self._scratch = {name: round_up(4 * count, 64) for name, count in floats.items() if count}

    def render(self) -> Source:
        workload, isa = self._workload, self._vectors.isa
        tasks = workload.batch * workload.heads * self._parts
        threads = min(workload.threads, tasks)
        workspace_bytes = threads * sum(self._scratch.values())
        last = ceil_div(workload.queries - (self._parts - 1) * self.width, self._lanes)
        functions = [*self._copy_head(), *self._turn_in(), *self._turn_out()]
        for count in sorted({last, self.width // self._lanes}):
            functions += self._attend(count)
        functions += [*self._run_tasks(last), *render_entry(workload, tasks, threads, workspace_bytes)]
        task = [*block("struct task", [f"float *{name};" for name in self._scratch])[:-1], "};", ""]
        lines = [*cpu_heading(workload, isa, threads, self._config), *self._vectors.definitions(), *LEAST, *task]
        entrypoint = Entrypoint(symbol_of(workload), workspace_bytes, isa.requires)
        return Source("\n".join([*lines, *functions]), entrypoint, threads)

    def _load(self, *address: str | int) -> str:
        return self._vectors.load("float32", plus(*address), self._whole)

    def _store(self, value: str, *address: str | int) -> str:
        return self._vectors.store("float32", plus(*address), self._whole, value)

    def _copy_head(self) -> Lines:
        workload, lanes = self._workload, self._lanes
        source, row = times("key", workload.strides(workload.keys)[2]), []
        for start in range(0, workload.depth, lanes):
            piece = Piece(0, lanes, min(lanes, workload.depth - start))
            value = self._vectors.load(workload.dtype, plus("from", source, start), piece)
            row.append(self._store(value, "to", times("key", self._stride), start))
        first, end = (self._stride * keys for keys in (workload.keys, workload.keys + self._tile_keys))
        body = block(f"for (long key = 0; key < {workload.keys}; key++)", row)
        body.append(
            f"for (long i = {first}; i < {end}; i += {lanes}) {self._store(f'({self._vector}){{0}}', 'to + i')}"
        )
        comment = "Copies a head's keys or values, and adds zeros for the last tile."
        return function(comment, f"static void copy_head(float *to, const {self._item} *from)", body)

    def _turn_in(self) -> Lines:
        vectors, lanes, dtype = self._vectors, self._lanes, self._workload.dtype
        each, row = f"for (long l = 0; l < {lanes}; l++)", "least(r + l, rows - 1) * stride + c"
        square = [
            f"{self._vector} square[{lanes}];",
            f"#pragma GCC unroll {lanes}",
            f"{each} square[l] = {vectors.load(dtype, f'from + {row}', self._whole)};",
            f"{transposer(vectors)}(square);",
            f"#pragma GCC unroll {lanes}",
            f"{each} {self._store('square[l] * scale', f'to + (c + l) * {self.width} + r')}",
        ]
        single = [f"{each} to[c * {self.width} + r + l] = {vectors.scalar(dtype, f'from[{row}]')} * scale;"]
        parameters = f"float *to, const {self._item} *from, long stride, long rows, long columns, float scale"
        comment = "Transposes rows into lanes. Lanes past the last row repeat it."
        return function(comment, f"static void turn_in({parameters})", self._over_squares("columns", square, single))

    def _turn_out(self) -> Lines:
        vectors, lanes, workload = self._vectors, self._lanes, self._workload
        place = f"to + (r + l) * {workload.strides(workload.queries)[2]} + c"
        sums = self._load(f"from + (c + l) * {self.width} + r")
        each = f"for (long l = 0; l < least({lanes}, rows - r); l++)"
        square = [
            f"{self._vector} square[{lanes}];",
            f"#pragma GCC unroll {lanes}",
            f"for (long l = 0; l < {lanes}; l++) square[l] = {sums} * share;",
            f"{transposer(vectors)}(square);",
            f"{each} {vectors.store(workload.dtype, place, self._whole, 'square[l]')}",
        ]
        value = vectors.splat(4, f"from[c * {self.width} + r + l] * share[l]")
        single = [f"{each} {vectors.store(workload.dtype, place, Piece(0, 4, 1), value)}"]
        start = [f"const {self._vector} share = shares[r / {lanes}];"]
        parameters = f"{self._item} *to, const float *from, const {self._vector} *shares, long rows"
        body = self._over_squares(str(workload.depth), square, single, start)
        return function(
            "Scales each query's sums, and stores them as rows.", f"static void turn_out({parameters})", body
        )

    def _over_squares(self, columns: str, square: Lines, single: Lines, start: Lines | None = None) -> Lines:
        strip = [*(start or []), "long c = 0;"]
        strip += block(f"for (; c + {self._lanes} <= {columns}; c += {self._lanes})", square)
        strip += block(f"for (; c < {columns}; c++)", single)
        return block(f"for (long r = 0; r < rows; r += {self._lanes})", strip)

    def _product(self, name: str, rows: int, count: int, steps: str, adds: bool) -> Lines:
        """One register tile. The scores' left operand runs along the steps, and the sums' across them."""
        cells = [(i, j, f"c{i}_{j}", i * self.width + j * self._lanes) for i in range(rows) for j in range(count)]
        across, down = (1, self._stride) if adds else (self._stride, 1)
        step = [f"const {self._vector} r{j} = {self._load('right', j * self._lanes)};" for j in range(count)]
        for i in range(rows):
            step.append(" ".join(f"c{i}_{j} += left[{i * across}] * r{j};" for j in range(count)))
        body = [
            f"{self._vector} {c} = {self._load('to', at) + f' * fades[{j}]' if adds else '{0}'};"
            for _, j, c, at in cells
        ]
        body.append(f"#pragma GCC unroll {self._config['unroll']}")
        body += block(f"for (long k = 0; k < {steps}; k++, left += {down}, right += {self.width})", step)
        body += [self._store(c, "to", at) for _, _, c, at in cells]
        more = f", long keys, const {self._vector} *fades" * adds
        signature = (
            f"static __attribute__((noinline)) void {name}(float *to, const float *left, const float *right{more})"
        )
        return function("", signature, body)

    def _weigh(self, count: int) -> Lines:
        """A query that has seen no key yet keeps a finite top, so its weights are 0 and never NaN."""
        vectors, lanes, workload = self._vectors, self._lanes, self._workload
        exp, places = exp_negative(vectors, lanes), [(j, f"key * {self.width} + {j * lanes}") for j in range(count)]
        first, second = [], []
        for j, at in places:
            score = self._load("scores", at) + (f" + {self._load('masks', at)}" if workload.mask else "")
            if workload.causal:
                seen = f"{lane_numbers(vectors, lanes)} + {j * lanes} >= (int)(ahead + key)"
                score = f"{select(vectors, lanes)}({seen}, {score}, {vectors.splat(lanes, '-__builtin_inff()')})"
            first += [f"v = {score};", f"top{j} = {larger(vectors, lanes)}(top{j}, v);"]
            first += [self._store("v", "scores", at)] * (workload.mask or workload.causal)
            second += [f"v = {exp}({self._load('scores', at)} - top{j});", self._store("v", "scores", at)]
            second.append(f"added{j} += v;")
        body = ["float *const scores = t->scores" + ", *const masks = t->masks" * workload.mask + ";"]
        body += [f"{self._vector} v, " + ", ".join(f"top{j} = tops[{j}], added{j} = {{0}}" for j, _ in places) + ";"]
        for one in (first, second):
            body += block("for (long key = 0; key < keys; key++)", one)
        for j, _ in places:
            body += [f"fades[{j}] = {exp}(tops[{j}] - top{j});", f"tops[{j}] = top{j};"]
            body.append(f"totals[{j}] = totals[{j}] * fades[{j}] + added{j};")
        arrays = ", ".join(f"{self._vector} *{name}" for name in ("tops", "totals", "fades"))
        comment = "Turns a block's scores into weights. What earlier blocks have summed must fade if the top has risen."
        return function(comment, f"static void weigh{count}(struct task *t, long keys, long ahead, {arrays})", body)

    def _attend(self, count: int) -> Lines:
        workload, vectors, lanes, width = self._workload, self._vectors, self._lanes, self.width
        depth, tile, functions, adding = workload.depth, self._tile_depth, [], []
        functions += self._product(f"score{count}", self._tile_keys, count, str(depth), adds=False)
        for rows, first, end in ((tile, 0, depth - depth % tile), (depth % tile, depth - depth % tile, depth)):
            if first < end:
                functions += self._product(name := f"add{count}x{rows}", rows, count, "keys", adds=True)
                call = f"{name}(t->sums + d * {width}, t->values + key0 * {self._stride} + d, t->scores, keys, fades);"
                adding += block(f"for (long d = {first}; d < {end}; d += {rows})", [call])
        score = f"score{count}(t->scores + key * {width}, t->keys + (key0 + key) * {self._stride}, t->queries);"
        one_block = [
            f"const long keys = least({self.block_keys}, end - key0);",
            *block(f"for (long key = 0; key < keys; key += {self._tile_keys})", [score]),
            *[f"turn_in(t->masks, mask + key0, {workload.keys}, rows, keys, 1.0f);"] * workload.mask,
            f"weigh{count}(t, keys, key0 - query0, tops, totals, fades);",
            *adding,
        ]
        each, zero = f"for (int j = 0; j < {count}; j++)", f"({self._vector}){{0}}"
        body = [
            f"{self._vector} tops[{count}], totals[{count}], fades[{count}];",
            f"{each} tops[j] = {vectors.splat(lanes, '-__FLT_MAX__')}, totals[j] = {zero};",
            f"for (long i = 0; i < {depth * width}; i += {lanes}) {self._store(zero, 't->sums + i')}",
            f"turn_in(t->queries, q, {workload.strides(workload.queries)[2]}, rows, {depth}, {workload.scale:#.9g}f);",
            f"const long end = {f'least({workload.keys}, query0 + rows)' if workload.causal else workload.keys};",
            *block(f"for (long key0 = 0; key0 < end; key0 += {self.block_keys})", one_block),
            f"{each} totals[j] = {select(vectors, lanes)}(totals[j] == 0.0f, {zero}, 1.0f / totals[j]);",
            "turn_out(out, t->sums, totals, rows);",
        ]
        tensors = f"const {self._item} *q, {f'const {self._item} *mask, ' * workload.mask}{self._item} *out"
        signature = f"static void attend{count}(struct task *t, {tensors}, long query0, long rows)"
        return [*functions, *self._weigh(count), *function(f"For up to {count * lanes} queries.", signature, body)]

    def _run_tasks(self, last: int) -> Lines:
        workload, parts, setup, offset = self._workload, self._parts, ["struct task task, *t = &task;"], 0
        for name, size in self._scratch.items():
            setup.append(f"t->{name} = (float *)({plus('scratch', offset)});")
            offset += size

        def start(positions: int, position: str) -> str:
            return plus(*map(times, ("batch", "head", position), workload.strides(positions)))

        mask = f"mask + (batch * {workload.queries} + query0) * {workload.keys}, " * workload.mask
        call = f"(t, q + at, {mask}out + at, query0, least({self.width}, {workload.queries} - query0));"
        full, head = self.width // self._lanes, start(workload.keys, "0")
        task = [
            f"const long batch = index / {parts * workload.heads}, head = index / {parts} % {workload.heads};",
            f"const long query0 = index % {parts} * {self.width}, at = {start(workload.queries, 'query0')};",
            *block(
                "if (index == first || query0 == 0)",
                [f"copy_head(t->{to}, {to[0]} + {head});" for to in ("keys", "values")],
            ),
            *([f"if (index % {parts} == {parts - 1}) attend{last}{call}"] if last != full else []),
            f"{'else ' * (last != full)}attend{full}{call}",
        ]
        body = [*argument_pointers(workload), *setup, *block("for (long index = first; index < last; index++)", task)]
        return function("", RUN_TASKS, body)
