"""The analytic policy for CPU contractions: rough cycle counts for arithmetic, packing, stores and cache misses.

Its constants are cycles or shares, fitted on an EPYC. It need only rank well enough to give the search a good start.
"""

import math

from tunefarm.core.index import ceil_div, largest
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.caches import CHIPLET_L3_BYTES_A_CYCLE, LINE_BYTES, Caches
from tunefarm.kernels.cpu.contraction.plan import STRETCH, TABLE_ROWS, Plan, packs_runs, packs_windows, tile_counts
from tunefarm.kernels.cpu.entry import THREAD_START_CYCLES
from tunefarm.kernels.cpu.isa import FMA_LATENCY

_TASK = 12

# Arithmetic, loads and stores.
_TILE_CALL = 25
_LOAD, _LOOP, _STORE, _CARRIED_SUM, _DOT_ENDING = 0.1, 0.3, 1.0, 2.0, 4.5
_UNALIGNED_LOAD, _STREAMED_LEFT, _PARTIAL_VECTOR = 1.7, 1.7, 2.0
_GATHERED_ELEMENT, _SCATTERED_ELEMENT = 3.5, 1.6

# Packing.
_COPIED_VECTOR, _COPIED_ROW = 1.2, 1.2
_TRANSPOSED_ELEMENT, _SCALAR_COPY = 0.6, 1.2
_FUSED_SHARE = 0.4
_WINDOW_RUN, _MASKED_VECTOR = 12, 4

# Operands that are read in place.
_PAGE_BYTES, _STRADDLED_BYTES = 4096, 32
_EVICTED_ROW, _STRIDED_LEFT, _STRIDED_RIGHT, _PAGE_WALK = 0.3, 1.2, 1.7, 6
_THRASHED_ROW, _L3_OVER_L2 = 1.0, 1.4
_TRACKED_STREAMS, _UNTRACKED_LINE, _UNTRACKED_COPY = 18, 0.8, 1.6

# Prefetches: their costs, and the share of a wait that they leave.
_PREFETCH, _OUTPUT_PREFETCH, _LISTED_LINE, _CROWDED_LINE = 0.12, 0.3, 0.6, 0.8
_NEXT_OVER_THIS = 1.5
_STALL_AFTER_PREFETCH, _STALL_AFTER_STRIDE_PREFETCH, _STALL_AFTER_ACROSS = 0.28, 0.8, 0.6

# Misses.
_USABLE_L2 = 0.55
_L2_BYTES_A_CYCLE, _DRAM_BYTES_A_CYCLE = 26, 5
_SHORT_RUN_BYTES = 256
_LONG_RUN_EXPOSED, _LEFT_EXPOSED, _OUTPUT_EXPOSED, _UNHIDDEN_OUTPUT = 0.25, 0.4, 0.5, 0.7

# Narrow weights.
_DECODE_OPERATION = 0.4
"""Cycles for a shift or a mask, which may take an FMA's place or may not."""
_SATURATING_STREAMS = 4
"""Panels that one core must read side by side to get all that memory can give it."""


def cycle_costs(plan: Plan, caches: Caches) -> dict[str, float]:
    """Cycles by cause, for the thread with the most tasks, on a core that starts two FMAs and two loads a cycle."""
    costs = {
        "multiply": _multiply(plan, caches) + _strided(plan, caches),
        "store": _store(plan),
        "pack": _pack(plan) + _prefetches(plan),
        "miss": _misses(plan, caches) + _cold_constant(plan),
        "start": _TASK * plan.row_parts * plan.column_parts,
    }
    part = min(1, plan.part_rows / plan.rows) * min(1, plan.part_columns / plan.columns)
    matrices = min(plan.batch, ceil_div(plan.tasks, plan.threads) * part)
    costs = {cause: cycles * matrices for cause, cycles in costs.items()}
    costs["start"] += THREAD_START_CYCLES * (plan.threads > 1)
    return costs


def _vector_access(plan: Plan, tensor: Accessor, axis: str) -> float:
    """How many plain loads or stores one vector along the axis is worth."""
    stride, lanes = tensor.strides[axis], min(plan.isa.lanes, plan.view.extents[axis])
    if stride.step <= 1 and stride.linear:
        partial = plan.view.extents[axis] < plan.isa.lanes and lanes & (lanes - 1)
        return (1 if tensor.is_raw_float32 else 1.5) + (_PARTIAL_VECTOR if partial else 0)
    whole = stride.step == 1 and stride.run >= lanes
    straddling = (0 if stride.run % lanes == 0 else lanes / stride.run) if whole else 1
    return 2 + (_SCATTERED_ELEMENT if tensor is plan.view.out else _GATHERED_ELEMENT) * lanes * straddling


def _multiply(plan: Plan, caches: Caches) -> float:
    view, lanes = plan.view, plan.isa.lanes
    axis = "depth" if plan.dot else "column"
    decoding = plan.weights if plan.decodes_in_tiles else None
    right = 1.0 if plan.pack_right or decoding else _UNALIGNED_LOAD * _vector_access(plan, view.right, axis)
    if plan.pack_left:
        left = 1.0
    elif plan.dot or plan.elementwise:
        left = _STREAMED_LEFT * _vector_access(plan, view.left, axis)
    else:
        left = 1.0 if view.left.is_raw_float32 else 6.0
    sides = (view.left, plan.pack_left), (view.right, plan.pack_right or plan.decodes_in_tiles)
    direct = [tensor for tensor, packed in sides if not packed]
    indexing = 4.0 * sum(not tensor.strides["depth"].linear for tensor in direct)
    if not plan.pack_left:
        live = plan.tile_rows + (plan.rows_ahead if plan.config["prefetch_left"] else 0)
        ways = _rows_that_fit(view.left, "row", caches.l1_bytes)
        indexing += _EVICTED_ROW * max(0, live - 0.8 * ways) + _THRASHED_ROW * plan.tile_rows * (plan.tile_rows > ways)
    # What stays in L1 of the right operand is a panel while tiles sweep down beside it, or else the whole block.
    kept = plan.tile_columns if plan.config["sweep"] == "down" else plan.block_columns
    resident = 4 * kept * plan.block_depth <= caches.l1_bytes * 0.6
    straddled = 0 if plan.pack_right or decoding or plan.dot else _STRADDLED_BYTES
    cycles = 0.0
    for rows, row_tiles in tile_counts(plan.rows, plan.tile_rows).items():
        for columns, column_tiles in tile_counts(plan.columns, plan.tile_columns).items():
            vectors = columns if plan.dot else ceil_div(columns, lanes)
            loads = vectors * right + rows * left * (vectors if plan.elementwise else 1)
            streamed = 0 if resident else (4 * vectors * lanes + straddled) / _L2_BYTES_A_CYCLE
            step = max(rows * vectors / 2, loads / 2, streamed, FMA_LATENCY) + indexing
            step += _LOAD * (loads + vectors * right)  # A whole vector costs twice what a broadcast does.
            if decoding:  # A small tile has two sums for each output, and integers are scaled after each run.
                work = vectors * (rows / 2 + _DECODE_OPERATION * decoding.decode_operations) + 0.15 * rows
                step = max(work, FMA_LATENCY / (2 if rows * vectors <= 3 else 1))
                step += (vectors * (3 + 1.5 * rows) / decoding.run) if decoding.integers else 0
            step += _LOOP / int(plan.config["unroll"])
            steps = ceil_div(plan.depth, lanes) if plan.dot else plan.depth
            ending = _TILE_CALL + (_DOT_ENDING * rows * vectors if plan.dot else 0)
            cycles += row_tiles * column_tiles * (steps * step + plan.depth_blocks * ending)
    return cycles


def _rows_that_fit(tensor: Accessor, axis: str, cache_bytes: int) -> float:
    """Lines that lie a power of two apart share a few of a cache's sets, and evict each other."""
    stride_bytes = tensor.strides[axis].step * tensor.item_bytes
    return cache_bytes / max(LINE_BYTES, math.gcd(stride_bytes or 1, _PAGE_BYTES))


def _strided(plan: Plan, caches: Caches) -> float:
    """Cycles lost where each step of a tile reads an operand in place, from another cache line."""
    left, right = plan.view.left, plan.view.right
    row_tiles = ceil_div(plan.rows, plan.tile_rows)

    def each_step(tensor: Accessor, lines: int) -> float:
        step_bytes = tensor.strides["depth"].step * tensor.item_bytes
        in_l1, in_l2 = (_rows_that_fit(tensor, "depth", size) for size in (caches.l1_bytes, caches.l2_bytes))
        missed = max(0, 1 - in_l1 / 2 / lines) + _L3_OVER_L2 * max(0, 1 - in_l2 / 2 / plan.block_depth)
        return min(1, step_bytes / (4 * LINE_BYTES)) * missed

    # Before a line of the left operand is used again, a panel of the right or the left's whole block passes through.
    passing = plan.block_rows if plan.config["sweep"] == "down" else plan.tile_columns
    lines = (1 + ceil_div(4 * passing, LINE_BYTES)) * plan.block_depth
    cycles = 0 if plan.pack_left else row_tiles * _STRIDED_LEFT * each_step(left, lines)
    if not plan.weights and (plan.fused_packing or not plan.pack_right):
        step = _STRIDED_RIGHT * each_step(right, plan.block_depth)
        step += _PAGE_WALK * (right.strides["depth"].step * right.item_bytes * plan.block_depth > 16 * caches.l2_bytes)
        step *= _passes(plan)[1] if plan.fused_packing else row_tiles
        cycles += (step + _untracked(plan, caches)) * _stall_after_prefetch(plan)
    elif plan.pack_right and not plan.workload.constant:
        cycles += _UNTRACKED_COPY * _untracked(plan, caches)
    return cycles * ceil_div(plan.columns, plan.tile_columns) * plan.depth


def _stall_after_prefetch(plan: Plan) -> float:
    """The share of the waits for the right operand that `prefetch_right` leaves."""
    if (choice := plan.config["prefetch_right"]) == "across":  # Those lines must last until the next tile.
        return _STALL_AFTER_ACROSS if plan.block_depth <= 32 and plan.block_columns > plan.tile_columns else 1.0
    return _STALL_AFTER_STRIDE_PREFETCH if choice != "none" and plan.block_depth > 32 else 1.0


def _untracked(plan: Plan, caches: Caches) -> float:
    """Cycles in each step of the first pass over the right operand. The processor prefetches only a few rows of it."""
    right = plan.view.right
    row_bytes = right.strides["depth"].step * right.item_bytes
    whole_bytes = plan.batch * plan.depth * plan.columns * right.item_bytes / plan.threads
    from_l3 = _L3_OVER_L2 * CHIPLET_L3_BYTES_A_CYCLE / caches.l3_bytes_a_cycle
    from_l3 *= _STALL_AFTER_PREFETCH if plan.config["prefetch_block"] and plan.rows >= 8 * plan.tile_rows else 1
    levels = (whole_bytes > caches.l1_bytes) + from_l3 * (whole_bytes > caches.l2_bytes * _USABLE_L2)
    run_bytes = 4 * plan.block_columns
    tracked = _TRACKED_STREAMS / (_TRACKED_STREAMS + plan.block_depth) * run_bytes / (_SHORT_RUN_BYTES + run_bytes)
    return _UNTRACKED_LINE * plan.tile_vectors * levels * min(1, row_bytes / _PAGE_BYTES) * (1 - tracked)


def _prefetches(plan: Plan) -> float:
    """Counts what the prefetch instructions cost. `_misses` and `_strided` count what they save."""
    config, passes = plan.config, _passes(plan)[1]
    row_tiles, column_tiles = ceil_div(plan.rows, plan.tile_rows), ceil_div(plan.columns, plan.tile_columns)
    lines = plan.columns * plan.depth * plan.view.right.item_bytes / LINE_BYTES
    asked = lines * (passes if plan.fused_packing else row_tiles) if config["prefetch_right"] != "none" else 0
    asked += row_tiles * column_tiles * plan.rows_ahead * plan.depth / STRETCH if config["prefetch_left"] else 0
    outputs = plan.rows * column_tiles * plan.depth_blocks * (1 + ceil_div(4 * plan.tile_columns, LINE_BYTES))
    each_output = _OUTPUT_PREFETCH * {"none": 0, "this": 1, "next": _NEXT_OVER_THIS}[str(config["prefetch_out"])]
    cycles = _PREFETCH * asked + each_output * outputs
    lines_a_stretch = (
        plan.tile_columns * plan.tile_rows / (plan.part_rows if plan.columns_outermost else plan.block_rows)
    )
    return cycles + ((_LISTED_LINE + _CROWDED_LINE * lines_a_stretch) * lines * passes if plan.lists_lines else 0)


def _store(plan: Plan) -> float:
    vectors = plan.rows * ceil_div(plan.columns, plan.tile_columns if plan.dot else plan.isa.lanes)
    return vectors * (_STORE * _vector_access(plan, plan.view.out, "column") + _CARRIED_SUM * (plan.depth_blocks - 1))


def _passes(plan: Plan) -> tuple[int, int]:
    """How often each element of the left and of the right operand is fetched into a block."""
    if plan.columns_outermost:
        return ceil_div(plan.columns, plan.block_columns), plan.row_parts
    return plan.column_parts, ceil_div(plan.rows, plan.block_rows)


def _window_vector(tensor: Accessor, inner: str, width: int, height: int, lanes: int) -> float:
    """Cycles to pack one vector of a convolution's input."""
    stride = tensor.strides[inner]
    if packs_runs(tensor, inner, lanes):
        return _COPIED_VECTOR + _WINDOW_RUN * lanes / min(stride.run, width)
    gathered = min(1, lanes / stride.run) * (not stride.linear) if stride.step == 1 else 1
    tables = _WINDOW_RUN * lanes * (1 / min(TABLE_ROWS, height) + 1 / width)
    return _MASKED_VECTOR + _SCALAR_COPY * lanes * gathered + tables


def _stored_bytes(tensor: Accessor, places: int) -> int:
    """Windows that overlap share their elements."""
    return tensor.item_bytes * (min(places, largest(tensor.footprint)) if tensor.slides else places)


def _pack(plan: Plan) -> float:
    blocks = {"row": plan.block_rows, "column": plan.block_columns, "depth": plan.block_depth}

    def per_element(tensor: Accessor, inner: str, outer: str) -> float:
        lanes, across = plan.isa.lanes, tensor.strides[outer]
        width, height = (min(blocks[axis], plan.view.extents[axis]) for axis in (inner, outer))
        if packs_windows(tensor, inner, outer):
            return _window_vector(tensor, inner, width, height, lanes) / min(lanes, width)
        if across.step == 1 and across.run >= lanes:
            each = _TRANSPOSED_ELEMENT + _SCALAR_COPY * (height % lanes) / height
            return each * lanes / min(lanes, width)
        return _COPIED_VECTOR * (1 + _vector_access(plan, tensor, inner)) / min(lanes, width) + _COPIED_ROW / width

    left_passes, right_passes = _passes(plan)
    cycles = 0.0
    if plan.pack_left and plan.prepacked != "left":
        cycles += left_passes * plan.rows * plan.depth * per_element(plan.view.left, "depth", "row")
    if plan.decodes_in_tiles:
        cycles += left_passes * plan.rows * plan.depth * (2 if plan.workload.group else 0)
    elif weights := plan.weights:
        operations = 2 + weights.decode_operations + (2 if weights.integers else 0)
        cycles += right_passes * plan.columns * plan.depth * operations / 2 / plan.isa.lanes
    elif plan.pack_right and plan.prepacked != "right":
        axes = ("depth", "column") if plan.dot else ("column", "depth")
        unhidden = _FUSED_SHARE if plan.fused_packing else 1
        cycles += unhidden * right_passes * plan.columns * plan.depth * per_element(plan.view.right, *axes)
    return cycles


def _cold_constant(plan: Plan) -> float:
    """A model's weights come from memory on every call. Only a block that is fetched ahead costs no wait."""
    if plan.weights:  # Tiles that decode work while they wait.
        exposed = (
            0.5 + 0.2 * (plan.tile_vectors < _SATURATING_STREAMS) / plan.tile_vectors if plan.decodes_in_tiles else 1
        )
        starts = plan.weights.panels * plan.depth_blocks * _SHORT_RUN_BYTES
        return exposed * (plan.weights.matrix_bytes + starts) / _DRAM_BYTES_A_CYCLE
    if not plan.prepacked:
        return 0.0
    blocks = plan.packed_bytes / plan.batch / plan.prepacked_block_bytes
    ahead = plan.config["prefetch_block"] and plan.prepacked == "right"
    return (
        (min(blocks, plan.tasks / plan.batch) if ahead else blocks) * plan.prepacked_block_bytes / _DRAM_BYTES_A_CYCLE
    )


def _misses(plan: Plan, caches: Caches) -> float:
    """Cycles spent waiting for what is not in L2. Long runs and prefetches hide most of the wait."""
    view, config, room = plan.view, plan.config, caches.l2_bytes * _USABLE_L2
    left_bytes = _stored_bytes(view.left, plan.rows * plan.depth)
    right_bytes = plan.weights.matrix_bytes if plan.weights else _stored_bytes(view.right, plan.columns * plan.depth)
    out_bytes = plan.rows * plan.columns * view.out.item_bytes
    if plan.batch * (left_bytes + right_bytes + out_bytes) <= room:
        return 0.0
    left_passes, right_passes = _passes(plan)
    left_block, right_block = (4 * plan.block_depth * size for size in (plan.block_rows, plan.block_columns))
    right_block *= 2 if plan.prepacked == "right" and config["prefetch_block"] else 1
    column_tiles, row_tiles = ceil_div(plan.columns, plan.tile_columns), ceil_div(plan.rows, plan.tile_rows)
    if config["sweep"] == "down":
        left_passes = column_tiles if left_block > room else left_passes
        right_passes = row_tiles if 4 * plan.block_depth * plan.tile_columns > room else right_passes
    elif right_block > room:
        right_passes = row_tiles
    if plan.columns_outermost and right_block > room:
        right_passes = max(right_passes, ceil_div(plan.rows, plan.block_rows))
    if not plan.columns_outermost and left_block > room:
        left_passes = max(left_passes, ceil_div(plan.columns, plan.block_columns))
    kept_out = 4 * (plan.rows * plan.block_columns if plan.columns_outermost else plan.block_rows * plan.columns)
    out_passes = plan.depth_blocks if kept_out > room else 1

    def exposed(run_bytes: float, prefetched: object) -> float:
        share = _LONG_RUN_EXPOSED + _SHORT_RUN_BYTES / (_SHORT_RUN_BYTES + run_bytes)
        return share * (_STALL_AFTER_PREFETCH if prefetched else 1)

    across = config["sweep"] == "across"
    right_run = plan.block_columns if plan.pack_right or (across and plan.block_depth <= 32) else plan.tile_columns
    right_run = plan.block_depth if view.right.strides["depth"].step == 1 else right_run
    if plan.weights:  # Its first pass is `_cold_constant`'s.
        right_run, right_bytes = (
            plan.block_depth * plan.isa.lanes,
            right_bytes * (right_passes > 1 and right_bytes > room),
        )
    right_prefetched = config["prefetch_block"] and (plan.rows >= 8 * plan.tile_rows or right_bytes > 16 * room)
    out_run = plan.block_columns if across else plan.tile_columns
    out_run = plan.rows * plan.columns if out_run >= plan.columns else out_run
    missed = (
        left_bytes
        * (left_passes if left_bytes > room else 1)
        * _LEFT_EXPOSED
        * exposed(4 * plan.block_depth, config["prefetch_left"])
        + right_bytes * (right_passes if right_bytes > room else 1) * exposed(4 * right_run, right_prefetched)
        + out_bytes
        * out_passes
        * (_OUTPUT_EXPOSED + _UNHIDDEN_OUTPUT * min(1, 8 / plan.block_depth))
        * exposed(4 * out_run, config["prefetch_out"] != "none" and plan.block_depth >= STRETCH)
    )
    return missed / caches.l3_bytes_a_cycle
