"""From sums to outputs: through shared memory into wide stores, by way of the epilogue or of a split's partial sums."""

import math

from tunefarm.core.operators.contraction.epilogue import GELU_STEPS, OPERAND_STEPS
from tunefarm.kernels.cuda.plan import STRIP_ROWS, WARP, Plan
from tunefarm.kernels.cuda.text import address, device, narrowed, pointer, unrolled, vector_at, widened
from tunefarm.kernels.text import C_TYPES, Lines, block
from tunefarm.kernels.view import Tensor

_PLACE = {"batch": "batch", "row": "m", "column": "n"}
_SLOPE = 2 * math.sqrt(2 / math.pi)
_ACTIVATIONS = {
    "relu": "x < 0.0f ? 0.0f : x",
    "gelu": f"0.5f * x * (1.0f + erff(x * {math.sqrt(0.5):.9g}f))",
    "gelu_tanh": f"__fdividef(x, 1.0f + __expf(x * ({-_SLOPE:.9g}f - {_SLOPE * 0.044715:.9g}f * x * x)))",
}


def finished_tensors(plan: Plan) -> list[Tensor]:
    return [tensor for name, tensor in plan.view.tensors.items() if name in (*OPERAND_STEPS, "out")]


def call_finish(plan: Plan) -> str:
    return f"finish(values, {', '.join(tensor.name for tensor in finished_tensors(plan))}, batch, m, n);"


def render_finish(plan: Plan) -> Lines:
    out, width, steps = plan.view.out, plan.out_width, plan.workload.epilogue
    item = C_TYPES[out.dtype]
    body = [
        f"const Vector<{item}, {width}> {tensor.name}_values = {vector_at(item, width, address(tensor, _PLACE))};"
        for tensor in finished_tensors(plan)[:-1]
    ]
    each = ["float x = values[v];"]
    for step in steps:
        if step.name in OPERAND_STEPS:
            each.append(f"x += {widened(out.dtype, f'{step.name}_values.item[v]')};")
        else:
            each.append(f"x *= {step.factor:#.9g}f;" if step.name == "scale" else f"x = {_ACTIVATIONS[step.name]};")
    body += [
        f"Vector<{item}, {width}> result;",
        *unrolled("v", width, [*each, f"result.item[v] = {narrowed(out.dtype, 'x')};"]),
    ]
    body.append(f"{vector_at(item, width, address(out, _PLACE), writable=True)} = result;")
    parameters = (
        f"const float *values, {', '.join(map(pointer, finished_tensors(plan)))}, Index batch, Index m, Index n"
    )
    return device(f"Finishes and stores {width} adjacent outputs.", f"void finish({parameters})", body)


def drain_strip(plan: Plan) -> Lines:
    """Each lane takes adjacent sums from the strip, so that a warp's stores fill whole sectors."""
    width, per_row = plan.out_width, plan.warp_columns // plan.out_width
    passes, start = STRIP_ROWS * per_row // WARP, f"strip + line * {plan.strip_stride} + at"
    body = [f"const int line = lane / {per_row} + pass * {WARP // per_row}, at = lane % {per_row} * {width};"]
    if per_row > WARP:
        body = [f"const int line = pass / {per_row // WARP}, at = lane + pass % {per_row // WARP} * {WARP};"]
    if width <= 4:
        read = f"read_four({start})" if width == 4 else vector_at("float", width, start)
        body += [
            f"const Vector<float, {width}> read = {read};",
            "const float *values = read.item;",
        ]
    else:
        body += [
            "const int turn = lane / 4 % 2; /* Half the lanes start with their second chunk, to use other banks. */",
            f"const Vector<float, 4> one = read_four({start} + turn * 4);",
            f"const Vector<float, 4> other = read_four({start} + 4 - turn * 4);",
            "float values[8];",
            *unrolled(
                "v",
                4,
                [
                    "values[v] = turn ? other.item[v] : one.item[v];",
                    "values[v + 4] = turn ? one.item[v] : other.item[v];",
                ],
            ),
        ]
    body.append(f"const Index m = m0 + row + i * {STRIP_ROWS} + line, n = n0 + column + at;")
    store = _store_partial(plan) if plan.splits > 1 else [call_finish(plan)]
    tests = [f"m < {plan.rows}"] * bool(plan.rows % plan.block_rows)
    tests += [f"n < {plan.columns}"] * bool(plan.columns % plan.block_columns)
    body += block(f"if ({' && '.join(tests)})", store) if tests else store
    long = passes > 8 or any(step.name in GELU_STEPS for step in plan.workload.epilogue)
    return [f"#pragma unroll {1 if long else passes}", *block(f"for (int pass = 0; pass < {passes}; pass++)", body)]


def _partial(plan: Plan, writable: bool = False) -> str:
    """Partial sums lie by split, then by each half of a group of eight, so that a warp uses adjacent chunks."""
    width = min(4, plan.out_width)
    planes, groups = plan.out_width // width, plan.outputs // plan.out_width
    place = f"workspace + ((split * {planes} + half) * {groups} + group) * {width}"
    return vector_at("float", width, place, writable=writable)


def _store_partial(plan: Plan) -> Lines:
    width = min(4, plan.out_width)
    values = ", ".join(f"values[half * {width} + {v}]" for v in range(width))
    return [
        f"const Index group = ((batch * {plan.rows} + m) * {plan.columns} + n) / {plan.out_width};",
        *unrolled("half", plan.out_width // width, [f"{_partial(plan, writable=True)} = {{{{{values}}}}};"]),
    ]


def add_partials(plan: Plan, threads: int) -> Lines:
    """The second kernel's body. Splits are added in order, so the result is the same on every run."""
    width, per_row = min(4, plan.out_width), plan.columns // plan.out_width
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
        f"const Index line = group / {per_row}, batch = line / {plan.rows}, m = line % {plan.rows};",
        f"const Index n = group % {per_row} * {plan.out_width};",
        call_finish(plan),
    ]
