"""The kernel for few rows: weights go from global memory straight to the registers, with no barrier."""

from tunefarm.core.index import Index, Variable, less, minimum
from tunefarm.core.schedule import Entrypoint, Launch
from tunefarm.core.sizes import ROWS
from tunefarm.kernels.cuda.access import load_into, register_type
from tunefarm.kernels.cuda.contraction.engines.base import LANE
from tunefarm.kernels.cuda.contraction.epilogue import call_finish, render_finish
from tunefarm.kernels.cuda.contraction.source import product_parameters
from tunefarm.kernels.cuda.entry import assemble, kernel, symbol_of, variant_of
from tunefarm.kernels.cuda.narrow.dequantizing import call_decode, decoded_type, render_decoding
from tunefarm.kernels.cuda.narrow.layout import LANE_COLUMNS, PANEL, RUN, SLAB, counter
from tunefarm.kernels.cuda.narrow.packing import render_packer
from tunefarm.kernels.cuda.narrow.streaming_plan import StreamingPlan
from tunefarm.kernels.cuda.text import WARP, device, pointer, thread_number, unrolled
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, guarded, struct

_FIRST = Variable("first")
_LOADS_FIRST = "__syncwarp(); /* Or the compiler would sink the loads in among the arithmetic. */"


def render_streaming(plan: StreamingPlan) -> Source:
    symbol, packer = symbol_of(plan.workload), render_packer(plan.layout)
    launch = Launch(f"{symbol}_multiply", (plan.blocks, 1, 1), (plan.threads, 1, 1), plan.shared_bytes)
    entrypoint = Entrypoint(symbol, 0, (f"sm_{plan.sm}",), (launch,), plan.alignments, packer.packing)
    helpers = [*render_decoding(plan.layout, LANE_COLUMNS), *_fetch_run(plan), *_fetch(plan), *_multiply(plan)]
    helpers += [*_store_accumulators(plan), *render_finish(plan, "finish", 1)]
    body = ["extern __shared__ __align__(128) char shared[];", *_place(plan), "", *_stream(plan), "", *_finish(plan)]
    variant = variant_of(
        plan.workload, [launch], [plan.dynamic_row_tiles * plan.column_tiles], {ROWS: (plan.block_rows,)}
    )
    own = kernel(launch, product_parameters(plan), body, plan.min_blocks if plan.min_blocks > 1 else 0)
    return assemble(plan.workload, plan.config, entrypoint, helpers, own, variant, [str(plan.view)], packer.source)


def _sums(plan: StreamingPlan, name: str) -> str:
    return f"float {name}[{plan.lanes.pieces}][{plan.row_loads}][{plan.lanes.elements}]"


def _where(plan: StreamingPlan) -> str:
    """The parameters that say which activations a lane's step has."""
    return f"{pointer(plan.view.left)}, Index m0, Index first, unsigned lane{plan.size_parameters[0]}"


def _at(plan: StreamingPlan, first: Index) -> str:
    return f"a, m0, {first}, lane{plan.size_parameters[1]}"


def _first_step(plan: StreamingPlan) -> Index:
    """The first step of the lane's run, in one `slab` of those from `first` on."""
    first = counter("first", plan.layout.slabs - plan.warp_slabs + 1, plan.warp_slabs)
    return (first + counter("slab", plan.warp_slabs)) * SLAB + plan.layout.run_of(LANE) * RUN


def _fetch_run(plan: StreamingPlan) -> Lines:
    left, rows, pieces = plan.view.left, plan.lanes.load_rows, RUN // plan.width
    row = counter("m0", plan.row_tiles * plan.block_rows, plan.block_rows) + counter("load", plan.row_loads) * rows
    m = minimum(row + plan.layout.column_of(LANE) % rows, plan.view.sizes["row"] - 1)
    k, vector = counter("k", plan.layout.slabs * SLAB, plan.width), register_type(left, plan.width)
    each = [
        f"const Index k = {_first_step(plan) + counter('piece', pieces) * plan.width};",
        *load_into("run.piece[piece]", vector, left, {"row": Variable("m"), "depth": k}, left.inside({"depth": k})),
    ]
    body = [*([f"const Index m = {m};"] if plan.rows > 1 else []), "Run run;", *unrolled("piece", pieces, each)]
    comment = "Past the reduction's end it takes zeros. Past the last row it repeats that, and the sums are dropped."
    return [
        *struct("Run", ["Vector<{}, {}> piece[{}];".format(*vector, pieces)]),
        *device(comment, f"Run fetch_activations(int slab, int load, {_where(plan)})", [*body, "return run;"]),
    ]


def _call_fetch_run(plan: StreamingPlan) -> str:
    return f"fetch_activations(slab, load, {_at(plan, _FIRST)})"


def _fetch(plan: StreamingPlan) -> Lines:
    layout, panel, slab = plan.layout, Variable("panel"), counter("slab", plan.warp_slabs)
    fields = [f"Vector<unsigned, 4> words[{plan.warp_slabs}][{layout.vectors}];"]
    further = layout.values_at(0, slab, counter("vector", layout.vectors), 0)
    load = [f"step.words[slab][vector] = load_once({Variable('words') + further});"]
    body = [f"const unsigned *words = b + ({layout.values_at(panel, _FIRST, 0, LANE)});"]
    body += unrolled("slab", plan.warp_slabs, unrolled("vector", layout.vectors, load))
    if layout.groups:
        fields.append(f"Scales scales[{plan.warp_slabs // plan.scaled_slabs}];")
        whole_slabs = layout.groups > 1 and layout.group % SLAB == 0
        group = (_FIRST + slab) // (layout.group // SLAB) if whole_slabs else layout.group_of(_first_step(plan))
        at = layout.scales_at(panel, group, layout.column_of(LANE))
        load = [f"step.scales[{slab // plan.scaled_slabs}] = *(const Scales *)(b + ({at}));"]
        body += unrolled("slab", plan.warp_slabs, load, plan.scaled_slabs)
    if plan.early_activations:
        fields.append(f"Run activations[{plan.warp_slabs}][{plan.row_loads}];")
        load = [f"step.activations[slab][load] = {_call_fetch_run(plan)};"]
        body += unrolled("slab", plan.warp_slabs, unrolled("load", plan.row_loads, load))
    signature = f"void fetch(Step &step, const unsigned *b, Index panel, {_where(plan)})"
    return ["/* What a lane has on its way at once. */", *struct("Step", fields), *device("", signature, body)]


def _multiply(plan: StreamingPlan) -> Lines:
    layout, (kind, count), j = plan.layout, decoded_type(plan.layout), counter("j", LANE_COLUMNS)
    in_a_vector, scales = LANE_COLUMNS // layout.vectors, counter("slab", plan.warp_slabs) // plan.scaled_slabs
    words = f"step.words[slab][{j // in_a_vector}]"
    decode = call_decode(layout, "weights[j]", words, j % in_a_vector, f"step.scales[{scales}]", j)
    run = "step.activations[slab][load]" if plan.early_activations else _call_fetch_run(plan)
    each = [
        f"{kind} weights[{LANE_COLUMNS}][{count}];",
        *unrolled("j", LANE_COLUMNS, [decode]),
        *unrolled("load", plan.row_loads, [f"const Run activations = {run};", *plan.lanes.add_products()]),
    ]
    signature = f"void multiply({_sums(plan, 'all')}, const Step &step, {_where(plan)})"
    return device("", signature, unrolled("slab", plan.warp_slabs, each))


def _store_accumulators(plan: StreamingPlan) -> Lines:
    lanes, load, element = plan.lanes, counter("load", plan.row_loads), counter("e", plan.lanes.elements)

    def each_sum(body: Lines) -> Lines:
        return unrolled("load", plan.row_loads, unrolled("e", lanes.elements, body))

    def store(piece: Index, held: Index) -> Lines:
        row, column = lanes.place(piece, element)
        at = (load * lanes.load_rows + row) * lanes.line_stride + column
        return each_sum([f"strip[{at}] = sums[{held}][load][e];"])

    if lanes.partial:
        exchange = [
            "const float low = sums[j][load][e], high = sums[j + by][load][e];",
            f"const float other = __shfl_xor_sync(0xffffffff, run & by ? low : high, by * {plan.layout.run_stride});",
            "sums[j][load][e] = (run & by ? high : low) + other;",
        ]
        halving = ["#pragma unroll", *block("for (int j = 0; j < by; j++)", each_sum(exchange))]
        body = [
            "/* Four lanes have a run each of the same four columns. They trade, so each has all of one column. */",
            f"const int run = {plan.layout.run_of(LANE)};",
            "#pragma unroll",
            *block("for (int by = 2; by > 0; by--)", halving),
            *store(Variable("run"), 0),
        ]
    else:
        body = unrolled("piece", lanes.pieces, store(Variable("piece"), Variable("piece")))
    return device("", f"void store_accumulators(float *strip, {_sums(plan, 'sums')}, unsigned lane)", body)


def _place(plan: StreamingPlan) -> Lines:
    """Blocks that run together have the same columns, and so share the weights in L2."""
    number, warp = Variable("blockIdx.x"), counter("warp", plan.warps)
    row_tiles = plan.dynamic_row_tiles if plan.row_tiles > 1 else 1
    return [
        thread_number(plan.threads),
        f"const int lane = thread % {WARP}, warp = thread / {WARP};",
        f"const Index m0 = {number % row_tiles * plan.block_rows}, n0 = {number // row_tiles * plan.block_columns};",
        f"const Index panel = {Variable('n0') // PANEL + warp // plan.depth_warps};",
        f"const Index start = {warp % plan.depth_warps * plan.warp_slabs};",
    ]


def _stream(plan: StreamingPlan) -> Lines:
    """With two buffers the loop has two steps, so that they change roles and no register is copied."""
    slabs, stride = plan.layout.slabs, plan.depth_warps * plan.warp_slabs

    def fetch(step: str, first: Index) -> str:
        return f"fetch({step}, b, panel, {_at(plan, first)});"

    def multiply(step: str) -> Lines:
        return [_LOADS_FIRST, f"multiply(sums, {step}, {_at(plan, _FIRST)});"]

    def turn(now: str, later: str) -> Lines:
        ahead = f"if (first + {stride} < {slabs}) {fetch(later, _FIRST + stride)}"
        return [ahead, *multiply(now), f"if ((first += {stride}) >= {slabs}) break;"]

    if plan.buffers > 1:
        before, head = ["Step even, odd;", fetch("even", Variable("start"))], "for (Index first = start;;)"
        step = [*turn("even", "odd"), *turn("odd", "even")]
    else:
        before, head = ["Step step;"], f"for (Index first = start; first < {slabs}; first += {stride})"
        step = [fetch("step", _FIRST), *multiply("step")]
    exists = less(counter("panel", plan.column_tiles * plan.across), plan.layout.panels)
    return [f"{_sums(plan, 'sums')} = {{}};", *guarded(exists, [*before, "#pragma unroll 1", *block(head, step)])]


def _finish(plan: StreamingPlan) -> Lines:
    """The warps' sums are added in order, so the result is the same on every run."""
    rows, place = min(plan.rows, plan.block_rows), Variable("place")
    row, column = counter("row", rows), counter("column", plan.block_columns)
    m, n = (
        counter("m", (plan.row_tiles - 1) * plan.block_rows + rows),
        counter("n", plan.column_tiles * plan.block_columns),
    )
    at = (column // PANEL * plan.depth_warps + Variable("part")) * plan.strip_size + row * plan.lanes.line_stride
    add = unrolled("part", plan.depth_warps, [f"values[0] += strips[{at + column % PANEL}];"])
    each = [
        f"const int row = {place // plan.block_columns}, column = {place % plan.block_columns};",
        "const Index batch = 0, m = m0 + row, n = n0 + column;",
        *guarded(plan.view.out.inside({"row": m, "column": n}), ["float values[1] = {};", *add, call_finish(plan)]),
    ]
    return [
        "float *strips = (float *)shared;",
        f"store_accumulators(strips + warp * {plan.strip_size}, sums, lane);",
        "__syncthreads();",
        *block(f"for (unsigned place = thread; place < {rows * plan.block_columns}; place += {plan.threads})", each),
    ]
