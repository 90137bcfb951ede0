"""A contraction kernel's source: a block steps through the reduction, fetching a tile while it multiplies one."""

import math

from tunefarm.core.index import Variable, ceil_div, total
from tunefarm.core.schedule import Entrypoint, Launch, Packing
from tunefarm.core.workload import Argument
from tunefarm.kernels.cuda.copying import held, render_copying, thread_number
from tunefarm.kernels.cuda.engines import render_engine, sums_in_a_strip
from tunefarm.kernels.cuda.entry import assemble, kernel, symbol_of
from tunefarm.kernels.cuda.finishing import add_partials, render_finish, store_strip
from tunefarm.kernels.cuda.plan import STRIP_ROWS, WARP, Plan
from tunefarm.kernels.cuda.text import pointer, unrolled
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block

_ADDING_THREADS = 128


def render_contraction(plan: Plan) -> Source:
    symbol = symbol_of(plan.workload)
    steps = [Launch(f"{symbol}_multiply", (plan.blocks, 1, 1), (plan.threads, 1, 1), plan.shared_bytes)]
    kernels = _kernel(plan, steps[0], _multiply(plan))
    if plan.splits > 1:
        blocks = ceil_div(plan.outputs // plan.out_width, _ADDING_THREADS)
        steps.append(Launch(f"{symbol}_add", (blocks, 1, 1), (_ADDING_THREADS, 1, 1), 0))
        kernels += _kernel(plan, steps[1], add_partials(plan, _ADDING_THREADS))
    packing = None
    if name := plan.workload.constant:
        constant = plan.workload.arguments["ab".index(name)]
        blocks = ceil_div(math.prod(constant.shape), _ADDING_THREADS)
        launch = Launch(f"{symbol}_copy", (blocks, 1, 1), (_ADDING_THREADS, 1, 1), 0)
        packing, item = Packing(f"{symbol}_pack", constant.size_bytes, launch), constant.dtype.c_type
        kernels += kernel(launch, [f"const {item} *{name}", f"{item} *packed"], _pack(constant))
    entrypoint = Entrypoint(symbol, plan.workspace_bytes, (f"sm_{plan.sm}",), tuple(steps), plan.alignments, packing)
    helpers = [*render_copying(plan, plan.left), *render_copying(plan, plan.right)]
    helpers += [*render_engine(plan), *render_finish(plan)]
    return assemble(plan.workload, plan.config, entrypoint, helpers, kernels, [str(plan.view)])


def _kernel(plan: Plan, launch: Launch, body: Lines) -> Lines:
    # Loads through a restrict pointer may cross a barrier, so the operands' are plain.
    parameters = [
        pointer(one, "" if name in ("a", "b") else "__restrict__ ") for name, one in plan.view.tensors.items()
    ]
    return kernel(launch, [*parameters, *(["float *__restrict__ workspace"] if plan.workspace_bytes else [])], body)


def _pack(constant: Argument) -> Lines:
    """Each thread moves one element. This runs once for a weight, so it is plain."""
    order, shape = constant.pack_order or (), constant.shape
    i, count = Variable("i"), math.prod(shape)
    source = total(
        *(
            i // math.prod(shape[axis + 1 :]) % shape[axis] * math.prod(shape[inner] for inner in order[place + 1 :])
            for place, axis in enumerate(order)
        )
    )
    return [
        f"const Index i = (Index)blockIdx.x * {_ADDING_THREADS} + threadIdx.x;",
        f"if (i < {count}) packed[i] = {constant.name}[{source}];",
    ]


def _place(plan: Plan) -> Lines:
    """Blocks that run together cover `group_rows` rows of tiles, and so share operands in L2."""
    tiles, band = plan.row_tiles * plan.column_tiles, plan.group * plan.column_tiles
    number, tile, warp = Variable("blockIdx.x"), Variable("tile"), Variable("warp")
    split, across = Variable("split") if plan.splits > 1 else 0, plan.block_columns // plan.warp_columns
    return [
        f"const unsigned tile = {number % tiles};",
        f"const Index batch = {number // (tiles * plan.splits)};",
        *([f"const Index split = {number // tiles % plan.splits};"] if plan.splits > 1 else []),
        f"const Index m0 = (Index)({tile // band * plan.group + tile % plan.group}) * {plan.block_rows};",
        f"const Index n0 = (Index)({tile % band // plan.group}) * {plan.block_columns};",
        f"const Index k0 = {split * (plan.steps * plan.block_depth)};",
        thread_number(plan),
        f"const int lane = thread % {WARP}, warp = thread / {WARP};",
        f"const int row = {warp // across * plan.warp_rows}, column = {warp % across * plan.warp_columns};",
    ]


def _multiply(plan: Plan) -> Lines:
    item, strips = plan.dtype.c_type, plan.warp_rows // STRIP_ROWS

    def fetch(depth: str) -> Lines:
        sides = ((plan.left, "m0"), (plan.right, "n0"))
        return [
            f"fetch_{one.name}(next_{one.name}, {one.tensor.name}, batch, {first}, {depth});" for one, first in sides
        ]

    stage = f"shared + (int)(step & 1) * {plan.stage_bytes}" if plan.buffers == 2 else "shared"
    step = [
        f"{item} *left = ({item} *)({stage}), *right = left + {plan.left.size_bytes // plan.dtype.item_bytes};",
        "stage_left(left, next_left);",
        "stage_right(right, next_right);",
        "/* Ahead of the barrier, or the compiler would sink these loads in among the arithmetic. */",
        *block(f"if (step + 1 < {plan.steps})", fetch(f"k0 + (step + 1) * {plan.block_depth}")),
        "__syncthreads();",
        "multiply(sums, left, right, row, column, lane);",
        *(["__syncthreads();"] if plan.buffers == 1 else []),
    ]
    return [
        "extern __shared__ __align__(128) char shared[];",
        *_place(plan),
        "",
        f"float sums[{strips}][{sums_in_a_strip(plan)}] = {{}};",
        f"{held(plan.left, 'next_left')};",
        f"{held(plan.right, 'next_right')};",
        *fetch("k0"),
        "#pragma unroll 1",
        *block(f"for (Index step = 0; step < {plan.steps}; step++)", step),
        *(["__syncthreads(); /* The strips take the tiles' place. */"] if plan.buffers == 2 else []),
        "",
        f"float *strip = (float *)shared + warp * {STRIP_ROWS * plan.strip_stride};",
        *unrolled(
            "i",
            strips,
            ["store_accumulators(strip, sums[i], lane);", "__syncwarp();", *store_strip(plan), "__syncwarp();"],
        ),
    ]
