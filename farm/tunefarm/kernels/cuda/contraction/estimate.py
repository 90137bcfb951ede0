"""What the analytic policy needs to know of a contraction's plan: its registers, and its work in plain numbers."""

from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.contraction.tiles import Tile
from tunefarm.kernels.cuda.cycles import KernelCounts, operand_reads, products_a_cycle
from tunefarm.kernels.cuda.text import WARP


def guess_registers(plan: Plan) -> int:
    engine = plan.engine
    fragments = (engine.row_pieces + engine.column_pieces) * engine.fragment[1] * (2 if engine.pipelined else 0.6)
    copies = sum(tile.held_registers + tile.passes for tile in (plan.left, plan.right))
    return int(16 + plan.warp_rows * plan.warp_columns // WARP + fragments + copies)


def _in_bounds_share(plan: Plan, tile: Tile) -> float:
    """The part of a tile that lies inside its operand. The rest repeats values or is zero, and costs L2 nothing."""
    positions = min(1.0, plan.view.extents[tile.axis] * plan.block_batch / tile.size)
    return positions * min(1.0, plan.depth / plan.block_depth)


def kernel_counts(plan: Plan, sms: int, resident_blocks: int, spill_bytes: float) -> KernelCounts:
    tiles, item_bytes, out = (plan.left, plan.right), plan.dtype.item_bytes, plan.view.out
    left_bytes, right_bytes = (plan.view.extents[one.axis] * plan.depth * one.stored_bytes for one in tiles)
    left_reads, right_reads = operand_reads(
        plan.sm,
        sms,
        left_bytes=left_bytes / plan.splits,
        right_bytes=right_bytes / plan.splits,
        row_tiles=plan.row_tiles,
        column_tiles=plan.column_tiles,
        group_rows=plan.group,
    )
    sums = plan.warps * plan.warp_rows * plan.warp_columns
    outputs = plan.outputs * plan.splits / plan.blocks
    fragment_values = plan.warps * (plan.warp_rows + plan.warp_columns) * plan.warp_depth * plan.engine.fragment_reads
    written_bytes = plan.workspace_bytes or plan.outputs * out.item_bytes
    return KernelCounts(
        sm=plan.sm,
        sms=sms,
        products_a_cycle=products_a_cycle(plan.sm, str(plan.config["engine"])),
        blocks=plan.blocks,
        warps=plan.warps,
        resident_blocks=resident_blocks,
        steps=plan.steps,
        buffers=plan.buffers,
        pipelined=True,
        step_products=plan.step_products,
        step_fetched_bytes=sum(_in_bounds_share(plan, one) * one.size * one.depth * one.stored_bytes for one in tiles),
        step_lines=sum(_in_bounds_share(plan, one) * one.cache_lines for one in tiles),
        step_accesses=sum(one.copies * (2 if one.unaligned else 1) for one in tiles),
        step_shared_bytes=((plan.block_rows + plan.block_columns) * plan.block_depth + fragment_values) * item_bytes,
        out_bytes=written_bytes / plan.blocks,
        out_accesses=outputs / plan.out_width + (16 * plan.block_rows if plan.out_unaligned else 0),
        out_shared_bytes=4 * (sums + outputs * plan.depth_warps),
        dram_bytes=plan.batch * (left_reads * left_bytes + right_reads * right_bytes) + written_bytes,
        spill_bytes=spill_bytes,
        launches=2 if plan.splits > 1 else 1,
        reduction_bytes=plan.workspace_bytes and plan.workspace_bytes + plan.outputs * out.item_bytes,
    )
