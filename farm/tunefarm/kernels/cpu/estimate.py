"""The analytic policy for CPU contractions: rough cycle counts for arithmetic, packing, stores and cache misses.

Its constants are round figures from x86 servers. It need only rank well enough to give the search a good start.
"""

import math
from dataclasses import dataclass

from tunefarm.core.errors import InputError
from tunefarm.core.index import ceil_div
from tunefarm.core.target import Target
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.plan import LINE_BYTES, Plan

_FMA_LATENCY = 4
_TILE_CALL = 40
_TASK = 12
THREAD_START = 6000
_GATHERED_ELEMENT = 2.5
_L2_BYTES_A_CYCLE = 28
_L3_BYTES_A_CYCLE = 12
_DRAM_BYTES_A_CYCLE = 5
_UNALIGNED_LOAD = 1.3
_STRIDED_REUSE = 1.5
_PAGE_WALK = 6
_LISTED_LINE = 6
_ASKED_LINE = 0.7
_FUSED_SHARE = 0.3
_SHORT_RUN_BYTES = 256
_LEFT_AFTER_PREFETCH = 0.28
_DECODE_OPERATION = 0.4
"""Cycles for a shift or a mask, which may take an FMA's place or may not."""
_ENOUGH_STREAMS = 4
"""Panels that one core must read side by side to get all that memory can give it."""


@dataclass(frozen=True)
class Caches:
    l1_bytes: int
    l2_bytes: int


def caches_of(target: Target) -> Caches:
    sizes = [target.properties.get(name) for name in ("l1_bytes", "l2_bytes")]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise InputError("a CPU target needs l1_bytes and l2_bytes, both above 0")
    return Caches(target.properties["l1_bytes"], target.properties["l2_bytes"])


def cycle_costs(plan: Plan, caches: Caches) -> dict[str, float]:
    """Cycles by cause, for the thread with the most tasks, on a core that starts two FMAs and two loads a cycle."""
    costs = {
        "multiply": _multiply(plan, caches),
        "store": _store(plan),
        "pack": _pack(plan) + _prefetches(plan),
        "miss": _misses(plan, caches) + _cold_constant(plan),
        "start": _TASK * plan.row_parts * plan.column_parts,
    }
    part = min(1, plan.part_rows / plan.rows) * min(1, plan.part_columns / plan.columns)
    matrices = min(plan.batch, ceil_div(plan.tasks, plan.threads) * part)
    costs = {cause: cycles * matrices for cause, cycles in costs.items()}
    costs["start"] += THREAD_START * (plan.threads > 1)
    return costs


def _spans(extent: int, tile: int) -> list[tuple[int, int]]:
    return [(size, count) for size, count in ((tile, extent // tile), (extent % tile, 1)) if size and count]


def _vector_access(plan: Plan, tensor: Accessor, axis: str) -> float:
    """How many plain loads or stores one vector along the axis is worth."""
    stride, lanes = tensor.strides[axis], min(plan.isa.lanes, plan.view.extents[axis])
    if stride.step <= 1 and stride.linear:
        return 1 if tensor.is_raw_float32 else 1.5
    whole = stride.step == 1 and stride.run >= lanes
    straddling = (0 if stride.run % lanes == 0 else lanes / stride.run) if whole else 1
    return 2 + 2 * _GATHERED_ELEMENT * lanes * straddling


def _multiply(plan: Plan, caches: Caches) -> float:
    view, lanes = plan.view, plan.isa.lanes
    axis = "depth" if plan.dot else "column"
    decoding = plan.weights if plan.decodes_in_tiles else None
    right = 1.0 if plan.pack_right or decoding else _UNALIGNED_LOAD * _vector_access(plan, view.right, axis)
    if plan.pack_left:
        left = 1.0
    elif plan.dot or plan.elementwise:
        left = _vector_access(plan, view.left, axis)
    else:
        left = 1.0 if view.left.is_raw_float32 else 6.0
    sides = (view.left, plan.pack_left), (view.right, plan.pack_right or plan.decodes_in_tiles)
    direct = [tensor for tensor, packed in sides if not packed]
    indexing = 4 * sum(not tensor.strides["depth"].linear for tensor in direct) + _aliasing(plan, caches)
    # A panel of the right operand stays in L1 only while tiles sweep down beside it.
    resident = plan.config["sweep"] == "down" and 4 * plan.tile_columns * plan.block_depth <= caches.l1_bytes * 0.6
    cycles = 0.0
    for rows, row_tiles in _spans(plan.rows, plan.tile_rows):
        for columns, column_tiles in _spans(plan.columns, plan.tile_columns):
            vectors = columns if plan.dot else ceil_div(columns, lanes)
            loads = vectors * right + rows * left * (vectors if plan.elementwise else 1)
            streamed = 0 if resident else vectors * lanes * 4 / _L2_BYTES_A_CYCLE
            step = max(rows * vectors / 2, loads / 2, streamed, _FMA_LATENCY) + 0.08 * loads + indexing
            if decoding:  # A small tile has two sums for each output, and integers are scaled after each run.
                work = vectors * (rows / 2 + _DECODE_OPERATION * decoding.decode_operations) + 0.15 * rows
                step = max(work, _FMA_LATENCY / (2 if rows * vectors <= 3 else 1))
                step += (vectors * (3 + 1.5 * rows) / decoding.run) if decoding.integers else 0
            step += 0.3 / int(plan.config["unroll"])
            steps = ceil_div(plan.depth, lanes) if plan.dot else plan.depth
            ending = _TILE_CALL + (5 * rows * vectors if plan.dot else 0)
            cycles += row_tiles * column_tiles * (steps * step + plan.depth_blocks * ending)
    return cycles


def _aliasing(plan: Plan, caches: Caches) -> float:
    """Cycles in each step lost to unpacked rows that share cache sets, or that lie on more pages than the TLB holds."""
    cycles, left, right = 0.0, plan.view.left, plan.view.right
    deep, row_bytes = plan.block_depth > 32, left.strides["row"].step * left.item_bytes
    if not plan.pack_left:
        cycles += 0.5 * max(0, plan.tile_rows - 7) * (row_bytes > 0 and row_bytes % 4096 == 0)
        cycles += min(3, left.strides["depth"].step * left.item_bytes / 512) * deep
    if not (plan.pack_right or plan.weights) and deep:
        step_bytes, reused = right.strides["depth"].step * right.item_bytes, plan.rows > plan.tile_rows
        cycles += _STRIDED_REUSE * min(1, step_bytes / 2048) * reused
        cycles += _PAGE_WALK * (step_bytes * plan.block_depth > 16 * caches.l2_bytes)
    return cycles


def _prefetches(plan: Plan) -> float:
    """What asking ahead costs. `_misses` counts what it saves."""
    lines = _passes(plan)[1] * plan.columns * plan.depth * plan.view.right.item_bytes / LINE_BYTES
    asks_in_loop = plan.config["prefetch_right"] != "none"
    return lines * (_LISTED_LINE * plan.lists_lines + _ASKED_LINE * asks_in_loop)


def _store(plan: Plan) -> float:
    vectors = plan.rows * ceil_div(plan.columns, plan.tile_columns if plan.dot else plan.isa.lanes)
    return vectors * (1.5 * _vector_access(plan, plan.view.out, "column") + 3 * (plan.depth_blocks - 1))


def _passes(plan: Plan) -> tuple[int, int]:
    """How often each element of the left and of the right operand is fetched into a block."""
    if plan.columns_outermost:
        return ceil_div(plan.columns, plan.block_columns), plan.row_parts
    return plan.column_parts, ceil_div(plan.rows, plan.block_rows)


def _pack(plan: Plan) -> float:
    def per_element(tensor: Accessor, inner: str, outer: str) -> float:
        lanes, across = plan.isa.lanes, tensor.strides[outer]
        if across.step == 1 and across.run >= lanes:
            return (2 + math.log2(lanes)) / min(lanes, plan.view.extents[inner])
        return (1 + _vector_access(plan, tensor, inner)) / min(lanes, plan.view.extents[inner])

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
        exposed = 0.5 + 0.2 * (plan.tile_vectors < _ENOUGH_STREAMS) / plan.tile_vectors if plan.decodes_in_tiles else 1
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
    view, config, room = plan.view, plan.config, caches.l2_bytes * 0.55
    left_bytes = plan.rows * plan.depth * view.left.item_bytes
    right_bytes = plan.weights.matrix_bytes if plan.weights else plan.columns * plan.depth * view.right.item_bytes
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
        return (0.25 + _SHORT_RUN_BYTES / (_SHORT_RUN_BYTES + run_bytes)) * (_LEFT_AFTER_PREFETCH if prefetched else 1)

    across = config["sweep"] == "across"
    right_run = plan.block_columns if plan.pack_right or (across and plan.block_depth <= 32) else plan.tile_columns
    right_run = plan.block_depth if view.right.strides["depth"].step == 1 else right_run
    if plan.weights:  # Its first pass is `_cold_constant`'s.
        right_run, right_bytes = (
            plan.block_depth * plan.isa.lanes,
            right_bytes * (right_passes > 1 and right_bytes > room),
        )
    right_prefetched = config["prefetch_block"] and (plan.rows >= 8 * plan.tile_rows or right_bytes > 16 * room)
    missed = (
        left_bytes
        * (left_passes if left_bytes > room else 1)
        * 0.4
        * exposed(4 * plan.block_depth, config["prefetch_left"])
        + right_bytes * (right_passes if right_bytes > room else 1) * exposed(4 * right_run, right_prefetched)
        + out_bytes
        * out_passes
        * 0.5
        * exposed(4 * (plan.block_columns if across else plan.tile_columns), config["prefetch_out"] != "none")
    )
    return missed / _L3_BYTES_A_CYCLE
