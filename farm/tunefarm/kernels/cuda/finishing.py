"""From sums to outputs: through shared memory into wide stores, by way of the epilogue or of split-K's partial sums."""

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Variable
from tunefarm.kernels.accessor import strided
from tunefarm.kernels.cuda.access import V, element, printer, read, write
from tunefarm.kernels.cuda.plan import STRIP_ROWS, WARP, Plan
from tunefarm.kernels.cuda.text import device, pointer, unrolled, vector_at
from tunefarm.kernels.text import Lines, bare, block, guarded

_BATCH, _M, _N, _GROUP = map(Variable, ("batch", "m", "n", "group"))
_PLACE = {"batch": _BATCH, "row": _M, "column": _N}


def call_finish(plan: Plan) -> str:
    return f"finish(values, {', '.join(tensor.name for tensor in plan.finished)}, batch, m, n);"


def render_finish(plan: Plan) -> Lines:
    (*added, out), width = plan.finished, plan.out_width
    operands = {tensor.name: element(tensor) for tensor in added}
    steps = [f"x = {bare(printer(step.tree, 'x', operands))};" for step in plan.workload.epilogue]
    body = [line for tensor in added for line in read(tensor, width, _PLACE)]
    body += write(out, width, _PLACE, [f"float x = values[{V}];", *steps], "x")
    parameters = f"const float *values, {', '.join(map(pointer, plan.finished))}, Index batch, Index m, Index n"
    return device(f"Finishes and stores {width} adjacent outputs.", f"void finish({parameters})", body)


def store_strip(plan: Plan) -> Lines:
    """Each lane takes adjacent sums from the strip, so that a warp's stores fill whole sectors."""
    width, per_row, lane, turn = plan.out_width, plan.warp_columns // plan.out_width, Variable("lane"), Variable("pass")
    passes, start = STRIP_ROWS * per_row // WARP, f"strip + line * {plan.strip_stride} + at"
    if per_row > WARP:
        line, at = turn // (per_row // WARP), lane + turn % (per_row // WARP) * WARP
    else:
        line, at = lane // per_row + turn * (WARP // per_row), lane % per_row * width
    body = [f"const int line = {line}, at = {at};"]
    if width <= 4:
        sums = f"read_four({start})" if width == 4 else vector_at("float", width, start)
        body += [f"const Vector<float, {width}> read = {sums};", "const float *values = read.item;"]
    else:
        both = [
            "values[v] = turn ? other.item[v] : one.item[v];",
            "values[v + 4] = turn ? one.item[v] : other.item[v];",
        ]
        body += [
            "const int turn = lane / 4 % 2; /* Half the lanes start with their second chunk, to use other banks. */",
            f"const Vector<float, 4> one = read_four({start} + turn * 4);",
            f"const Vector<float, 4> other = read_four({start} + 4 - turn * 4);",
            "float values[8];",
            *unrolled("v", 4, both),
        ]
    body.append(f"const Index m = m0 + row + i * {STRIP_ROWS} + line, n = n0 + column + at;")
    m = Variable("m", high=plan.row_tiles * plan.block_rows - 1)
    n = Variable("n", high=plan.column_tiles * plan.block_columns - 1)
    store = _store_partial(plan) if plan.splits > 1 else [call_finish(plan)]
    body += guarded(plan.view.out.inside({"row": m, "column": n}), store)
    long = passes > 8 or plan.workload.has_transcendental
    return [f"#pragma unroll {1 if long else passes}", *block(f"for (int pass = 0; pass < {passes}; pass++)", body)]


def _partial(plan: Plan, writable: bool = False) -> str:
    """Partial sums lie by split, then by each half of a group of eight, so that a warp uses adjacent chunks."""
    width, groups = min(4, plan.out_width), plan.outputs // plan.out_width
    axes = {"split": (plan.splits, plan.outputs), "half": (plan.out_width // width, groups * width)}
    partials = strided("workspace", FLOAT32, {**axes, "group": (groups, width)})
    place = {axis: Variable(axis) for axis in partials.extents}
    return vector_at("float", width, partials.address(place), writable=writable)


def _store_partial(plan: Plan) -> Lines:
    width = min(4, plan.out_width)
    values = ", ".join(f"values[{Variable('half') * width + v}]" for v in range(width))
    return [
        f"const Index group = {((_BATCH * plan.rows + _M) * plan.columns + _N) // plan.out_width};",
        *unrolled("half", plan.out_width // width, [f"{_partial(plan, writable=True)} = {{{{{values}}}}};"]),
    ]


def add_partials(plan: Plan, threads: int) -> Lines:
    """The second kernel's body. Splits are added in order, so the result is the same on every run."""
    width, per_row, line = min(4, plan.out_width), plan.columns // plan.out_width, Variable("line")
    add = [f"const Vector<float, {width}> part = {_partial(plan)};"]
    add += unrolled("v", width, [f"values[half * {width} + v] += part.item[v];"])
    return [
        f"const Index group = (Index)blockIdx.x * {threads} + threadIdx.x;",
        f"if (group >= {plan.outputs // plan.out_width}) return;",
        f"float values[{plan.out_width}] = {{}};",
        "#pragma unroll 4",
        *block(
            f"for (Index split = 0; split < {plan.splits}; split++)", unrolled("half", plan.out_width // width, add)
        ),
        f"const Index line = {_GROUP // per_row}, batch = {line // plan.rows}, m = {line % plan.rows};",
        f"const Index n = {_GROUP % per_row * plan.out_width};",
        call_finish(plan),
    ]
