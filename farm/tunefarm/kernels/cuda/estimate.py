"""The analytic policy for CUDA contractions: rough cycle counts for each unit that may bound the kernel.

The rates come from NVIDIA's published figures. They have not been fitted to measurements.
"""

from tunefarm.core.index import ceil_div
from tunefarm.kernels.cuda.copying import register_type
from tunefarm.kernels.cuda.plan import WARP, Plan

MAX_REGISTERS = 255
_L2_BYTES_A_CYCLE = 32
_DRAM_BYTES_A_CYCLE = 7
_MEMORY_LATENCY = 500
_LAUNCH = 3000


def products_a_cycle(sm: int, engine: str) -> int:
    """The multiply-adds that one SM can start in a cycle."""
    if engine == "fma":
        return 64 if sm <= 80 else 128
    return 1024 if sm in (80, 90) else 512


def guess_registers(plan: Plan) -> int:
    edge = plan.warp_rows + plan.warp_columns
    pieces = {"fma": edge // 2, "wmma": edge // 2 if plan.sm == 70 else edge // 4, "mma": edge // 4}[plan.engine]
    copies = sum(operand.passes * (register_type(operand)[1] + 1.5) for operand in (plan.left, plan.right))
    return int(20 + plan.warp_rows * plan.warp_columns // WARP + pieces + copies)


def cycle_costs(plan: Plan, sms: int, resident_blocks: int, spill_bytes: float) -> dict[str, float]:
    """Cycles on the busiest SM, by cause. The causes overlap; `total_cycles` joins them."""
    depth, area, item_bytes = plan.steps * plan.block_depth, plan.block_rows * plan.block_columns, plan.dtype.item_bytes
    blocks = ceil_div(plan.blocks, sms)
    fetched_bytes = depth * sum(one.size * one.tensor.item_bytes for one in (plan.left, plan.right))
    tile_bytes = (plan.block_rows + plan.block_columns) * depth * item_bytes
    piece_bytes: float = plan.warps * (plan.warp_rows + plan.warp_columns) * depth * item_bytes
    piece_bytes *= {"fma": 2, "wmma": 1.5, "mma": 1}[plan.engine]
    out_bytes = area * (4 if plan.splits > 1 else plan.view.out.item_bytes)
    accesses = plan.steps * (plan.left.copies + plan.right.copies) + area / plan.out_width
    multiply = area * depth / products_a_cycle(plan.sm, plan.engine)
    shared = (tile_bytes + piece_bytes + 8 * area + 2 * spill_bytes * plan.threads * plan.steps) / (
        64 if plan.sm == 75 else 128
    )
    # An SM has four schedulers, and each needs a couple of warps to stay busy.
    issue_utilisation = min(1.0, plan.warps * min(blocks, resident_blocks) / 8) ** 0.7
    barriers = plan.steps * 60 * (3 - plan.buffers)
    moved_bytes = plan.workload.moved_bytes + 2 * plan.workspace_bytes
    return {
        "multiply": blocks * (multiply + 3 * accesses / WARP) / issue_utilisation,
        "shared": blocks * shared / issue_utilisation,
        "l2": blocks * (fetched_bytes + out_bytes) / _L2_BYTES_A_CYCLE,
        "dram": moved_bytes / (_DRAM_BYTES_A_CYCLE * min(sms, 2 * plan.blocks)),
        "latency": ceil_div(blocks, resident_blocks) * ((plan.steps + 1) * _MEMORY_LATENCY + barriers),
        "launch": _LAUNCH * (1 + (plan.splits > 1)),
    }


def total_cycles(costs: dict[str, float]) -> float:
    """Mostly the largest cause, since the units work side by side, though never perfectly."""
    return costs["launch"] + float(sum(cycles**2 for cause, cycles in costs.items() if cause != "launch") ** 0.5)
