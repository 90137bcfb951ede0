"""A CUDA attention kernel's source. Each warp takes 16 queries through the keys, a block of keys at a time.

Both products are the contraction template's own pieces. A warp's sums pass through its strip of shared memory, where
two lanes share each query, so the softmax needs to know nothing of how an engine lays its sums out.
"""

import functools

from tunefarm.core.index import Variable, minimum
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import matmul
from tunefarm.core.schedule import Config, Entrypoint, Launch
from tunefarm.kernels.accessor import Accessor, strided
from tunefarm.kernels.cuda.access import element, narrowed, read
from tunefarm.kernels.cuda.copying import held, register_type, render_copying, render_locating, thread_number
from tunefarm.kernels.cuda.engines import render_engine, sums_in_a_strip
from tunefarm.kernels.cuda.entry import argument_pointers, assemble, kernel, symbol_of
from tunefarm.kernels.cuda.finishing import render_finish
from tunefarm.kernels.cuda.plan import STRIP_ROWS, WARP, Plan
from tunefarm.kernels.cuda.text import NEGATIVE_INFINITY, unrolled, vector_at
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, float_literal, guarded
from tunefarm.kernels.view import AXES, View, attention_tensors

_QUERY = Variable("query")
_FOUR = Variable("j") * 8 + Variable("first")
"""Where a lane's four values start, in its row of the strip."""
_AXES = {
    "q": {"query": "row", "depth": "depth"},
    "k": {"key": "column", "depth": "depth"},
    "v": {"key": "depth", "depth": "column"},
    "mask": {"query": "row", "key": "column"},
    "out": {"query": "row", "depth": "column"},
}
"""Each tensor's axes, as the product that it is part of names them."""


@functools.lru_cache(maxsize=64)
def _operands(workload: Attention) -> dict[str, Accessor]:
    return {name: one.with_axes(head="batch", **_AXES[name]) for name, one in attention_tensors(workload).items()}


class AttentionSource:
    def __init__(self, workload: Attention, sm: int, config: Config) -> None:
        self._workload, self._sm, self._config, self._dtype = workload, sm, config, workload.dtype.arithmetic
        keys, depth = int(config["block_keys"]), max(32, 1 << (workload.depth - 1).bit_length())
        q, k, v, *mask, out = _operands(workload).values()
        self._mask = next(iter(mask), None)
        weights = strided("weights", self._dtype, {"row": (workload.queries, keys), "depth": (keys, 1)})
        self.scores = self._plan([q, k], workload.keys, workload.depth, keys, depth)
        self.values = self._plan([weights, v, out], workload.depth, workload.keys, depth, keys)
        self._tiles = {"queries": self.scores.left, "keys": self.scores.right}
        self._tiles |= {"weights": self.values.left, "values": self.values.right}
        self._strip = STRIP_ROWS * max(self.scores.strip_stride, self.values.strip_stride)
        self.shared_bytes = sum(tile.size_bytes for tile in self._tiles.values()) + 4 * self.scores.warps * self._strip
        self.blocks = workload.batch * workload.heads * self.scores.row_tiles
        copies = sum(one.passes * register_type(one)[1] for one in (self.scores.right, self.values.right))
        self.registers = 56 + depth // 2 + max(keys, depth // 2) + copies * bool(config["prefetch"])
        """A guess at what ptxas will report."""

    def _plan(self, tensors: list[Accessor], columns: int, depth: int, block_columns: int, block_depth: int) -> Plan:
        workload, config = self._workload, self._config
        extents = dict(zip(AXES, (workload.batch * workload.heads, workload.queries, columns, depth), strict=True))
        view = View(extents, tensors[0], tensors[1], {tensor.name: tensor for tensor in tensors})
        tiles = {"block_rows": config["block_queries"], "block_columns": block_columns, "block_depth": block_depth}
        tiles |= {"warp_rows": STRIP_ROWS, "warp_columns": block_columns, "buffers": 1, "group_rows": 1}
        tiles |= {"split_depth": 1, "load_bytes": 16, "store_bytes": 4 * workload.dtype.item_bytes}
        return Plan(matmul(workload.queries, columns, depth), view, self._sm, {**config, **tiles})

    def render(self) -> Source:
        workload, scores, values, symbol = self._workload, self.scores, self.values, symbol_of(self._workload)
        launch = Launch(f"{symbol}_attend", (self.blocks, 1, 1), (scores.threads, 1, 1), self.shared_bytes)
        widths = [scores.left.width, scores.right.width, values.right.width]
        widths += [*([_mask_width(self._mask)] if self._mask else []), values.out_width]
        alignments = tuple(width * one.item_bytes for width, one in zip(widths, workload.arguments, strict=True))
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
            lines.append(f"{self._dtype.c_type} *{name} = ({self._dtype.c_type} *)(shared + {offset});")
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
            "scoring::stage_left(queries, own_queries);",
            "",
            "/* The maximum stays finite, so a query that has seen no key has weights of 0, and never NaN. */",
            f"float row_max = -3.402823466e38f, row_sum = 0.0f, sums[{self.values.block_columns // 8}][4] = {{}};",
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
            return [*block("", [*steps, f"{space}::store_accumulators(strip, products[0], lane);"]), "__syncwarp();"]

        ahead = bool(self._config["prefetch"])
        add = [f"const Vector<float, 4> four = read_four(strip + line * {values.strip_stride} + j * 8 + first);"]
        add += unrolled("i", 4, ["sums[j][i] = sums[j][i] * rescale + four.item[i];"])
        step = [
            *([] if ahead else fetch("key0")),
            "scoring::stage_right(keys, next_keys);",
            "summing::stage_right(values, next_values);",
            *(block(f"if (key0 + {keys} < end)", fetch(f"key0 + {keys}")) if ahead else []),
            "__syncthreads();",
            *product("scoring", scores, "queries", "keys"),
            *self._softmax(),
            "__syncwarp();",
            *product("summing", values, "weights", "values"),
            *unrolled("j", values.block_columns // 8, add),
            "__syncthreads();",
        ]
        end = minimum(workload.keys, Variable("m0") + scores.block_rows) if workload.causal else workload.keys
        return [
            f"const Index end = {end};",
            f"{held(scores.right, 'next_keys')};",
            f"{held(values.right, 'next_values')};",
            *(fetch("0") if ahead else []),
            "#pragma unroll 1",
            *block(f"for (Index key0 = 0; key0 < end; key0 += {keys})", step),
        ]

    def _softmax(self) -> Lines:
        """One step of the online softmax, which leaves the weights in shared memory."""
        workload, groups, item = self._workload, self.scores.block_columns // 8, self._dtype.c_type
        scores = [f"const Vector<float, 4> four = read_four(strip + line * {self.scores.strip_stride} + {_FOUR});"]
        scores += unrolled("i", 4, [f"own[j][i] = four.item[i] * {float_literal(workload.scale)};"])
        scores += self._add_mask(self._mask) if self._mask else []
        seen = f"key < {workload.keys}{' && key <= query' if workload.causal else ''}"
        hide = [f"const Index key = key0 + {_FOUR} + i;", f"own[j][i] = {seen} ? own[j][i] : {NEGATIVE_INFINITY};"]
        scores += unrolled("i", 4, [*hide, "new_max = fmaxf(new_max, own[j][i]);"])
        weight = ["const float weight = __expf(own[j][i] - row_max);", "row_sum += weight;"]
        weight.append(f"four.item[i] = {narrowed(self._dtype, 'weight')};")
        target = vector_at(item, 4, "weights + summing::left_at(row + line, j * 8) + first", writable=True)
        return [
            f"float own[{groups}][4], new_max = row_max;",
            *unrolled("j", groups, scores),
            "new_max = fmaxf(new_max, __shfl_xor_sync(0xffffffff, new_max, 1));",
            "const float rescale = __expf(row_max - new_max);",
            "row_max = new_max, row_sum *= rescale;",
            *unrolled("j", groups, [f"Vector<{item}, 4> four;", *unrolled("i", 4, weight), f"{target} = four;"]),
        ]

    def _add_mask(self, mask: Accessor) -> Lines:
        """Past either edge it repeats values, which no output depends on."""
        workload, width = self._workload, _mask_width(mask)
        key = minimum(Variable("key0") + _FOUR + Variable("i"), workload.keys - width)
        place = {"batch": Variable("head"), "row": minimum(_QUERY, workload.queries - 1), "column": key}
        add = unrolled("v", width, [f"own[j][i + v] += {element(mask)};"])
        return unrolled("i", 4, [*read(mask, width, place), *add], width)

    def _finish(self) -> Lines:
        column = _FOUR + Variable("i")
        inside = self.values.view.out.inside({"row": _QUERY, "column": column})
        store = guarded(inside, [f"summing::finish(sums[j] + i, out, head, query, {column});"])
        each = [*unrolled("i", 4, ["sums[j][i] *= inverse;"]), *unrolled("i", 4, store, self.values.out_width)]
        return [
            "row_sum += __shfl_xor_sync(0xffffffff, row_sum, 1);",
            "const float inverse = row_sum == 0.0f ? 0.0f : __fdividef(1.0f, row_sum);",
            *unrolled("j", self.values.block_columns // 8, each),
        ]


def _mask_width(mask: Accessor) -> int:
    return mask.widest_access("column", 4 * mask.item_bytes)
