"""A contraction kernel's source: threads take tasks, tasks are cut into cache blocks, and blocks into tiles."""

from tunefarm.core.schedule import Entrypoint, Packing
from tunefarm.core.sizes import ceil_div
from tunefarm.kernels.cpu.entry import LEAST, RUN_TASKS, cpu_heading, render_entry, symbol_of
from tunefarm.kernels.cpu.packing import line_lister, packers
from tunefarm.kernels.cpu.plan import Plan
from tunefarm.kernels.cpu.tile import Tile
from tunefarm.kernels.cpu.vectors import Vectors
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import C_TYPES, Lines, block, function, plus


def render_contraction(plan: Plan) -> Source:
    vectors = Vectors(plan.isa)
    symbol = symbol_of(plan.workload)
    tiles = [
        Tile(plan, vectors, rows, columns)
        for rows in _tile_sizes(plan.rows, plan.tile_rows)
        for columns in _tile_sizes(plan.columns, plan.tile_columns)
    ]
    packing = [
        Tile(plan, vectors, tile.rows, tile.columns, packs=True)
        for tile in tiles
        if plan.fused_packing and (tile.rows == plan.tile_rows or plan.edge_row_packs)
    ]
    functions = [line for packer in packers(plan, vectors) for line in packer.render()]
    functions += [line for tile in (*tiles, *packing) for line in tile.render()]
    if plan.lists_lines:
        functions += line_lister(plan, vectors)
    functions += [*_multiply_block(plan, tiles, packing), *_run_tasks(plan, vectors)]
    functions += render_entry(plan.workload, plan.tasks, plan.threads, plan.workspace_bytes)
    constant = Packing(f"{symbol}_pack", plan.packed_bytes) if plan.prepacked else None
    functions += _pack_constant(plan, vectors, constant.symbol) if constant else []
    heading = cpu_heading(plan.workload, plan.isa, plan.threads, plan.config, [str(plan.view)])
    text = "\n".join([*heading, *vectors.definitions(), *_task(plan), *functions])
    return Source(text, Entrypoint(symbol, plan.workspace_bytes, plan.isa.requires, packing=constant), plan.threads)


def _tile_sizes(extent: int, tile: int) -> list[int]:
    return [size for size in (tile if extent >= tile else 0, extent % tile) if size]


def _pointer_type(name: str, dtype: str) -> str:
    return f"{'' if name == 'out' else 'const '}{C_TYPES[dtype]} *"


def _scratch_type(name: str) -> str:
    return "const char **" if name == "lines" else "float *"


def _task(plan: Plan) -> Lines:
    fields = [f"{_pointer_type(name, tensor.dtype)}{name};" for name, tensor in plan.view.tensors.items()]
    fields += [f"{_scratch_type(name)}{name};" for name in plan.scratch_bytes]
    fields += [f"float *packed_{plan.prepacked};", "long batch;"] if plan.prepacked else []
    fields += [f"{plan.line_type}next_line;", f"{plan.line_type}last_line;"] if plan.config["prefetch_block"] else []
    fields += [
        "long m_begin, m_end, n_begin, n_end; /* This task's share of one matrix of the batch. */",
        "long m0, n0, k0, rows, columns, depth; /* The current block. */",
    ]
    return [*block("struct task", fields)[:-1], "};", "", *LEAST]


def _choose_tile(plan: Plan, tiles: list[Tile]) -> Lines:
    choice = []
    for index, tile in enumerate(tiles):
        tests = [f"m + {tile.rows} <= {plan.rows}"] * (tile.rows > tiles[-1].rows)
        tests += [f"n + {tile.columns} <= {plan.columns}"] * (tile.columns > tiles[-1].columns)
        condition = f"if ({' && '.join(tests)}) " if tests else ""
        choice.append(f"{'else ' if index else ''}{condition}{tile.name}(t, m, n);")
    return choice


def _multiply_block(plan: Plan, tiles: list[Tile], packing: list[Tile]) -> Lines:
    choice = _choose_tile(plan, tiles)
    if packing:
        first = "t->m_begin" if plan.columns_outermost else "t->m0"
        choice = [*block(f"if (m == {first})", _choose_tile(plan, packing))[:-1], *block("} else", choice)]
    down = f"for (long m = t->m0; m < t->m0 + t->rows; m += {plan.tile_rows})"
    across = f"for (long n = t->n0; n < t->n0 + t->columns; n += {plan.tile_columns})"
    outer, inner = (across, down) if plan.config["sweep"] == "down" else (down, across)
    return function("", "static void multiply_block(struct task *t)", block(outer, block(inner, choice)))


def _over_depth(plan: Plan, body: Lines) -> Lines:
    head = f"for (t->k0 = 0; t->k0 < {plan.depth}; t->k0 += {plan.block_depth})"
    return block(head, [f"t->depth = least({plan.block_depth}, {plan.depth} - t->k0);", *body])


def _blocks(plan: Plan) -> Lines:
    def over_rows(body: Lines) -> Lines:
        head = f"for (t->m0 = t->m_begin; t->m0 < t->m_end; t->m0 += {plan.block_rows})"
        return block(head, [f"t->rows = least({plan.block_rows}, t->m_end - t->m0);", *body])

    def over_columns(body: Lines) -> Lines:
        head = f"for (t->n0 = t->n_begin; t->n0 < t->n_end; t->n0 += {plan.block_columns})"
        return block(head, [f"t->columns = least({plan.block_columns}, t->n_end - t->n0);", *body])

    def ready(side: str, packs: bool) -> Lines:
        if side == plan.prepacked:
            return _packed_block(plan, f"arguments[{'ab'.index(plan.workload.constant)}]")
        return [f"pack_{side}(t);"] * packs

    left = ready("left", plan.pack_left)
    right = ready("right", plan.pack_right and not plan.fused_packing) + _list_next_block(plan)
    if plan.columns_outermost:
        return over_columns(_over_depth(plan, [*right, *over_rows([*left, "multiply_block(t);"])]))
    return over_rows(_over_depth(plan, [*left, *over_columns([*right, "multiply_block(t);"])]))


def _list_next_block(plan: Plan) -> Lines:
    if not plan.config["prefetch_block"]:
        return []
    if plan.prepacked == "right":
        size = plan.prepacked_block_bytes
        return [f"t->next_line = (const char *)t->packed_right + {size};", f"t->last_line = t->next_line + {size};"]
    source = f"t->{plan.view.right.name}"
    next_n, next_k = f"t->n0 + {plan.block_columns}", f"t->k0 + {plan.block_depth}"
    deeper, wider = f"{next_k} < {plan.depth}", f"{next_n} < t->n_end"
    if plan.columns_outermost:
        cases = [(deeper, "t->n0", next_k), (wider, next_n, "0")]
    else:
        lower = f"t->m0 + {plan.block_rows} < t->m_end"
        cases = [(wider, next_n, "t->k0"), (deeper, "t->n_begin", next_k), (lower, "t->n_begin", "0")]
    lines = [f"if ({test}) list_lines(t, {source}, {n0}, {k0});" for test, n0, k0 in cases]
    return [lines[0], *(f"else {line}" for line in lines[1:]), "else list_lines(t, next_matrix, t->n_begin, 0);"]


def _run_tasks(plan: Plan, vectors: Vectors) -> Lines:
    tensors, parts = plan.view.tensors, plan.row_parts * plan.column_parts
    setup, offset = ["struct task task, *t = &task;"], 0
    for name, size in plan.scratch_bytes.items():
        setup.append(f"t->{name} = ({_scratch_type(name)})({plus('scratch', offset)});")
        offset += size

    def matrix(name: str, batch: str) -> str:
        start = f"({_pointer_type(name, tensors[name].dtype)})arguments[{list(tensors).index(name)}]"
        return plus(start, vectors.offset(tensors[name], "batch", batch))

    task = [f"const long batch = index / {parts};"] if plan.batch > 1 else []
    task += [f"t->{name} = {matrix(name, 'batch')};" for name in tensors if name != plan.workload.constant]
    task += [f"t->batch = index / {parts};"] if plan.prepacked else []
    task += [
        f"t->m_begin = index / {plan.column_parts} % {plan.row_parts} * {plan.part_rows};",
        f"t->m_end = least(t->m_begin + {plan.part_rows}, {plan.rows});",
        f"t->n_begin = index % {plan.column_parts} * {plan.part_columns};",
        f"t->n_end = least(t->n_begin + {plan.part_columns}, {plan.columns});",
    ]
    if plan.lists_lines:
        right, following = plan.view.right, f"least(batch + 1, {plan.batch - 1})"
        task.append(f"{_pointer_type(right.name, right.dtype)}next_matrix = {matrix(right.name, following)};")
    body = [*setup, *block("for (long index = first; index < last; index++)", [*task, *_blocks(plan)])]
    return function("", RUN_TASKS, body)


def _packed_block(plan: Plan, constant: str) -> Lines:
    """Points the task at the current block of the packed constant, whose blocks lie in the order of their use."""
    at, first = ("t->n0", "t->n_begin") if plan.prepacked == "right" else ("t->m0", "t->m_begin")
    part, size = plan.prepacked_cuts
    across, deep = f"({at} - {first}) / {size}", f"t->k0 / {plan.block_depth}"
    blocks = ceil_div(part, size)
    depth_first = plan.columns_outermost == (plan.prepacked == "right")
    place = f"{across} * {plan.depth_blocks} + {deep}" if depth_first else f"{deep} * {blocks} + {across}"
    place = f"(t->batch * {plan.prepacked_parts} + {first} / {part}) * {blocks * plan.depth_blocks} + {place}"
    return [f"t->packed_{plan.prepacked} = (float *){constant} + ({place}) * {plan.prepacked_block_bytes // 4};"]


def _pack_constant(plan: Plan, vectors: Vectors, symbol: str) -> Lines:
    tensor, right = plan.view.tensors[plan.workload.constant], plan.prepacked == "right"
    (part, size), (axis, count) = plan.prepacked_cuts, ("n", "columns") if right else ("m", "rows")
    begin, end, at, extent = f"t->{axis}_begin", f"t->{axis}_end", f"t->{axis}0", getattr(plan, count)
    one = [*_packed_block(plan, "arguments[1]"), f"pack_{plan.prepacked}(t);"]
    blocks = block(
        f"for ({at} = {begin}; {at} < {end}; {at} += {size})",
        [f"t->{count} = least({size}, {end} - {at});", *_over_depth(plan, one)],
    )
    parts = block(
        f"for ({begin} = 0; {begin} < {extent}; {begin} += {part})",
        [f"{end} = least({begin} + {part}, {extent});", *blocks],
    )
    start = plus(f"(const {C_TYPES[tensor.dtype]} *)arguments[0]", vectors.offset(tensor, "batch", "t->batch"))
    each = block(f"for (t->batch = 0; t->batch < {plan.batch}; t->batch++)", [f"t->{tensor.name} = {start};", *parts])
    comment = f"Arguments: {tensor.name}, and {plan.packed_bytes} bytes for its packed copy, aligned to 64."
    signature = f"int {symbol}(void *const *arguments, void *workspace)"
    return function(comment, signature, ["struct task task, *t = &task;", *each, "return 0;"])
