"""A contraction kernel's source: a block steps through the reduction, fetching a tile while it multiplies one."""

from tunefarm.core.index import Index, Variable, ceil_div, largest, less, minimum
from tunefarm.core.schedule import Entrypoint, Launch
from tunefarm.core.sizes import BATCH
from tunefarm.kernels.cuda.contraction.copying import render_copying, staging_registers
from tunefarm.kernels.cuda.contraction.epilogue import add_partials, render_finishing, store_outputs
from tunefarm.kernels.cuda.contraction.plan import Plan, ProductPlan
from tunefarm.kernels.cuda.entry import assemble, kernel, size_arguments, symbol_of, variant_of
from tunefarm.kernels.cuda.packing import Packer, plain_packer
from tunefarm.kernels.cuda.text import WARP, device, pointer, thread_number, unrolled
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, guarded, struct

_REDUCTION_THREADS = 128


def render_contraction(plan: Plan) -> Source:
    packer = plain_packer(plan.workload) if plan.workload.constant else Packer()
    return render_tiled(plan, render_copying(plan, plan.right), staging_registers(plan.right, "next_right"), packer)


def render_tiled(plan: Plan, right_copying: Lines, next_right: str, packer: Packer) -> Source:
    """`right_copying` defines `fetch_right` and `stage_right`, and `next_right` declares what passes between them."""
    symbol = symbol_of(plan.workload)
    steps = [Launch(f"{symbol}_multiply", (plan.blocks, 1, 1), (plan.threads, 1, 1), plan.shared_bytes)]
    kernels, grids = (
        _kernel(plan, steps[0], _multiply(plan, next_right)),
        [plan.dynamic_blocks],
    )
    if plan.splits > 1:
        grids.append(ceil_div(plan.dynamic_outputs // plan.out_width, _REDUCTION_THREADS))
        steps.append(Launch(f"{symbol}_add", (largest(grids[1]), 1, 1), (_REDUCTION_THREADS, 1, 1), 0))
        kernels += _kernel(plan, steps[1], add_partials(plan, _REDUCTION_THREADS))
    requires = (f"sm_{plan.sm}",)
    entrypoint = Entrypoint(symbol, plan.workspace_bytes, requires, tuple(steps), plan.alignments, packer.packing)
    helpers = [*render_copying(plan, plan.left), *right_copying]
    helpers += [*plan.engine.render(), *_render_fragments(plan), *render_finishing(plan)]
    tiles = {BATCH: (plan.block_batch,)} | plan.view.range_tiles((plan.slot_rows, plan.slot_rows * plan.group))
    variant = variant_of(plan.workload, steps, grids, tiles, plan.dynamic_workspace_bytes)
    return assemble(plan.workload, plan.config, entrypoint, helpers, kernels, variant, [str(plan.view)], packer.source)


def _kernel(plan: Plan, launch: Launch, body: Lines) -> Lines:
    workspace = ["float *__restrict__ workspace"] if plan.workspace_bytes else []
    return kernel(launch, [*product_parameters(plan), *workspace], body)


def product_parameters(plan: ProductPlan) -> list[str]:
    # Loads through a restrict pointer may cross a barrier, so the operands' are plain.
    parameters = [
        pointer(one, "" if name in ("a", "b") else "__restrict__ ") for name, one in plan.view.tensors.items()
    ]
    return [*parameters, *size_arguments(plan.workload)]


def _place(plan: Plan) -> Lines:
    """Blocks that run together cover `group_rows` rows of tiles, and so share operands in L2."""
    tiles, group = plan.dynamic_row_tiles * plan.column_tiles, plan.group * plan.column_tiles
    number, tile, warp = Variable("blockIdx.x"), Variable("tile"), Variable("warp", high=plan.warps - 1)
    split = Variable("split") if plan.splits > 1 else 0
    column = (warp % plan.across if plan.block_batch == 1 else Variable("band")) * plan.warp_columns
    first, rows, last_group = tile // group * plan.group, Variable("group_rows"), []
    if plan.group == 1 or isinstance(plan.dynamic_row_tiles, int):
        down, across = tile % plan.group, tile % group // plan.group
    else:  # A range's last group may be short.
        last_group = [f"const unsigned group_rows = {minimum(plan.dynamic_row_tiles - first, plan.group)};"]
        down, across = tile % group % rows, tile % group // rows
    return [
        f"const unsigned tile = {number % tiles};",
        f"const Index batch0 = {number // (tiles * plan.splits) * plan.block_batch};",
        *([f"const Index split = {number // tiles % plan.splits};"] if plan.splits > 1 else []),
        *last_group,
        f"const Index m0 = (Index)({first + down}) * {plan.block_rows};",
        f"const Index n0 = (Index)({across}) * {plan.block_columns};",
        f"const Index k0 = {split * (plan.steps * plan.block_depth)};",
        thread_number(plan.threads),
        f"const int lane = thread % {WARP}, warp = thread / {WARP};",
        f"const int band = {warp // plan.across % plan.bands}, part = {warp // (plan.across * plan.bands)};",
        f"const int row = band * {plan.warp_rows}, column = {column}, depth = part * {plan.warp_depth};",
    ]


def _render_fragments(plan: Plan) -> Lines:
    engine, item = plan.engine, plan.dtype.c_type
    fields = [f"Fragment left[{engine.row_pieces}], right[{engine.column_pieces}];"]
    body = [
        "Fragments fragments;",
        "load_left(fragments.left, tiles, row, depth, k, lane);",
        f"load_right(fragments.right, tiles + {plan.right_offset}, column, depth, k, lane);",
        "return fragments;",
    ]
    signature = f"Fragments load_slice(const {item} *tiles, int row, int column, int depth, int k, int lane)"
    return [*struct("Fragments", fields), *device("", signature, body)]


def _multiply(plan: Plan, next_right: str) -> Lines:
    """A tensor-core engine loads each slice's fragments before it multiplies the last, across the barrier too."""
    engine, item, items = plan.engine, plan.dtype.c_type, plan.stage_bytes // plan.dtype.item_bytes

    def fetch(step: Index) -> Lines:
        depth = Variable("k0") + step * plan.block_depth
        return [
            f"fetch_{one.name}(next_{one.name}, {one.tensor.name}, batch0, {first}, {depth}{plan.size_parameters[1]});"
            for one, first in ((plan.left, "m0"), (plan.right, "n0"))
        ]

    def stage(step: Index) -> Lines:
        """The fetch is ahead of the barrier, or the compiler would sink its loads in among the arithmetic."""
        return [
            "stage_left(tiles, next_left);",
            f"stage_right(tiles + {plan.right_offset}, next_right);",
            *(guarded(less(step + 1, plan.steps), fetch(step + 1)) if plan.steps > 1 else []),
            "__syncthreads();",
        ]

    def load(name: str, k: Index) -> str:
        return f"Fragments {name} = load_slice(tiles, row, column, depth, {k}, lane);"

    multiply, k = "multiply(sums, now.left, now.right);", Variable("k")
    if engine.pipelined:
        first, last = [load("now", 0)], [multiply]
        across = [load("next", 0), multiply, "now = next;"]
        each = [load("next", k + engine.slice_depth), multiply, "now = next;"]
        slices = unrolled("k", plan.warp_depth - engine.slice_depth, each, engine.slice_depth)
    else:
        first = last = across = []
        slices = unrolled("k", plan.warp_depth, [load("now", k), multiply], engine.slice_depth)
    turn = f"tiles = ({item} *)shared + (int)(step & 1) * {items};" if plan.buffers == 2 else "__syncthreads();"
    step = [*slices, f"if (step == {plan.steps}) break;", turn, *stage(Variable("step")), *across]
    return [
        "extern __shared__ __align__(128) char shared[];",
        *_place(plan),
        "",
        f"float sums{engine.sums_shape} = {{}};",
        f"{item} *tiles = ({item} *)shared;",
        f"{staging_registers(plan.left, 'next_left')};",
        f"{next_right};",
        *fetch(0),
        *stage(0),
        *first,
        "#pragma unroll 1",
        *block("for (Index step = 1;; step++)", step),
        *last,
        "",
        "float *strip = (float *)shared;",
        *store_outputs(plan, "sums", Variable("part"), Variable("band"), Variable("column") if plan.across > 1 else 0),
    ]
