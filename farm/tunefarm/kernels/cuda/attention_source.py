"""A CUDA attention kernel's source. Each warp takes 16 queries through the keys, a block of keys at a time.

Both products are the contraction template's own pieces. A warp's sums pass through its strip of shared memory, where
two lanes share each query, so the softmax needs to know nothing of how an engine lays its sums out.
"""

import math

from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import matmul
from tunefarm.core.schedule import Config, Entrypoint, Launch
from tunefarm.kernels.cuda.copying import held, register_type, render_copying, render_locating, thread_number
from tunefarm.kernels.cuda.engines import render_engine, sums_in_a_strip
from tunefarm.kernels.cuda.entry import argument_pointers, assemble, kernel, symbol_of
from tunefarm.kernels.cuda.finishing import render_finish
from tunefarm.kernels.cuda.plan import STRIP_ROWS, WARP, Plan
from tunefarm.kernels.cuda.text import NEGATIVE_INFINITY, narrowed, unrolled, vector_at, widened
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import C_TYPES, Lines, block
from tunefarm.kernels.view import AXES, Tensor, View, Walk


class AttentionSource:
    def __init__(self, workload: Attention, sm: int, config: Config) -> None:
        self._workload, self._sm, self._config, self._item = workload, sm, config, C_TYPES[workload.dtype]
        keys, depth = int(config["block_keys"]), max(32, 1 << (workload.depth - 1).bit_length())
        q, k = self._tensor("q", "row", "depth"), self._tensor("key", "column", "depth")
        v, out = self._tensor("v", "depth", "column"), self._tensor("out", "row", "column")
        weights = Tensor("weights", workload.dtype, {"row": Walk(((1, keys),)), "depth": Walk(((keys, 1),))})
        self.scores = self._plan([q, k], workload.keys, workload.depth, keys, depth)
        self.values = self._plan([weights, v, out], workload.depth, workload.keys, depth, keys)
        self._tiles = {"queries": self.scores.left, "keys": self.scores.right}
        self._tiles |= {"weights": self.values.left, "values": self.values.right}
        self._strip = STRIP_ROWS * max(self.scores.strip_stride, self.values.strip_stride)
        self.shared_bytes = sum(tile.size_bytes for tile in self._tiles.values()) + 4 * self.scores.warps * self._strip
        self.blocks = workload.batch * workload.heads * self.scores.row_tiles
        copies = sum(one.passes * register_type(one)[1] for one in (self.scores.right, self.values.right))
        self.registers = 56 + depth // 2 + max(keys, depth // 2) + copies * bool(config["prefetch"])
        """A guess."""

    def _tensor(self, name: str, positions: str, depth: str) -> Tensor:
        workload = self._workload
        count = workload.keys if name in ("key", "v") else workload.queries
        batch, head, position = workload.strides(count)
        walks = {"batch": Walk(((workload.heads, head), (workload.batch, batch)))}
        walks |= {positions: Walk(((count, position),)), depth: Walk(((workload.depth, 1),))}
        return Tensor(name, workload.dtype, walks)

    def _plan(self, tensors: list[Tensor], columns: int, depth: int, block_columns: int, block_depth: int) -> Plan:
        workload, config = self._workload, self._config
        extents = dict(zip(AXES, (workload.batch * workload.heads, workload.queries, columns, depth), strict=True))
        view = View(extents, tensors[0], tensors[1], {tensor.name: tensor for tensor in tensors})
        tiles = {"block_rows": config["block_queries"], "block_columns": block_columns, "block_depth": block_depth}
        tiles |= {"warp_rows": STRIP_ROWS, "warp_columns": block_columns, "buffers": 1, "group_rows": 1}
        tiles |= {"split_depth": 1, "load_bytes": 16, "store_bytes": 4 * tensors[0].item_bytes}
        return Plan(matmul(workload.queries, columns, depth), view, self._sm, {**config, **tiles})

    def render(self) -> Source:
        workload, scores, values, symbol = self._workload, self.scores, self.values, symbol_of(self._workload)
        launch = Launch(f"{symbol}_attend", (self.blocks, 1, 1), (scores.threads, 1, 1), self.shared_bytes)
        widths = [scores.left.width, scores.right.width, values.right.width]
        widths += [*[math.gcd(4, workload.keys)] * workload.mask, values.out_width]
        alignments = tuple(width * workload.arguments[0].item_bytes for width in widths)
        helpers = [
            "namespace scoring {",
            *render_copying(scores, scores.left),
            *render_copying(scores, scores.right),
            *render_engine(scores),
            "}",
            "",
            "namespace summing {",
            *render_locating(values.left),
            *render_copying(values, values.right),
            *render_engine(values),
            *render_finish(values),
            "}",
        ]
        entrypoint = Entrypoint(symbol, 0, (f"sm_{self._sm}",), (launch,), alignments)
        kernels = kernel(launch, argument_pointers(workload), [*self._start(), *self._steps(), *self._finish()])
        return assemble(workload, self._config, entrypoint, helpers, kernels)

    def _start(self) -> Lines:
        scores, lines, offset = self.scores, ["extern __shared__ __align__(128) char shared[];"], 0
        for name, tile in self._tiles.items():
            lines.append(f"{self._item} *{name} = ({self._item} *)(shared + {offset});")
            offset += tile.size_bytes
        return [
            *lines,
            thread_number(scores),
            f"const int lane = thread % {WARP}, row = thread / {WARP} * {STRIP_ROWS};",
            "const int line = lane / 2, first = lane % 2 * 4; /* A lane takes four in every eight. */",
            f"float *strip = (float *)(shared + {offset}) + thread / {WARP} * {self._strip};",
            f"const Index head = blockIdx.x / {scores.row_tiles};",
            f"const Index m0 = (Index)(blockIdx.x % {scores.row_tiles}) * {scores.block_rows};",
            "const Index query = m0 + row + line;",
            f"{held(scores.left, 'own_queries')};",
            "scoring::fetch_left(own_queries, q, head, m0, 0);",
            "scoring::stash_left(queries, own_queries);",
            "",
            "/* The top stays finite, so a query that has seen no key has weights of 0, and never NaN. */",
            f"float top = -3.402823466e38f, total = 0.0f, sums[{self.values.block_columns // 8}][4] = {{}};",
        ]

    def _steps(self) -> Lines:
        scores, values, workload, keys = self.scores, self.values, self._workload, self.scores.block_columns

        def fetch(at: str) -> Lines:
            return [
                f"scoring::fetch_right(next_keys, k, head, {at}, 0);",
                f"summing::fetch_right(next_values, v, head, 0, {at});",
            ]

        def product(space: str, plan: Plan, left: str, right: str) -> Lines:
            steps = [f"float products[1][{sums_in_a_strip(plan)}] = {{}};"]
            steps += [f"{space}::multiply(products, {left}, {right}, row, 0, lane);"]
            return [*block("", [*steps, f"{space}::spill(strip, products[0], lane);"]), "__syncwarp();"]

        ahead = bool(self._config["prefetch"])
        add = [f"const Vector<float, 4> four = read_four(strip + line * {values.strip_stride} + j * 8 + first);"]
        add += unrolled("i", 4, ["sums[j][i] = sums[j][i] * fade + four.item[i];"])
        step = [
            *([] if ahead else fetch("key0")),
            "scoring::stash_right(keys, next_keys);",
            "summing::stash_right(values, next_values);",
            *(block(f"if (key0 + {keys} < end)", fetch(f"key0 + {keys}")) if ahead else []),
            "__syncthreads();",
            *product("scoring", scores, "queries", "keys"),
            *self._weigh(),
            "__syncwarp();",
            *product("summing", values, "weights", "values"),
            *unrolled("j", values.block_columns // 8, add),
            "__syncthreads();",
        ]
        end = f"min((Index){workload.keys}, m0 + {scores.block_rows})" if workload.causal else workload.keys
        return [
            f"const Index end = {end};",
            f"{held(scores.right, 'next_keys')};",
            f"{held(values.right, 'next_values')};",
            *(fetch("0") if ahead else []),
            "#pragma unroll 1",
            *block(f"for (Index key0 = 0; key0 < end; key0 += {keys})", step),
        ]

    def _weigh(self) -> Lines:
        workload, groups, item = self._workload, self.scores.block_columns // 8, self._item
        width = math.gcd(4, workload.keys)
        score = ["const Index key = key0 + j * 8 + first + i;", f"float x = four.item[i] * {workload.scale:#.9g}f;"]
        read = [f"const Vector<float, 4> four = read_four(strip + line * {self.scores.strip_stride} + j * 8 + first);"]
        if workload.mask:
            place = f"masks + min(key0 + j * 8 + first + i * {width}, (Index){workload.keys - width})"
            read += [f"Vector<{item}, {width}> added[{4 // width}];"]
            read += unrolled("i", 4 // width, [f"added[i] = {vector_at(item, width, place)};"])
            score.append(f"x += {widened(workload.dtype, f'added[i / {width}].item[i % {width}]')};")
        seen = [f"key < {workload.keys}", *["key <= query"] * workload.causal]
        score += [f"own[j][i] = {' && '.join(seen)} ? x : {NEGATIVE_INFINITY};", "risen = fmaxf(risen, own[j][i]);"]
        weight = ["const float weight = __expf(own[j][i] - top);", "total += weight;"]
        weight.append(f"four.item[i] = {narrowed(workload.dtype, 'weight')};")
        target = vector_at(item, 4, "weights + summing::left_at(row + line, j * 8) + first", writable=True)
        mask_row = f"(head / {workload.heads} * {workload.queries} + min(query, (Index){workload.queries - 1}))"
        return [
            *[f"const {item} *masks = mask + {mask_row} * {workload.keys};"] * workload.mask,
            f"float own[{groups}][4], risen = top;",
            *unrolled("j", groups, [*read, *unrolled("i", 4, score)]),
            "risen = fmaxf(risen, __shfl_xor_sync(0xffffffff, risen, 1));",
            "const float fade = __expf(top - risen);",
            "top = risen, total *= fade;",
            *unrolled("j", groups, [f"Vector<{item}, 4> four;", *unrolled("i", 4, weight), f"{target} = four;"]),
        ]

    def _finish(self) -> Lines:
        workload, store = self._workload, ["summing::finish(sums[j] + i, out, head, query, j * 8 + first + i);"]
        store = block(f"if (query < {workload.queries} && j * 8 + first + i < {workload.depth})", store)
        each = [*unrolled("i", 4, ["sums[j][i] *= share;"]), *unrolled("i", 4, store, self.values.out_width)]
        return [
            "total += __shfl_xor_sync(0xffffffff, total, 1);",
            "const float share = total == 0.0f ? 0.0f : __fdividef(1.0f, total);",
            *unrolled("j", self.values.block_columns // 8, each),
        ]
