"""A contraction kernel's source: threads take tasks, tasks are cut into cache blocks, and blocks into tiles."""

from dataclasses import replace

from tunefarm.core.index import Index, Predicate, Variable, ceil_div, less, minimum
from tunefarm.core.schedule import Packing
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.caches import LINE_BYTES
from tunefarm.kernels.cpu.contraction.im2col_packing import for_windows
from tunefarm.kernels.cpu.contraction.narrow_packing import decode_block, pack_weights, prepare_left
from tunefarm.kernels.cpu.contraction.narrow_tile import DecodingTile
from tunefarm.kernels.cpu.contraction.packing import line_lister, packers, panel_packer
from tunefarm.kernels.cpu.contraction.plan import Plan, tile_counts
from tunefarm.kernels.cpu.contraction.task import (
    COLUMNS,
    DEPTH,
    K0,
    M0,
    M_BEGIN,
    M_END,
    N0,
    N_BEGIN,
    N_END,
    ROWS,
    declare_task,
    field,
    pointer_to,
    render_task,
)
from tunefarm.kernels.cpu.contraction.tile import M, N, Tile
from tunefarm.kernels.cpu.entry import MINIMUM, cpu_heading, cpu_source, render_entry, run_tasks, symbol_of
from tunefarm.kernels.cpu.vectors import Vectors
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, function


def render_contraction(plan: Plan) -> Source:
    vectors = Vectors(plan.isa)
    symbol = symbol_of(plan.workload)
    heights = range(plan.tile_rows, 0, -1) if plan.ranged_rows else tile_counts(plan.rows, plan.tile_rows)
    tiles = [
        (DecodingTile if plan.decodes_in_tiles else Tile)(plan, vectors, rows, columns)
        for rows in heights
        for columns in tile_counts(plan.columns, plan.tile_columns)
    ]
    packing = [
        Tile(plan, vectors, tile.rows, tile.columns, packs=True)
        for tile in tiles
        if plan.fused_packing and (tile.rows == plan.tile_rows or plan.edge_row_packs)
    ]
    functions = [line for packer in packers(plan, vectors) for line in for_windows(packer).render()]
    if weights := plan.weights:
        functions += decode_block(plan, weights, vectors) if plan.pack_right else prepare_left(plan, weights)
    sharing = {tile.columns: tile for tile in (*tiles, *packing) if tile.shares_finish}
    functions += [line for tile in sharing.values() for line in tile.render_finish()]
    functions += [line for tile in (*tiles, *packing) for line in tile.render()]
    if plan.lists_lines:
        functions += line_lister(plan, vectors)
    functions += [*_multiply_block(plan, tiles, packing), *_run_tasks(plan, vectors)]
    tasks, scratch_bytes = (
        plan.view.sizes["batch"] * plan.dynamic_row_parts * plan.column_parts,
        sum(plan.scratch_bytes.values()),
    )
    functions += render_entry(plan.workload, tasks, plan.threads, scratch_bytes)
    constant = Packing(f"{symbol}_pack", plan.packed_bytes) if plan.workload.constant else None
    functions += _pack_constant(plan, vectors, constant.symbol) if constant and not plan.workload.ranges else []
    heading = cpu_heading(plan.workload, plan.isa, plan.threads, plan.config, [str(plan.view)])
    lines = [*heading, *vectors.definitions(), *render_task(plan), *MINIMUM, *functions]
    splits = int(plan.config["split_rows"])
    cuts = plan.view.range_tiles((plan.tile_rows * splits, plan.block_rows * splits, plan.part_rows * splits))
    source = cpu_source(plan.workload, plan.isa, lines, plan.threads, scratch_bytes, cuts, constant)
    return (
        replace(source, packer=_render_packer(plan, constant.symbol)) if constant and plan.workload.ranges else source
    )


def _render_packer(plan: Plan, symbol: str) -> str:
    vectors = Vectors(plan.isa)
    functions = _pack_constant(plan, vectors, symbol)
    if plan.weights:
        return "\n".join([*vectors.definitions(), *functions])
    functions = [*panel_packer(plan, vectors).render(), *functions]
    return "\n".join([*vectors.definitions(), *render_task(plan), *MINIMUM, *functions])


def _choose_tile(plan: Plan, tiles: list[Tile]) -> Lines:
    """A tile that is larger than the last is taken if its far corner lies inside the output, or the range's block."""
    choice = []
    for number, tile in enumerate(tiles):
        fits = Predicate()
        if tile.rows > tiles[-1].rows and plan.ranged_rows:
            fits &= less(tile.rows - 1, Variable("height"))
        elif tile.rows > tiles[-1].rows:
            fits &= plan.view.out.inside({"row": M + (tile.rows - 1)})
        if tile.columns > tiles[-1].columns:
            fits &= plan.view.out.inside({"column": N + (tile.columns - 1)})
        choice.append(f"{'else ' if number else ''}{'' if fits.always else f'if ({fits}) '}{tile.name}(t, m, n);")
    return choice


def _multiply_block(plan: Plan, tiles: list[Tile], packing: list[Tile]) -> Lines:
    choice = _choose_tile(plan, tiles)
    if packing:
        first = M_BEGIN if plan.columns_outermost else M0
        choice = [*block(f"if (m == {first})", _choose_tile(plan, packing))[:-1], *block("} else", choice)]
    down = f"for (long m = {M0}; m < {M0 + ROWS}; m += {plan.tile_rows})"
    across, heights = f"for (long n = {N0}; n < {N0 + COLUMNS}; n += {plan.tile_columns})", []
    if plan.ranged_rows and plan.tile_rows > 1:
        heights = [
            "/* Tiles share the rows out evenly, so that none is left with too few to keep the FMAs busy. */",
            f"const long tiles = {(ROWS + (plan.tile_rows - 1)) // plan.tile_rows}, shorter = {ROWS} / tiles;",
            f"const long taller_end = {M0} + {ROWS} % tiles * (shorter + 1);",
        ]
        down = f"for (long m = {M0}, height; height = shorter + (m < taller_end), m < {M0 + ROWS}; m += height)"
    outer, inner = (across, down) if plan.config["sweep"] == "down" else (down, across)
    return function("", "static void multiply_block(struct task *t)", [*heights, *block(outer, block(inner, choice))])


def _over_blocks(at: Variable, begin: Index, end: Index, size: Index, count: Variable, body: Lines) -> Lines:
    head = f"for ({at} = {begin}; {less(at, end)}; {at} += {size})"
    return block(head, [f"{count} = {minimum(size, end - at)};", *body])


def _over_rows(plan: Plan, body: Lines) -> Lines:
    return _over_blocks(M0, M_BEGIN, M_END, Variable("block_rows") if plan.ranged_rows else plan.block_rows, ROWS, body)


def _over_columns(plan: Plan, body: Lines) -> Lines:
    return _over_blocks(N0, N_BEGIN, N_END, plan.block_columns, COLUMNS, body)


def _over_depth(plan: Plan, body: Lines) -> Lines:
    return _over_blocks(K0, 0, plan.depth, plan.block_depth, DEPTH, body)


def _blocks(plan: Plan) -> Lines:
    def ready(side: str, packs: bool) -> Lines:
        if side == plan.prepacked:
            return [] if plan.panelled else _packed_block(plan, f"arguments[{plan.workload.constant_place}]")
        return [f"pack_{side}(t);"] if packs else []

    left = ready("left", plan.pack_left) + (["prepare_left(t);"] if plan.decodes_in_tiles else [])
    right = ready("right", plan.pack_right and not plan.fused_packing) + _list_next_block(plan)
    if plan.columns_outermost:
        return _over_columns(plan, _over_depth(plan, [*right, *_over_rows(plan, [*left, "multiply_block(t);"])]))
    return _over_rows(plan, _over_depth(plan, [*left, *_over_columns(plan, [*right, "multiply_block(t);"])]))


def _list_next_block(plan: Plan) -> Lines:
    if not plan.config["prefetch_block"]:
        return []
    if plan.panelled:
        return _locate_next_panels(plan)
    if plan.prepacked == "right":
        size = plan.prepacked_block_bytes
        return [f"t->next_line = (const char *)t->packed_right + {size};", f"t->last_line = t->next_line + {size};"]
    next_n, next_k = N0 + plan.block_columns, K0 + plan.block_depth
    deeper, wider, lower = less(next_k, plan.depth), less(next_n, N_END), less(M0 + plan.block_rows, M_END)
    cases: list[tuple[Predicate, Index, Index]] = [(deeper, N0, next_k), (wider, next_n, 0)]
    if not plan.columns_outermost:
        cases = [(wider, next_n, K0), (deeper, N_BEGIN, next_k), (lower, N_BEGIN, 0)]
    lines = [f"if ({test}) list_lines(t, {pointer_to(plan.view.right)}, {n0}, {k0});" for test, n0, k0 in cases]
    return [lines[0], *(f"else {line}" for line in lines[1:]), f"else list_lines(t, next_matrix, {N_BEGIN}, 0);"]


def _locate_next_panels(plan: Plan) -> Lines:
    step, column = 4 * plan.panel_width, 4 * plan.panel_floats // plan.panel_width
    if plan.columns_outermost:
        stays, onward = less(K0 + plan.block_depth, plan.depth), plan.block_depth * step
        back, rows = plan.block_columns * column - K0 * step, M_END - M_BEGIN
    else:
        stays, onward = less(N0 + plan.block_columns, N_END), plan.block_columns * column
        back, rows = plan.block_depth * step - (N0 - N_BEGIN) * column, ROWS
    lines = 256 * plan.block_depth * step // LINE_BYTES
    return [f"t->next_block = {stays} ? {onward} : {back};", f"t->lines_a_row = {lines // rows};"]


def _matrix(vectors: Vectors, tensor: Accessor, place: int, batch: Index) -> Index:
    return Variable(f"({tensor.pointer_type})arguments[{place}]") + vectors.offset(tensor, "batch", batch)


def _run_tasks(plan: Plan, vectors: Vectors) -> Lines:
    setup = declare_task(plan.scratch_bytes)
    index, batch, places = Variable("index"), Variable("batch"), list(plan.view.tensors)
    row_parts, rows, part_rows = plan.dynamic_row_parts, plan.view.sizes["row"], Variable("part_rows")
    setup += ["t->sizes = sizes;"] if plan.workload.ranges else []
    if plan.ranged_rows:
        row_parts, blocks = Variable("row_parts"), (part_rows + (plan.block_rows - 1)) // plan.block_rows
        setup += [
            f"const long row_parts = {plan.dynamic_row_parts}, part_rows = {ceil_div(rows, row_parts)};",
            f"const long block_rows = {ceil_div(part_rows, blocks)};",
        ]
    own_batch = index // (row_parts * plan.column_parts)
    task = [f"const long batch = {own_batch};"] if plan.batch > 1 else []
    for place, tensor in enumerate(plan.view.tensors.values()):
        if tensor.name != plan.workload.constant:
            task.append(f"{pointer_to(tensor)} = {_matrix(vectors, tensor, place, batch)};")
    task += [f"t->batch = {own_batch};"] if plan.prepacked else []
    task += [_point_at_panels(plan, f"arguments[{plan.workload.constant_place}]")] if plan.panelled else []
    if plan.weights:
        matrix = Variable(f"(const unsigned char *)arguments[{plan.workload.constant_place}]")
        task.append(f"t->weights = {matrix + (batch if plan.batch > 1 else 0) * plan.weights.matrix_bytes};")
    part = part_rows if plan.ranged_rows else plan.part_rows
    task += [
        f"{M_BEGIN} = {index // plan.column_parts % row_parts * part};",
        f"{M_END} = {minimum(M_BEGIN + part, rows)};",
        *([f"if ({M_BEGIN} >= {M_END}) continue;"] if plan.ranged_rows else []),
        f"{N_BEGIN} = {index % plan.column_parts * plan.part_columns};",
        f"{N_END} = {minimum(N_BEGIN + plan.part_columns, plan.columns)};",
    ]
    if plan.lists_lines:
        right, following = plan.view.right, minimum(batch + 1, plan.view.sizes["batch"] - 1)
        task.append(
            f"{right.pointer_type}next_matrix = {_matrix(vectors, right, places.index(right.name), following)};"
        )
    body = [*setup, *block("for (long index = first; index < last; index++)", [*task, *_blocks(plan)])]
    return run_tasks(plan.workload, body)


def _point_at_panels(plan: Plan, constant: str) -> str:
    return f"t->packed_right = (float *){constant} + {field('batch') * plan.panelled_matrix_floats};"


def _packed_block(plan: Plan, constant: str) -> Lines:
    """Points the task at the current block of the packed constant, whose blocks lie in the order of their use."""
    at, first = (N0, N_BEGIN) if plan.prepacked == "right" else (M0, M_BEGIN)
    part, size = plan.prepacked_cuts
    across, deep, blocks = (at - first) // size, K0 // plan.block_depth, ceil_div(part, size)
    depth_first = plan.columns_outermost == (plan.prepacked == "right")
    within = across * plan.depth_blocks + deep if depth_first else deep * blocks + across
    place = (field("batch") * plan.prepacked_parts + first // part) * (blocks * plan.depth_blocks) + within
    return [f"t->packed_{plan.prepacked} = (float *){constant} + {place * (plan.prepacked_block_bytes // 4)};"]


def _pack_constant(plan: Plan, vectors: Vectors, symbol: str) -> Lines:
    if plan.weights:
        return pack_weights(plan, plan.weights, vectors, symbol)
    tensor, part = plan.view.tensors[plan.workload.constant], plan.prepacked_cuts[0]
    over, begin, end, extent = _over_rows, M_BEGIN, M_END, plan.rows
    if plan.prepacked == "right":
        over, begin, end, extent = _over_columns, N_BEGIN, N_END, plan.columns
    blocks = over(plan, _over_depth(plan, [*_packed_block(plan, "arguments[1]"), f"pack_{plan.prepacked}(t);"]))
    parts = block(
        f"for ({begin} = 0; {begin} < {extent}; {begin} += {part})",
        [f"{end} = {minimum(begin + part, extent)};", *blocks],
    )
    if plan.panelled:
        whole = f"{N0} = {K0} = 0, {COLUMNS} = {plan.columns}, {DEPTH} = {plan.depth};"
        parts = [whole, _point_at_panels(plan, "arguments[1]"), "pack_right(t);"]
    start = f"{pointer_to(tensor)} = {_matrix(vectors, tensor, 0, field('batch'))};"
    each = block(f"for (t->batch = 0; t->batch < {plan.batch}; t->batch++)", [start, *parts])
    comment = f"Arguments: {tensor.name}, and {plan.packed_bytes} bytes for its packed copy, aligned to 64."
    signature = f"int {symbol}(void *const *arguments, void *workspace)"
    return function(comment, signature, ["struct task task, *t = &task;", *each, "return 0;"])
