"""A CUDA attention kernel's source, in FlashAttention's way. A warp's queries, scores and sums stay in registers.

Tiles of keys and of values take turns in two buffers. While one is multiplied, the next waits in registers.
"""

from tunefarm.core.index import Index, Variable, bounds, divisor_of, minimum
from tunefarm.core.schedule import Entrypoint, Launch
from tunefarm.core.sizes import KEYS, QUERIES
from tunefarm.kernels.cuda.attention.online_softmax import EXP2, OnlineSoftmax
from tunefarm.kernels.cuda.attention.tiled_plan import AttentionPlan
from tunefarm.kernels.cuda.contraction.copying import render_copying, staging_registers
from tunefarm.kernels.cuda.contraction.epilogue import render_finishing, store_outputs
from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.entry import assemble, kernel, kernel_parameters, symbol_of, variant_of
from tunefarm.kernels.cuda.text import WARP, device, thread_number, unrolled
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, struct

_SHARED_KEYS_BYTES = 2 << 20
"""Keys and values up to this size stay in any GPU's L2 while other blocks come for them."""
_MAX_HEADS_TOGETHER = 1 << 16
_KEY0, _C, _K0 = map(Variable, ("key0", "c", "k0"))


class AttentionSource:
    def __init__(self, plan: AttentionPlan) -> None:
        self._plan, self._workload, self._softmax = plan, plan.workload, OnlineSoftmax(plan)
        self._sizes = plan.scores.size_parameters[1]
        self._engine, self._item, self._item_bytes = (
            plan.scores.engine,
            plan.scores.dtype.c_type,
            plan.scores.dtype.item_bytes,
        )

    def render(self) -> Source:
        plan, workload, symbol = self._plan, self._workload, symbol_of(self._workload)
        scores, values = plan.scores, plan.values
        launch = Launch(f"{symbol}_attend", (plan.blocks, 1, 1), (plan.threads, 1, 1), plan.shared_bytes)
        helpers = [
            *EXP2,
            "namespace scoring {",
            *render_copying(scores, scores.left),
            *self._render_product(scores),
            "}",
            "",
            "namespace summing {",
            *self._render_product(values),
            *render_finishing(values),
            "}",
        ]
        entrypoint = Entrypoint(symbol, 0, (f"sm_{plan.sm}",), (launch,), plan.alignments)
        body = [*self._place(), "", *self._load_queries(), "", *self._steps(), "", *self._finish()]
        blocks = scores.view.sizes["batch"] * scores.dynamic_row_tiles
        # A diagonal that starts among the keys needs a second step's edge to have a whole step before it.
        edges = (2 * plan.keys,) if workload.causal_lower_right else ()
        tiles = {QUERIES: (max(scores.block_rows, plan.keys), plan.keys), KEYS: (plan.keys, *edges)}
        kernels = kernel(launch, kernel_parameters(workload), body)
        return assemble(
            workload, plan.config, entrypoint, helpers, kernels, variant_of(workload, [launch], [blocks], tiles)
        )

    def _render_product(self, product: Plan) -> Lines:
        load = ["Slice slice;", "load_right(slice.right, tile, 0, 0, k, lane);", "return slice;"]
        return [
            *render_copying(product, product.right),
            *product.engine.render(),
            *struct("Slice", [f"Fragment right[{product.engine.column_pieces}];"]),
            *device("", f"Slice load_slice(const {self._item} *tile, int k, int lane)", load),
        ]

    def _place(self) -> Lines:
        """With a causal mask the longest blocks start first, among as many heads as L2 can serve."""
        workload, scores, number = self._workload, self._plan.scores, Variable("blockIdx.x")
        tiles, heads = scores.dynamic_row_tiles, divisor_of(scores.view.sizes["batch"])
        head, tile = number // tiles, number % tiles
        if workload.is_causal:
            head_bytes = 2 * workload.keys * workload.depth * workload.dtype.item_bytes
            most = max(1, _SHARED_KEYS_BYTES // head_bytes) * workload.group
            group = max(count for count in range(1, min(most, heads, _MAX_HEADS_TOGETHER) + 1) if heads % count == 0)
            head, tile = number // (tiles * group) * group + number % group, tiles - 1 - number // group % tiles
        return [
            "extern __shared__ __align__(128) char shared[];",
            f"{self._item} *buffers = ({self._item} *)shared;",
            thread_number(scores.threads),
            f"const int lane = thread % {WARP}, warp = thread / {WARP}, row = warp * {scores.warp_rows};",
            f"const Index head = {head}, m0 = (Index)({tile}) * {scores.block_rows};",
            f"{staging_registers(scores.right, 'next_keys')};",
            f"{staging_registers(self._plan.values.right, 'next_values')};",
        ]

    def _load_queries(self) -> Lines:
        plan, engine = self._plan, self._engine
        lines = [
            f"{staging_registers(plan.scores.left, f'own_queries[{plan.chunks}]')};",
            *unrolled(
                "c", plan.chunks, [f"scoring::fetch_left(own_queries[c], q, head, m0, c * {plan.chunk}{self._sizes});"]
            ),
            self._fetch(0),
        ]
        if not plan.queries_in_registers:
            return lines + unrolled("c", plan.chunks, [f"scoring::stage_left({self._query_tile(_C)}, own_queries[c]);"])
        load = f"scoring::load_left(queries[c][{_K0 // engine.slice_depth}], buffers, row, 0, k0, lane);"
        each = ["scoring::stage_left(buffers, own_queries[c]);", "__syncthreads();"]
        each += [*unrolled("k0", plan.chunk, [load], engine.slice_depth), "__syncthreads();"]
        shape = f"[{plan.chunks}][{plan.chunk // engine.slice_depth}][{engine.row_pieces}]"
        return [*lines, f"scoring::Fragment queries{shape};", *unrolled("c", plan.chunks, each)]

    def _query_tile(self, chunk: Index) -> Index:
        first, size = 2 * self._plan.buffer_bytes, self._plan.scores.left.size_bytes
        return Variable("buffers") + first // self._item_bytes + chunk * (size // self._item_bytes)

    def _bounds(self) -> Lines:
        """Steps before `whole` hide no key, and have a next one. The rest are the edge. `end` may be negative."""
        plan, workload, lines = self._plan, self._workload, []
        end, whole = workload.num_keys, (workload.num_keys - 1) // plan.keys * plan.keys
        if workload.is_causal:
            last_seen = Variable("m0") + workload.diagonal
            end = minimum(end, last_seen + plan.scores.block_rows)
            if bounds(last_seen)[0] < 0:
                lines, last_seen = [f"const Index last_seen = max({last_seen}, (Index)0);"], Variable("last_seen")
            whole = minimum(whole, last_seen // plan.keys * plan.keys)
        return [*lines, f"const Index end = {end};", f"const Index whole = {whole};"]

    def _steps(self) -> Lines:
        plan = self._plan
        step = [
            *self._softmax.fetch_mask(),
            f"float scores{self._engine.sums_shape} = {{}};",
            *(line for tile in range(plan.chunks) for line in self._multiply(tile)),
            "",
            *self._softmax.step(),
            *self._convert_weights(),
            *(line for tile in range(plan.chunks, 2 * plan.chunks) for line in self._multiply(tile)),
        ]
        loop = block(f"for (; key0 < (edge ? end : whole); key0 += {plan.keys})", step)
        return [
            *self._bounds(),
            f"float sums[{plan.chunks}]{plan.values.engine.sums_shape} = {{}};",
            *self._softmax.start(),
            self._stage(0),
            self._fetch(1),
            "__syncthreads();",
            *(
                [f"scoring::Slice keys = {self._load(0, 0)};", "summing::Slice values;"]
                if self._engine.pipelined
                else []
            ),
            "Index key0 = 0;",
            *unrolled("edge", 2, ["#pragma unroll 1", *loop]),
        ]

    def _convert_weights(self) -> Lines:
        engine = self._engine
        if not engine.pipelined:
            return []
        convert = self._left_from_scores(f"weights[{_K0 // engine.slice_depth}]", _K0)
        return [
            f"summing::Fragment weights[{self._plan.keys // engine.slice_depth}][{engine.row_pieces}];",
            *unrolled("k0", self._plan.keys, [convert], engine.slice_depth),
        ]

    def _left_from_scores(self, fragments: str, k: Index) -> str:
        piece, step = self._engine.piece_columns, self._engine.slice_depth
        return f"summing::left_from_sums({fragments}, scores, {k // piece}, {k % piece // step}, lane);"

    # A step's tiles are numbered from its first of keys to its last of values. Higher numbers are the next step's.

    def _is_keys(self, tile: int) -> bool:
        return tile // self._plan.chunks % 2 == 0

    def _buffer(self, tile: int) -> Index:
        return Variable("buffers") + tile % 2 * (self._plan.buffer_bytes // self._item_bytes)

    def _fetch(self, tile: int, key0: Index = 0) -> str:
        first = tile % self._plan.chunks * self._plan.chunk
        if self._is_keys(tile):
            return f"scoring::fetch_right(next_keys, k, head, {key0}, {first}{self._sizes});"
        return f"summing::fetch_right(next_values, v, head, {first}, {key0}{self._sizes});"

    def _stage(self, tile: int) -> str:
        space, name = ("scoring", "next_keys") if self._is_keys(tile) else ("summing", "next_values")
        return f"{space}::stage_right({self._buffer(tile)}, {name});"

    def _load(self, tile: int, k: Index) -> str:
        return f"{'scoring' if self._is_keys(tile) else 'summing'}::load_slice({self._buffer(tile)}, {k}, lane)"

    def _add_products(self, tile: int, k: Index, right: str) -> Lines:
        plan, chunk, number = self._plan, tile % self._plan.chunks, k // self._engine.slice_depth
        if self._is_keys(tile):
            multiply, ready, left = "scoring::multiply(scores", plan.queries_in_registers, f"queries[{chunk}][{number}]"
            make = f"scoring::load_left(left, {self._query_tile(chunk)}, row, 0, {k}, lane);"
        else:
            multiply, ready, left = f"summing::multiply(sums[{chunk}]", self._engine.pipelined, f"weights[{number}]"
            make = self._left_from_scores("left", k)
        if ready:
            return [f"{multiply}, {left}, {right}.right);"]
        return [f"scoring::Fragment left[{self._engine.row_pieces}];", make, f"{multiply}, left, {right}.right);"]

    def _multiply(self, tile: int) -> Lines:
        """One tile's products. Tensor cores do the last slice's after the barrier, while the next fragments load."""
        plan, step = self._plan, self._engine.slice_depth
        depth, later = plan.chunk if self._is_keys(tile) else plan.keys, tile + 2
        fetch = self._fetch(later, _KEY0)
        if later >= 2 * plan.chunks:
            fetch = f"if (!edge || key0 + {plan.keys} < end) {self._fetch(later, _KEY0 + plan.keys)}"
        turn = [self._stage(tile + 1), fetch, "__syncthreads();"]
        if not self._engine.pipelined:
            return [*self._multiply_in_a_loop(tile, depth), *turn]
        now, after = ("keys" if self._is_keys(one) else "values" for one in (tile, tile + 1))
        each = [
            f"const auto next = {self._load(tile, _K0 + step)};",
            *self._add_products(tile, _K0, now),
            f"{now} = next;",
        ]
        last = [f"const auto next = {self._load(tile + 1, 0)};", *self._add_products(tile, depth - step, now)]
        return [*unrolled("k0", depth - step, each, step), *turn, *block("", [*last, f"{after} = next;"])]

    def _multiply_in_a_loop(self, tile: int, depth: int) -> Lines:
        """FMAs are so many that they would overflow the instruction cache. Only a piece of scores must be constant."""
        piece, step = self._engine.piece_columns, self._engine.slice_depth
        k = Variable("piece") * piece + Variable("slice", high=piece // step - 1) * step
        each = self._add_products(tile, k, self._load(tile, k))
        loop = ["#pragma unroll 2", *block(f"for (int slice = 0; slice < {piece // step}; slice++)", each)]
        return unrolled("piece", depth // piece, loop)

    def _finish(self) -> Lines:
        store = store_outputs(self._plan.values, "sums[c]", 0, Variable("warp"), 0)
        return [
            *self._softmax.finish(),
            "using namespace summing;",
            "float *strip = (float *)shared;",
            *unrolled("c", self._plan.chunks, [f"const Index batch0 = head, n0 = c * {self._plan.chunk};", *store]),
        ]
