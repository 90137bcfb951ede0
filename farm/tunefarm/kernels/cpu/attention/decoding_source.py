"""A CPU attention kernel's source for few queries. Keys and values are read where they lie, and nothing is packed.

A task takes one query of a few heads of one group, which share each load, through its share of the keys. Vectors run
along the head dimension in both products, and along the keys in the online softmax between them.
"""

from dataclasses import replace

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Index, Variable, largest, minimum, round_up
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config
from tunefarm.core.sizes import KEYS, QUERIES
from tunefarm.kernels.cpu.attention.source import attention_cursors
from tunefarm.kernels.cpu.caches import LINE_BYTES
from tunefarm.kernels.cpu.cursor import Cursor
from tunefarm.kernels.cpu.entry import (
    MINIMUM,
    argument_pointers,
    cpu_heading,
    cpu_source,
    render_entry,
    run_tasks,
    with_sizes,
)
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.cpu.transposing import lane_totals
from tunefarm.kernels.cpu.vector_math import NEGATIVE_INFINITY, exp_negative, larger
from tunefarm.kernels.cpu.vectors import Piece, Vectors
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, function, size_parameters, struct

_H, _KEY, _D, _INDEX, _ROW = map(Variable, ("h", "key", "d", "index", "row"))
_ALIGNED = f"__attribute__((aligned({LINE_BYTES})))"


class DecodingSource:
    def __init__(self, workload: Attention, isa: Isa, config: Config) -> None:
        self._workload, self._config, self._vectors, self._lanes = workload, config, Vectors(isa), isa.lanes
        self._heads, self._keys = int(config["tile_heads"]), int(config["tile_keys"])
        self._block, self._splits = int(config["block_keys"]), int(config["split_keys"])
        self._vector, self._whole = self._vectors.type(isa.lanes), Piece(0, isa.lanes, isa.lanes)
        self._padded = round_up(workload.depth, isa.lanes)
        self._declared, self._passed = size_parameters(map(str, workload.size_parameters))
        self._per_group = workload.group // self._heads * workload.num_queries
        self._rows = workload.batch_size * workload.kv_heads * self._per_group
        self.tasks = self._rows * self._splits
        partial_bytes = round_up(4 * self._heads * (self._padded + 2), LINE_BYTES)
        self.workspace_bytes = self.tasks * partial_bytes if self._splits > 1 else 0

    def render(self) -> Source:
        workload, isa, heads = self._workload, self._vectors.isa, self._heads
        cursors = attention_cursors(workload, self._vectors, Variable("query"), heads)
        threads = min(workload.threads, largest(self.tasks))
        functions = [*self._score(cursors), *self._softmax(), *self._add_values(cursors), *self._attend(cursors)]
        functions += [*self._finish(cursors["out"]), *self._run_tasks(cursors)]
        join = []
        if self._splits > 1:
            functions += self._join_splits(cursors["out"])
            join = [f"join_splits(arguments, workspace{', sizes' if workload.ranges else ''});"]
        functions += render_entry(workload, self.tasks, threads, 0, self.workspace_bytes, join)
        partial = [f"float sums[{heads}][{self._padded}] {_ALIGNED};", f"float row_max[{heads}], row_sum[{heads}];"]
        lines = [*cpu_heading(workload, isa, threads, self._config), *self._vectors.definitions(), *MINIMUM]
        lines += ["/* What some keys give for one query of a few heads. */", *struct("partial", partial), *functions]
        tiles = {QUERIES: (threads,), KEYS: (self._lanes * self._splits, self._block, self._block * self._splits)}
        return cpu_source(workload, isa, lines, threads, 0, tiles, shared_bytes=self.workspace_bytes)

    def _load(self, address: Index | str) -> str:
        return self._vectors.load(FLOAT32, Variable(str(address)), self._whole)

    def _store(self, value: str, address: Index | str) -> str:
        return self._vectors.store(FLOAT32, Variable(str(address)), self._whole, value)

    def _piece(self, start: int) -> Piece:
        return Piece(start, self._lanes, min(self._lanes, self._workload.depth - start))

    def _each_head(self, body: Lines) -> Lines:
        return block(f"for (long h = 0; h < {self._heads}; h++)", body)

    def _prefetch(self, cursor: Cursor, key: Index, starts: range) -> Lines:
        """While one tensor's block is multiplied, the other's is fetched, so that memory is never idle."""
        if not self._config["prefetch"]:
            return []
        step = LINE_BYTES // cursor.tensor.item_bytes
        places = ({"key": key, "depth": start} for start in starts if start % step == 0)
        return [f"__builtin_prefetch({cursor.address(place)}, 0, 2);" for place in places]

    def _score(self, cursors: dict[str, Cursor]) -> Lines:
        """Renders q × kᵀ for a block. Past the last key it repeats that one, and the caller masks those scores."""
        k, lanes, depth, vector = cursors["k"], self._lanes, self._workload.depth, self._vector
        heads, keys = range(self._heads), range(self._keys)
        rows = [replace(k, name=f"k{j}") for j in keys]

        def step(piece: Piece, at: Index) -> Lines:
            lines = [f"const {vector} r{j} = {rows[j].load('depth', piece, {'depth': at})};" for j in keys]
            for h in heads:
                products = " ".join(f"c{h}_{j} += l{h} * r{j};" for j in keys)
                lines.append(f"const {vector} l{h} = {self._load(f'queries[{h}] + {at}')}; {products}")
            return lines

        first, whole = _KEY + Variable("lane"), depth - depth % lanes
        tile = [
            *(f"{rows[j].parameter} = {k.address({'key': minimum(first + j, Variable('keys') - 1)})};" for j in keys),
            *(line for j in keys for line in self._prefetch(cursors["v"], first + j, range(depth))),
            *(f"{vector} {', '.join(f'c{h}_{j} = {{0}}' for j in keys)};" for h in heads),
            f"#pragma GCC unroll {self._config['unroll']}",
            *block(f"for (long d = 0; d < {whole}; d += {lanes})", step(self._whole, _D)),
            *(block("", step(Piece(0, lanes, depth % lanes), whole)) if depth % lanes else []),
            *(" ".join(f"dots[{h}][lane + {j}] = c{h}_{j};" for j in keys) for h in heads),
        ]
        each = [
            f"{vector} dots[{self._heads}][{lanes}];",
            "#pragma GCC unroll 1",
            *block(f"for (long lane = 0; lane < {lanes}; lane += {self._keys})", tile),
            *self._each_head([self._store(f"{lane_totals(self._vectors)}(dots[h])", "scores[h] + key")]),
        ]
        arrays = f"float scores[][{self._block}], float queries[][{self._padded}]"
        signature = f"static void score({arrays}, {k.parameter}, {cursors['v'].parameter}, long keys)"
        return function("", signature, block(f"for (long key = 0; key < keys; key += {lanes})", each))

    def _softmax(self) -> Lines:
        """A query that has seen no key yet keeps a finite maximum, so its weights are 0 and never NaN."""
        vectors, lanes, vector = self._vectors, self._lanes, self._vector
        exp, each_key = exp_negative(vectors, lanes), f"for (long key = 0; key < keys; key += {lanes})"
        score = self._load("scores + key")
        body = [
            f"for (long key = keys; key % {lanes}; key++) scores[key] = {NEGATIVE_INFINITY};",
            f"{vector} most = {vectors.splat(lanes, '*row_max')}, sum = {{0}};",
            f"{each_key} most = {larger(vectors, lanes)}(most, {score});",
            "float new_max = most[0];",
            f"for (int lane = 1; lane < {lanes}; lane++) new_max = most[lane] > new_max ? most[lane] : new_max;",
            *block(
                each_key,
                [
                    f"const {vector} weight = {exp}({score} - new_max);",
                    self._store("weight", "scores + key"),
                    "sum += weight;",
                ],
            ),
            f"const float rescale = {exp}({vectors.splat(lanes, '*row_max - new_max')})[0];",
            f"*row_max = new_max, *row_sum = *row_sum * rescale + {vectors.total(lanes, 'sum')};",
            "return rescale;",
        ]
        comment = "Online softmax: turns a block's scores into weights, and gives the factor for earlier blocks' sums."
        return function(comment, "static float softmax(float *scores, long keys, float *row_max, float *row_sum)", body)

    def _add_values(self, cursors: dict[str, Cursor]) -> Lines:
        v, vector, depth, body = cursors["v"], self._vector, self._workload.depth, []
        width = int(self._config["tile_depth"]) * self._lanes
        for first in range(0, depth, width):
            starts = range(first, min(depth, first + width), self._lanes)
            cells = [(h, f"c{h}_{at}", f"own->sums[{h}] + {at}") for h in range(self._heads) for at in starts]
            step = self._prefetch(cursors["k"], _KEY + self._block, starts)
            step += [f"const {vector} r{at} = {v.load('depth', self._piece(at), {'key': _KEY})};" for at in starts]
            step += [" ".join(f"c{h}_{at} += weights[{h}][key] * r{at};" for at in starts) for h in range(self._heads)]
            tile = [f"{vector} {name} = {self._load(at)} * rescale[{h}];" for h, name, at in cells]
            tile += [f"#pragma GCC unroll {self._config['unroll']}"]
            tile += block("for (long key = 0; key < keys; key++)", step)
            body += block("", [*tile, *(self._store(name, at) for _, name, at in cells)])
        parameters = f"struct partial *own, float weights[][{self._block}], const float *rescale"
        return function(
            "", f"static void add_values({parameters}, {cursors['k'].parameter}, {v.parameter}, long keys)", body
        )

    def _read_mask(self, mask: Cursor) -> tuple[Lines, Lines]:
        """What drops the keys at a block's end that no head sees, as in a static cache, and what adds the mask."""
        heads = range(self._heads if self._workload.mask_per_head else 1)
        last = Variable("key0") + Variable("keys") - 1
        hidden = " && ".join(f"{mask.scalar({'head': h, 'key': last})} == {NEGATIVE_INFINITY}" for h in heads)
        place = {"head": _H, "key": Variable("key0") + _KEY}
        added = f"{self._load('scores[h] + key')} + {mask.load('key', self._whole, place)}"
        add = [
            "long key = 0;",
            f"for (; key + {self._lanes} <= keys; key += {self._lanes}) {self._store(added, 'scores[h] + key')}",
            f"for (; key < keys; key++) scores[h][key] += {mask.scalar(place)};",
        ]
        return [f"while (keys && {hidden}) keys--;", "if (!keys) continue;"], self._each_head(add)

    def _attend(self, cursors: dict[str, Cursor]) -> Lines:
        heads, starts, key0 = self._heads, range(0, self._padded, self._lanes), Variable("key0")
        start = ["own->row_max[h] = -__FLT_MAX__, own->row_sum[h] = 0.0f;"]
        for at in starts:
            start.append(self._store(cursors["q"].load("depth", self._piece(at), {"head": _H}), f"queries[h] + {at}"))
            start.append(self._store(f"({self._vector}){{0}}", f"own->sums[h] + {at}"))
        trim, add = self._read_mask(cursors["mask"]) if self._workload.mask else ([], [])
        both = ", ".join(str(cursors[name].address({"key": key0})) for name in "kv")
        one_block = [
            f"long keys = {minimum(self._block, Variable('end') - key0)};",
            *trim,
            f"score(scores, queries, {both}, keys);",
            *add,
            *self._each_head(["rescale[h] = softmax(scores[h], keys, own->row_max + h, own->row_sum + h);"]),
            f"add_values(own, scores, rescale, {both}, keys);",
        ]
        body = [
            f"float queries[{heads}][{self._padded}] {_ALIGNED};",
            f"float scores[{heads}][{self._block}] {_ALIGNED}, rescale[{heads}];",
            *self._each_head(start),
            *block(f"for (long key0 = begin; key0 < end; key0 += {self._block})", one_block),
        ]
        inputs = ", ".join(cursor.parameter for name, cursor in cursors.items() if name != "out")
        return function(
            "", f"static void attend(struct partial *own, {inputs}, long begin, long end{self._declared})", body
        )

    def _finish(self, out: Cursor) -> Lines:
        """Joins a query's splits in order, so the result is the same on every run."""
        vectors, lanes, each_split = self._vectors, self._lanes, f"for (long s = 0; s < {self._splits}; s++)"
        own = f"splits[{Variable('s') * Variable('apart')}]"
        factor = f"{exp_negative(vectors, lanes)}({vectors.splat(lanes, f'{own}.row_max[h] - row_max')})[0]"
        body = [
            f"float row_max = -__FLT_MAX__, row_sum = 0.0f, factors[{self._splits}];",
            f"{each_split} row_max = {own}.row_max[h] > row_max ? {own}.row_max[h] : row_max;",
            f"{each_split} factors[s] = {factor}, row_sum += {own}.row_sum[h] * factors[s];",
            "const float inverse = row_sum == 0.0f ? 0.0f : 1.0f / row_sum;",
        ]
        for at in range(0, self._padded, lanes):
            add = f"{each_split} sum += {self._load(f'{own}.sums[h] + {at}')} * factors[s];"
            store = out.store("depth", self._piece(at), {"head": _H}, "sum * inverse")
            body += block("", [f"{self._vector} sum = {{0}};", add, store])
        signature = f"static void finish({out.parameter}, const struct partial *splits, long apart{self._declared})"
        return function("", signature, self._each_head(body))

    def _place(self) -> str:
        """The tasks that read the same keys follow each other."""
        tiles, queries = self._workload.group // self._heads, self._workload.num_queries
        head = (_ROW // self._per_group * tiles + _ROW % tiles) * self._heads
        return f"const long head = {head}, query = {_ROW // tiles % queries};"

    def _run_tasks(self, cursors: dict[str, Cursor]) -> Lines:
        workload, lanes, splits, per_group = self._workload, self._lanes, self._splits, self._per_group
        seen = workload.num_keys
        if workload.is_causal:
            seen = Variable(f"minimum({seen}, {Variable('query') + 1 + workload.diagonal})")
        inputs = ", ".join(str(cursor.start) for name, cursor in cursors.items() if name != "out")
        row = _INDEX // (per_group * splits) * per_group + _INDEX % per_group if splits > 1 else _INDEX
        task = [f"const long row = {row};", self._place(), f"const long seen = {seen};"]
        if splits > 1:
            keys = f"begin, minimum(seen, begin + share){self._passed}"
            task += [
                f"const long share = seen > 0 ? (seen + {splits * lanes - 1}) / {splits * lanes} * {lanes} : 0;",
                f"const long begin = {_INDEX // per_group % splits * Variable('share')};",
                f"attend((struct partial *)scratch + index, {inputs}, {keys});",
            ]
        else:
            task += ["struct partial own;", f"attend(&own, {inputs}, 0, seen{self._passed});"]
            task.append(f"finish({cursors['out'].start}, &own, 0{self._passed});")
        return run_tasks(
            workload, [*argument_pointers(workload), *block("for (long index = first; index < last; index++)", task)]
        )

    def _join_splits(self, out: Cursor) -> Lines:
        workload, per_group = self._workload, self._per_group
        first = Variable("partials") + _ROW // per_group * per_group * self._splits + _ROW % per_group
        each = [self._place(), f"finish({out.start}, {first}, {per_group}{self._passed});"]
        body = [argument_pointers(workload)[-1], *block(f"for (long row = 0; row < {self._rows}; row++)", each)]
        parameters = (
            f"void *const *arguments, const struct partial *partials{', const long *sizes' if workload.ranges else ''}"
        )
        return function("", f"static void join_splits({parameters})", with_sizes(workload.size_parameters, body))
