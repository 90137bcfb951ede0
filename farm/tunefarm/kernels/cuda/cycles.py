"""The analytic policy for CUDA contractions: the cycles that a kernel needs of each unit that may bound it.

The sizes and peak rates are NVIDIA's. `Constants` is fitted to real V100 times by `benchmarks.gpu_policy`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tunefarm.core.index import ceil_div
from tunefarm.kernels.cuda.text import CHUNK_BYTES, WARP

LINE_BYTES = 128
"""One request to L2 reaches no further than one line."""
_SCHEDULERS = 4
"""An SM's arithmetic is in four parts, and a warp runs on only one."""
_PORT_BYTES_A_CYCLE = 64
"""The most that one SM draws from L2, however idle the others are."""
_DRAM_EFFICIENCY = 0.85
_BARRIER_CYCLES = 30
LAUNCH_CYCLES = 3000
STREAMED_BYTES_A_CYCLE = 7
"""Roughly what one SM draws from DRAM, for the templates that do little but move bytes."""


class _Chip(NamedTuple):
    """The rates are for each SM, on the architecture's usual data-centre card at its boost clock."""

    shared_bytes_a_cycle: int
    dram_bytes_a_cycle: float
    l2_bytes: int


_CHIPS = {
    70: _Chip(128, 7.4, 6 << 20),
    75: _Chip(64, 5.0, 4 << 20),
    80: _Chip(128, 10.2, 40 << 20),
    86: _Chip(128, 4.9, 6 << 20),
    89: _Chip(128, 2.5, 48 << 20),
    90: _Chip(128, 12.8, 50 << 20),
}


@dataclass(frozen=True, slots=True)
class Constants:
    """The policy's constants that no data sheet gives."""

    l2_bytes_a_cycle: float = 22
    """L2's bandwidth for each SM, when all of them draw on it at once."""
    request_bytes: float = 44
    """What a request costs L2 beyond its data, so that short rows of a tile are dear."""
    memory_latency: float = 430
    """Cycles from a global load to its data."""
    access_cycles: float = 1.3
    """What a warp's global access takes of the load-store pipe, whatever its width."""
    overlap: float = 2.5
    """The norm that joins the costs: 1 if the units took turns, and infinite if they overlapped perfectly."""


FITTED = Constants()


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelCounts:
    """A kernel in plain numbers. The `step_` and `out_` counts are for one whole block."""

    sm: int
    sms: int
    products_a_cycle: int
    """The multiply-adds that one SM's engine can start in a cycle."""
    blocks: int
    warps: int
    """The warps in a block, with those that split the sum or take other matrices of the batch."""
    resident_blocks: int
    steps: int
    buffers: int
    pipelined: bool
    """Whether the next tile is on its way from global memory while the present one is multiplied."""
    step_products: float
    """Multiply-adds, with those on padding."""
    step_fetched_bytes: float
    step_lines: float
    """Lines of `LINE_BYTES` that the fetched bytes lie in."""
    step_accesses: float
    """The threads' global loads."""
    step_shared_bytes: float
    """Tile stores and fragment loads. A bank conflict counts its bytes again."""
    out_bytes: float
    out_accesses: float
    out_shared_bytes: float
    """What the epilogue writes to and reads from shared memory, with any reduction among warps."""
    dram_bytes: float
    """The first launch's traffic: each operand as often as `operand_reads` says, and the output or split-K's parts."""
    spill_bytes: float = 0
    """The bytes of registers that one thread spills."""
    launches: int = 1
    reduction_bytes: float = 0
    """What the later launches read and write, which overlaps nothing."""


def _chip(sm: int) -> _Chip:
    return _CHIPS.get(sm) or _CHIPS[max((known for known in _CHIPS if known < sm), default=min(_CHIPS))]


def products_a_cycle(sm: int, engine: str) -> int:
    """The multiply-adds that one SM can start in a cycle."""
    if engine == "fma":
        return 64 if sm <= 80 else 128
    return 1024 if sm in (80, 90) else 512


def shared_bytes_a_cycle(sm: int) -> int:
    return _chip(sm).shared_bytes_a_cycle


def dram_cycles(sm: int, sms: int, size_bytes: float) -> float:
    return size_bytes / (_DRAM_EFFICIENCY * _chip(sm).dram_bytes_a_cycle * sms)


def operand_reads(
    sm: int, sms: int, *, left_bytes: float, right_bytes: float, row_tiles: int, column_tiles: int, group_rows: int
) -> tuple[float, float]:
    """How many times the left and the right matrix of one product come from DRAM.

    Blocks go down `group_rows` row tiles before they take the next column tile. Those that run side by side share what
    they fetch, and later ones find it only if it fits in half of L2, the rest being for what streams through.
    """
    group, room = min(group_rows, row_tiles), _chip(sm).l2_bytes / 2
    columns_at_once = min(column_tiles, max(1, sms / group))
    rows_at_once = min(row_tiles, max(group, sms / columns_at_once))
    return (
        1 if left_bytes * group / row_tiles <= room else column_tiles / columns_at_once,
        1 if right_bytes <= room else row_tiles / rows_at_once,
    )


def cycle_costs(kernel: KernelCounts, constants: Constants = FITTED) -> dict[str, float]:
    """Cycles on the busiest SM, by cause. The causes overlap; `total_cycles` joins them."""
    chip, blocks = _chip(kernel.sm), ceil_div(kernel.blocks, kernel.sms)
    dram_bytes_a_cycle = _DRAM_EFFICIENCY * chip.dram_bytes_a_cycle * kernel.sms
    # Spilled registers are stored, through to L2, and loaded again in each step.
    spilled_bytes = kernel.spill_bytes * kernel.warps * WARP

    def pipe_cycles(shared_bytes: float, accesses: float) -> float:
        """Global accesses take the same load-store pipe as shared memory."""
        return shared_bytes / chip.shared_bytes_a_cycle + constants.access_cycles * accesses / WARP

    step_multiply = kernel.step_products / kernel.products_a_cycle
    step_shared = pipe_cycles(kernel.step_shared_bytes + 2 * spilled_bytes, kernel.step_accesses)
    step_l2_bytes = kernel.step_fetched_bytes + constants.request_bytes * kernel.step_lines + spilled_bytes
    l2_cycles_a_byte = max(blocks / _PORT_BYTES_A_CYCLE, kernel.blocks / kernel.sms / constants.l2_bytes_a_cycle)
    waves = ceil_div(blocks, kernel.resident_blocks)
    return {
        "multiply": blocks * kernel.steps * step_multiply,
        "shared": blocks * (kernel.steps * step_shared + pipe_cycles(kernel.out_shared_bytes, kernel.out_accesses)),
        "l2": (kernel.steps * step_l2_bytes + kernel.out_bytes) * l2_cycles_a_byte,
        "dram": kernel.dram_bytes / dram_bytes_a_cycle,
        "latency": waves * _critical_path(kernel, step_multiply, step_shared, constants.memory_latency),
        "launch": kernel.launches * LAUNCH_CYCLES + kernel.reduction_bytes / dram_bytes_a_cycle,
    }


def issue_cycles(kernel: KernelCounts, step_arithmetic: float) -> float:
    """What the busiest SM's schedulers need, if a block's warps have so many arithmetic instructions in a step."""
    moves = (kernel.step_accesses + kernel.step_shared_bytes / CHUNK_BYTES) / WARP
    return ceil_div(kernel.blocks, kernel.sms) * kernel.steps * (step_arithmetic + moves) / _SCHEDULERS


def _critical_path(kernel: KernelCounts, step_multiply: float, step_shared: float, memory_latency: float) -> float:
    """The cycles from a block's start to its end, if no warp waited for a scheduler. No wave is shorter."""
    work = max(step_multiply * _SCHEDULERS / kernel.warps, step_shared)
    first_step = memory_latency + work
    later_step = max(memory_latency, work) if kernel.pipelined else first_step
    barriers = kernel.steps * (2 if kernel.buffers == 1 else 1)
    return first_step + (kernel.steps - 1) * later_step + barriers * _BARRIER_CYCLES + memory_latency


def total_cycles(costs: dict[str, float], constants: Constants = FITTED) -> float:
    """Joins the costs. The largest dominates, since the units work side by side, though never perfectly."""
    power = constants.overlap
    joined: float = sum(cycles**power for cause, cycles in costs.items() if cause != "launch") ** (1 / power)
    return costs["launch"] + joined
