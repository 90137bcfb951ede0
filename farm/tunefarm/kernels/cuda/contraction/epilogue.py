"""A contraction's epilogue, from the sums in a strip to wide stores, and the reduction of split-K's partial sums."""

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Index, Predicate, Variable, ceil_div, less, minimum, next_power_of_two
from tunefarm.kernels.accessor import strided
from tunefarm.kernels.cuda.access import V, element, printer, read, read_unaligned, write
from tunefarm.kernels.cuda.contraction.engines.base import PIECE_ROWS
from tunefarm.kernels.cuda.contraction.plan import Plan, ProductPlan
from tunefarm.kernels.cuda.contraction.strips import read_shifted_sums, read_sums, render_strips, row_of_line
from tunefarm.kernels.cuda.text import device, pointer, thread_mapping, unrolled, vector_at
from tunefarm.kernels.text import Lines, bare, block, guarded

_BATCH, _M, _N, _GROUP, _AT = map(Variable, ("batch", "m", "n", "group", "at"))
_PLACE = {"batch": _BATCH, "row": _M, "column": _N}
_MAX_UNROLLED_PASSES = 8


def call_finish(plan: ProductPlan, name: str = "finish") -> str:
    return (
        f"{name}(values, {', '.join(tensor.name for tensor in plan.finished)}, batch, m, n{plan.size_parameters[1]});"
    )


def render_finishing(plan: Plan) -> Lines:
    lines = [*render_strips(plan), *render_finish(plan, "finish", plan.out_width, unaligned=plan.out_unaligned)]
    return [*lines, *render_finish(plan, "finish_one", 1)] if plan.out_unaligned else lines


def render_finish(plan: ProductPlan, name: str, width: int, *, unaligned: bool = False) -> Lines:
    *added, out = plan.finished
    operands = {tensor.name: element(tensor) for tensor in added}
    steps = [f"x = {bare(printer(step.tree, 'x', operands))};" for step in plan.workload.epilogue]
    reader = read_unaligned if unaligned else read
    body = [line for tensor in added for line in reader(tensor, width, _PLACE)]
    body += write(out, width, _PLACE, [f"float x = values[{V}];", *steps], "x")
    parameters = f"const float *values, {', '.join(map(pointer, plan.finished))}, Index batch, Index m, Index n"
    parameters += plan.size_parameters[0]
    what = "one output" if width == 1 else f"{width} adjacent outputs"
    return device(f"Finishes and stores {what}.", f"void {name}({parameters})", body)


def store_outputs(plan: Plan, sums: str, part: Index, band: Index, column: Index) -> Lines:
    """Stores the block's tile at `batch0`, `m0` and `n0`. The arguments say where this warp's sums lie in it."""
    strip = Variable("strip") + part * plan.strip_size
    store = f"store_accumulators({strip}, {sums}[i], {band * PIECE_ROWS}, {column}, lane);"
    rows = _store_unaligned_rows(plan) if plan.out_unaligned else _store_rows(plan)
    return unrolled("i", plan.engine.row_pieces, ["__syncthreads();", store, "__syncthreads();", *rows])


def _each_place(plan: Plan, per_line: int, body: Lines) -> Lines:
    """Shares the strip's lines out among the threads, `per_line` to each, and skips rows that do not exist."""
    per_line, lines = next_power_of_two(per_line), plan.bands * PIECE_ROWS
    passes, line = ceil_div(lines * per_line, plan.threads), Variable("line", high=lines - 1)
    thread: Index = Variable("thread", high=plan.threads - 1)
    if per_line == plan.out_width == 4:
        # Eight threads read two lines at once, which use different banks only if they lie two apart.
        thread = thread // 16 * 16 + thread // 4 % 2 * 8 + thread // 8 % 2 * 4 + thread % 4
    own = thread_mapping(thread, Variable("pass", high=passes - 1), plan.threads, per_line)
    row = Variable("r", high=plan.block_rows - 1)
    inside = plan.view.out.inside(
        {
            "batch": Variable("batch", high=ceil_div(plan.batch, plan.block_batch) * plan.block_batch - 1),
            "row": Variable("m", high=plan.row_tiles * plan.slot_rows - 1),
        }
    )
    if lines * per_line % plan.threads:
        inside &= less(Variable("line"), lines)
    each = [
        f"const int line = {own[0]}, place = {own[1]};",
        f"const int r = {row_of_line(plan, Variable('i', high=plan.engine.row_pieces - 1), line)};",
        f"const Index batch = {Variable('batch0') + row // plan.slot_rows}, m = m0 + {row % plan.slot_rows};",
        *guarded(inside, body),
    ]
    rolled = passes > _MAX_UNROLLED_PASSES or plan.workload.has_transcendental
    return [f"#pragma unroll {1 if rolled else passes}", *block(f"for (int pass = 0; pass < {passes}; pass++)", each)]


def _store_rows(plan: Plan) -> Lines:
    """Each thread takes adjacent sums, so that a warp's stores fill whole sectors."""
    width, per_line = plan.out_width, plan.slot_columns // plan.out_width
    inside = plan.view.out.inside({"column": Variable("n", high=plan.column_tiles * plan.slot_columns - 1)})
    if per_line < next_power_of_two(per_line):
        inside &= less(Variable("place"), per_line)
    diagonal = Variable("r", high=plan.block_rows - 1) % plan.warp_rows // plan.slot_rows * plan.slot_columns
    store = _store_partial(plan) if plan.splits > 1 else [call_finish(plan)]
    body = [f"const int at = place * {width};", "const Index n = n0 + at;"]
    return _each_place(plan, per_line, body + guarded(inside, read_sums(plan, width, diagonal + _AT) + store))


def _store_unaligned_rows(plan: Plan) -> Lines:
    """Wide stores fill each row from its first aligned address. Then eight threads take each of its two ends."""
    width, out = plan.out_width, plan.view.out
    start = out.address({**_PLACE, "column": Variable("n0")})
    bounds = [
        f"const int columns = {minimum(plan.columns - Variable('n0'), plan.block_columns)};",
        f"const int head = -(unsigned long long)({start}) / {out.item_bytes} % {width};",
    ]

    def part(per_line: int, at: str, inside: Predicate, store: Lines) -> Lines:
        return _each_place(
            plan, per_line, [*bounds, f"const int at = {at};", "const Index n = n0 + at;", *guarded(inside, store)]
        )

    columns, one = Variable("columns"), [*read_sums(plan, 1, _AT), call_finish(plan, "finish_one")]
    wide = [*read_shifted_sums(plan, width, _AT), call_finish(plan)]
    return [
        *part(max(8, plan.block_columns // width), f"head + place * {width}", less(_AT + (width - 1), columns), wide),
        *part(8, "place", less(_AT, Variable("head")) & less(_AT, columns), one),
        *part(8, f"head + (columns - head) / {width} * {width} + place", less(_AT, columns), one),
    ]


def _partial(plan: Plan, writable: bool = False) -> str:
    """Partial sums lie by split, then by each half of a group of eight, so that a warp uses adjacent chunks."""
    width, groups = min(4, plan.out_width), plan.dynamic_outputs // plan.out_width
    axes = {"split": (plan.splits, plan.dynamic_outputs), "half": (plan.out_width // width, groups * width)}
    partials = strided("workspace", FLOAT32, {**axes, "group": (groups, width)})
    place = {axis: Variable(axis) for axis in partials.extents}
    return vector_at("float", width, partials.address(place), writable=writable)


def _store_partial(plan: Plan) -> Lines:
    width = min(4, plan.out_width)
    values = ", ".join(f"values[{Variable('half') * width + v}]" for v in range(width))
    return [
        f"const Index group = {((_BATCH * plan.view.sizes['row'] + _M) * plan.columns + _N) // plan.out_width};",
        *unrolled("half", plan.out_width // width, [f"{_partial(plan, writable=True)} = {{{{{values}}}}};"]),
    ]


def add_partials(plan: Plan, threads: int) -> Lines:
    """The second kernel's body. Splits are added in order, so the result is the same on every run."""
    width, per_row, line = min(4, plan.out_width), plan.columns // plan.out_width, Variable("line")
    rows = plan.view.sizes["row"]
    add = [f"const Vector<float, {width}> part = {_partial(plan)};"]
    add += unrolled("v", width, [f"values[half * {width} + v] += part.item[v];"])
    return [
        f"const Index group = (Index)blockIdx.x * {threads} + threadIdx.x;",
        f"if (group >= {plan.dynamic_outputs // plan.out_width}) return;",
        f"float values[{plan.out_width}] = {{}};",
        "#pragma unroll 4",
        *block(
            f"for (Index split = 0; split < {plan.splits}; split++)", unrolled("half", plan.out_width // width, add)
        ),
        f"const Index line = {_GROUP // per_row}, batch = {line // rows}, m = {line % rows};",
        f"const Index n = {_GROUP % per_row * plan.out_width};",
        call_finish(plan),
    ]
