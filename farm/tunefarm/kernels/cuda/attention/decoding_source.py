"""A decoding attention kernel's source. Keys and values go from memory straight into registers, once for all rows.

A lane holds its share of the head dimension for every row of the tile, in an order of its own: its slot `r` has row
`r ^ own`, where `own` is the lane's number modulo the rows. So a team's partial scores are added up with one shuffle
for each row and no selection, and each lane is left with the softmax of its own row alone.
"""

from tunefarm.core.index import Index, Predicate, Variable, largest, less, minimum
from tunefarm.core.schedule import Entrypoint, Launch
from tunefarm.core.sizes import KEYS, QUERIES
from tunefarm.kernels.accessor import Accessor, Place
from tunefarm.kernels.cuda.access import load_into, register_type, widened
from tunefarm.kernels.cuda.attention.decoding_partials import PartialResults
from tunefarm.kernels.cuda.attention.decoding_plan import DecodingPlan
from tunefarm.kernels.cuda.attention.online_softmax import EXP2, LOG2_E, LOWEST, MAX_GROWTH, last_key
from tunefarm.kernels.cuda.entry import assemble, kernel, kernel_parameters, symbol_of, variant_of
from tunefarm.kernels.cuda.text import NEGATIVE_INFINITY, WARP, device, shuffle_xor, thread_number, unrolled, vector_at
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, float_literal, guarded, struct

_KEY0, _STRIDE, _END = map(Variable, ("key0", "stride", "end"))


class DecodingSource:
    def __init__(self, plan: DecodingPlan) -> None:
        self._plan, self._workload, self._partials = plan, plan.workload, PartialResults(plan)
        self._mask = plan.tensors.get("mask")
        self._own = Variable("lane", high=WARP - 1) % plan.rows
        self._row0 = 0 if plan.dynamic_row_tiles == 1 else Variable("row0")
        self._key = _KEY0 + Variable("first") + Variable("j") * plan.teams
        """This lane's key number `j` in a step."""
        turn, member = Variable("pass", high=plan.passes - 1), Variable("member", high=plan.lanes - 1)
        self._at = (turn * plan.lanes + member) * plan.width
        self._vector = register_type(plan.tensors["k"], plan.width)

    def render(self, min_blocks: int) -> Source:
        """ptxas may use as many registers as leave room for `min_blocks` blocks on an SM."""
        plan, workload, symbol = self._plan, self._workload, symbol_of(self._workload)
        parameters = [*kernel_parameters(workload), *(["float *workspace"] if plan.may_split else [])]
        steps = [Launch(f"{symbol}_decode", (plan.max_blocks, 1, 1), (plan.threads, 1, 1), plan.shared_bytes)]
        body = [*self._place(), "", *self._load_queries(), "", *self._steps(), "", *self._finish()]
        kernels, grids = kernel(steps[0], parameters, body, min_blocks), [plan.dynamic_blocks]
        if plan.may_split:
            grids.append(plan.dynamic_joined_rows)
            steps.append(Launch(f"{symbol}_join", (largest(grids[1]), 1, 1), (self._partials.threads, 1, 1), 0))
            kernels += kernel(steps[1], parameters, self._partials.join_blocks())
        workspace_bytes = plan.dynamic_workspace_bytes
        entrypoint = Entrypoint(symbol, largest(workspace_bytes), (f"sm_{plan.sm}",), tuple(steps), plan.alignments)
        tiles = {QUERIES: (plan.rows,), KEYS: (plan.warp_keys, plan.block_keys, plan.split_keys)}
        helpers = [*EXP2, *self._render_share(), *self._partials.render()]
        variant = variant_of(workload, steps, grids, tiles, workspace_bytes)
        return assemble(workload, plan.config, entrypoint, helpers, kernels, variant)

    def _render_share(self) -> Lines:
        plan, dtype = self._plan, self._workload.dtype
        body = [f"{dtype.c_type} stored[{plan.lane_depth}];", "memcpy(stored, &share, sizeof stored);"]
        body += self._each_element(f"x[e] = {widened(dtype, 'stored[e]')};")
        return [
            "/* A lane's share of a query, a key or a value, as it is stored. */",
            *struct("Share", ["Vector<{}, {}> part[{}];".format(*self._vector, plan.passes)]),
            *device("", "void unpack(float *x, const Share &share)", body),
        ]

    def _place(self) -> Lines:
        """Blocks that read the same keys are neighbours, so the later ones find them in L2."""
        plan, workload, number = self._plan, self._workload, Variable("blockIdx.x")
        tiles, splits, own = plan.dynamic_row_tiles, Variable("splits", low=1), plan.place_of(self._row(self._own))
        last_query = self._row(plan.rows - 1) // workload.group
        moves = {name: plan.tensors[name].share("head", plan.place_of(0)["head"]) for name in "kv"}
        moves |= {"mask": self._mask.offset(own)} if self._mask else {}
        return [
            "extern __shared__ __align__(16) float records[];",
            thread_number(plan.threads),
            f"const int lane = thread % {WARP}, warp = thread / {WARP};",
            f"const int team = lane / {plan.lanes}, member = lane % {plan.lanes};",
            f"const int first = warp * {plan.warp_keys} + team;",
            f"const Index splits = {plan.dynamic_splits};",
            f"const Index kv_head = {number // tiles // splits}, split = {number // tiles % splits};",
            f"const Index row0 = {number % tiles * plan.rows};",
            "/* The last key that this lane's own row sees, and the end of those that any row of the block does. */",
            f"const Index last = {last_key(workload, own['query'])};",
            f"const Index end = {last_key(workload, last_query) + 1};",
            *(f"{name} += {offset};" for name, offset in moves.items()),
        ]

    def _row(self, in_tile: Index) -> Index:
        """Rows past the last repeat it, and are never stored."""
        return minimum(self._row0 + in_tile, self._plan.dynamic_rows - 1)

    def _load(self, share: str, tensor: Accessor, place: Place, inside: Predicate) -> Lines:
        at: dict[str, Index] = {"depth": self._at}
        load = load_into(f"{share}.part[pass]", self._vector, tensor, {**place, **at}, Predicate())
        return unrolled("pass", self._plan.passes, guarded(inside & tensor.inside(at), load))

    def _load_queries(self) -> Lines:
        plan = self._plan
        row = self._row(Variable(f"(r ^ {self._own})", high=plan.rows - 1))
        place = plan.place_of(Variable("row", high=largest(row)))
        each = [
            f"const Index row = {row};",
            "Share share = {};",
            *self._load("share", plan.tensors["q"], place, Predicate()),
        ]
        each.append("unpack(queries[r], share);")
        return [f"float queries[{plan.rows}][{plan.lane_depth}];", *unrolled("r", plan.rows, each)]

    def _steps(self) -> Lines:
        """The loop's bounds are the same for a whole block, or ptxas would guard each shuffle against divergence."""
        plan = self._plan
        step = [*self._mask_keys(), *self._fetch(), "", *self._score(), *self._rescale(), *self._sum()]
        return [
            "/* The row max stays finite, so a query that has seen no key has weights of 0, and never NaN. */",
            f"float row_max = {LOWEST}, row_sum = 0.0f, sums[{plan.rows}][{plan.lane_depth}] = {{}};",
            f"const Index stride = splits * {plan.block_keys};",
            f"Index key0 = split * {plan.block_keys};",
            *self._start_mask(),
            "#pragma unroll 1",
            *block("for (; key0 < end; key0 += stride)", step),
        ]

    def _start_mask(self) -> Lines:
        if not (mask := self._mask):
            return []
        return [
            f"Vector<{mask.dtype.c_type}, 1> masks[{self._plan.lane_keys}] = {{}};",
            *self._fetch_mask(mask, self._key),
        ]

    def _fetch_mask(self, mask: Accessor, key: Index) -> Lines:
        """Loads one step's mask. Past the end the last step's values stay, and are never used."""
        load = load_into("masks[j]", (mask.dtype.c_type, 1), mask, {"key": key}, Predicate())
        return self._each_key(guarded(less(key, _END), load))

    def _mask_keys(self) -> Lines:
        """The mask is fetched a step ahead, so the loads of the keys do not wait to learn whether they are needed."""
        if not (mask := self._mask):
            return []
        each = [
            f"biases[j] = {self._key} > last ? {NEGATIVE_INFINITY} : {widened(mask.dtype, 'masks[j].item[0]')};",
            f"seen |= biases[j] != {NEGATIVE_INFINITY};",
        ]
        return [
            f"float biases[{self._plan.lane_keys}];",
            "bool seen = false;",
            *self._each_key(each),
            *self._fetch_mask(mask, self._key + _STRIDE),
            "if (!__any_sync(0xffffffff, seen)) continue;",
            "",
        ]

    def _fetch(self) -> Lines:
        plan, key = self._plan, self._key
        lines = [f"Share keys[{plan.lane_keys}] = {{}}, values[{plan.lane_keys}] = {{}};"]
        for name, shares in (("k", "keys"), ("v", "values")):
            lines += self._each_key(self._load(f"{shares}[j]", plan.tensors[name], {"key": key}, less(key, _END)))
        return lines

    def _score(self) -> Lines:
        plan, scale = self._plan, float_literal(self._workload.scale)
        each = [f"float key[{plan.lane_depth}], partial[{plan.rows}] = {{}};", "unpack(key, keys[j]);"]
        each += unrolled("r", plan.rows, self._each_element("partial[r] += queries[r][e] * key[e];"))
        for bit in reversed(_bits(1, plan.rows)):
            each += unrolled("r", bit, [f"partial[r] += {shuffle_xor(f'partial[r + {bit}]', bit)};"])
        each += [f"partial[0] += {shuffle_xor('partial[0]', bit)};" for bit in _bits(plan.rows, plan.lanes)]
        score = f"partial[0] * {scale}{' + biases[j]' if self._mask else ''}"
        if not self._mask:
            score = f"{self._key} > last ? {NEGATIVE_INFINITY} : {score}"
        each += [f"scores[j] = {score};", "most = fmaxf(most, scores[j]);"]
        return [f"float scores[{plan.lane_keys}], most = row_max;", *self._each_key(each)]

    def _rescale(self) -> Lines:
        """A row max that is a little out of date serves as well. A warp's teams share it, so their sums simply add."""
        body = [
            *(f"most = fmaxf(most, {shuffle_xor('most', bit)});" for bit in _bits(self._plan.lanes, WARP)),
            f"const float rescale = exp2_fast((row_max - most) * {float_literal(LOG2_E)});",
            "row_max = most, row_sum *= rescale;",
            *self._each_slot("rescale", "sums[r][e] *= factor;"),
        ]
        return block(f"if (__any_sync(0xffffffff, most - row_max > {float_literal(MAX_GROWTH / LOG2_E)}))", body)

    def _sum(self) -> Lines:
        return self._each_key(
            [
                f"const float weight = exp2_fast((scores[j] - row_max) * {float_literal(LOG2_E)});",
                "row_sum += weight;",
                f"float value[{self._plan.lane_depth}];",
                "unpack(value, values[j]);",
                *self._each_slot("weight", "sums[r][e] += factor * value[e];"),
            ]
        )

    def _finish(self) -> Lines:
        plan, width, lines = self._plan, self._plan.out_width, []
        for bit in _bits(plan.lanes, WARP):
            lines.append(f"row_sum += {shuffle_xor('row_sum', bit)};")
            lines += unrolled("r", plan.rows, self._each_element(f"sums[r][e] += {shuffle_xor('sums[r][e]', bit)};"))
        address = Variable("record") + self._at + Variable("e")
        store = [
            f"Vector<float, {width}> some;",
            f"memcpy(&some, sums[r] + pass * {plan.width} + e, sizeof some);",
            f"{vector_at('float', width, address, writable=True)} = some;",
        ]
        stores = guarded(less(self._at, plan.columns), unrolled("e", plan.width, store, width))
        each = [
            f"float *record = records + (warp * {plan.rows} + (r ^ {self._own})) * {plan.record};",
            *unrolled("pass", plan.passes, stores),
            f"if (r == 0 && member < {plan.rows}) store_statistics(record, row_max, row_sum);",
        ]
        lines += block("if (team == 0)", unrolled("r", plan.rows, each))
        return [*lines, "__syncthreads();", *self._partials.join_warps()]

    def _each_slot(self, own_value: str, statement: str) -> Lines:
        """The statement's `factor` is the value that the slot's row has in the lane that owns it."""
        factor = f"const float factor = r ? {shuffle_xor(own_value, Variable('r'))} : {own_value};"
        return unrolled("r", self._plan.rows, [factor, *self._each_element(statement)])

    def _each_key(self, body: Lines) -> Lines:
        return unrolled("j", self._plan.lane_keys, body)

    def _each_element(self, statement: str) -> Lines:
        return unrolled("e", self._plan.lane_depth, [statement])


def _bits(first: int, end: int) -> list[int]:
    """The powers of two from one up to another, which is left out."""
    return [1 << power for power in range(first.bit_length() - 1, end.bit_length() - 1)]
