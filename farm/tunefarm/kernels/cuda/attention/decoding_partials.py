"""Joins a decoding kernel's partial results: the warps' in shared memory, and then the blocks' in the workspace.

The order is fixed, so results repeat exactly.
"""

from tunefarm.core.index import Index, Variable, ceil_div, largest, less, minimum
from tunefarm.kernels.cuda.access import write
from tunefarm.kernels.cuda.attention.decoding_plan import QUAD, DecodingPlan
from tunefarm.kernels.cuda.attention.online_softmax import LOG2_E, LOWEST
from tunefarm.kernels.cuda.text import WARP, device, shuffle_xor, thread_number, unrolled, vector_at
from tunefarm.kernels.text import Lines, block, float_literal, guarded, struct

_SPLIT_LANES = 8
"""How many lanes share out the blocks' records for the same columns. The loads' latency is all that they cost."""
_QUADS = WARP // _SPLIT_LANES


class PartialResults:
    def __init__(self, plan: DecodingPlan) -> None:
        self._plan, self._quads = plan, plan.columns // QUAD
        self._at = Variable("at", high=plan.columns - 1, multiple=QUAD)
        self._row = Variable("row", high=largest(plan.dynamic_rows) - 1)
        self.threads = ceil_div(self._quads, _QUADS) * WARP
        """The threads in a block of the second launch, which takes one row."""

    def render(self) -> Lines:
        statistics = f"record + {self._plan.columns}"
        load = [
            f"const Vector<float, 2> statistics = {vector_at('float', 2, statistics)};",
            f"return {{{vector_at('float', QUAD, 'record + at')}, statistics.item[0], statistics.item[1]}};",
        ]
        store = [f"{vector_at('float', 2, statistics, writable=True)} = {{{{row_max, row_sum}}}};"]
        merge = [
            "const float new_max = fmaxf(total.row_max, part.row_max);",
            f"const float rescale = exp2_fast((total.row_max - new_max) * {float_literal(LOG2_E)});",
            f"const float weight = exp2_fast((part.row_max - new_max) * {float_literal(LOG2_E)});",
            *unrolled("v", QUAD, ["total.sums.item[v] = total.sums.item[v] * rescale + part.sums.item[v] * weight;"]),
            "total.row_max = new_max, total.row_sum = total.row_sum * rescale + part.row_sum * weight;",
        ]
        return [
            "/* Some columns of a row's result over some of the keys, not yet divided by the row sum. */",
            *struct("Partial", [f"Vector<float, {QUAD}> sums;", "float row_max, row_sum;"]),
            *device("", "Partial load_partial(const float *record, int at)", load),
            *device("", "void store_statistics(float *record, float row_max, float row_sum)", store),
            *device("", "void merge(Partial &total, const Partial &part)", merge),
        ]

    def join_warps(self) -> Lines:
        """The end of the first launch. A block that has all of its rows' keys stores the outputs itself."""
        plan, count = self._plan, self._plan.rows * self._quads
        first = f"records + r * {plan.record}"
        merge = f"merge(total, load_partial({first} + (other + 1) * {plan.rows * plan.record}, at));"
        body = [
            f"const int r = i / {self._quads}, at = i % {self._quads} * {QUAD};",
            "const Index row = row0 + r;",
            f"if (row >= {plan.dynamic_rows}) break;",
            f"Partial total = load_partial({first}, at);",
            *(unrolled("other", plan.warps - 1, [merge]) if plan.warps > 1 else []),
        ]
        if not plan.may_split:
            body += self._store_outputs()
        elif isinstance(plan.dynamic_splits, int):
            body += self._store_partial()
        else:
            body += [*block("if (splits > 1)", [*self._store_partial(), "continue;"]), *self._store_outputs()]
        return block(f"for (int i = thread; i < {count}; i += {plan.threads})", body)

    def _store_partial(self) -> Lines:
        plan = self._plan
        return [
            f"float *record = workspace + (blockIdx.x * {plan.rows} + r) * {plan.record};",
            "store_whole(record + at, total.sums);",
            "if (at == 0) store_statistics(record, total.row_max, total.row_sum);",
        ]

    def join_blocks(self) -> Lines:
        """Renders the second launch, which joins the blocks' partial results."""
        plan, number, thread = self._plan, Variable("blockIdx.x"), Variable("thread", high=self.threads - 1)
        quad = thread // WARP * _QUADS + thread % _QUADS
        record = (Variable("kv_head") * Variable("splits") + Variable("split")) * plan.dynamic_row_tiles * plan.rows
        merge = f"merge(total, load_partial(workspace + {(record + self._row) * plan.record}, at));"
        exchange = [
            "Partial part;",
            *unrolled("v", QUAD, [f"part.sums.item[v] = {shuffle_xor('total.sums.item[v]', Variable('bit'))};"]),
            *(f"part.{name} = {shuffle_xor(f'total.{name}', Variable('bit'))};" for name in ("row_max", "row_sum")),
            "merge(total, part);",
        ]
        first_split = thread % WARP // _QUADS
        return [
            thread_number(self.threads),
            f"const Index splits = {plan.dynamic_splits};",
            f"const Index kv_head = {number // plan.dynamic_rows}, row = {number % plan.dynamic_rows};",
            f"const int at = {minimum(quad, self._quads - 1) * QUAD};",
            "Partial total = {};",
            f"total.row_max = {LOWEST};",
            "#pragma unroll 4",
            *block(f"for (Index split = {first_split}; split < splits; split += {_SPLIT_LANES})", [merge]),
            "#pragma unroll",
            *block(f"for (int bit = {_QUADS}; bit < {WARP}; bit *= 2)", exchange),
            *guarded(less(thread % WARP, _QUADS) & less(quad, self._quads), self._store_outputs()),
        ]

    def _store_outputs(self) -> Lines:
        plan, out, width = self._plan, self._plan.tensors["out"], self._plan.out_width
        column: dict[str, Index] = {"depth": self._at + Variable("e", high=QUAD - width)}
        store = write(out, width, {**plan.place_of(self._row), **column}, [], "total.sums.item[e + v] * inverse")
        return [
            "const float inverse = total.row_sum == 0.0f ? 0.0f : __fdividef(1.0f, total.row_sum);",
            *unrolled("e", QUAD, guarded(out.inside(column), store), width),
        ]
