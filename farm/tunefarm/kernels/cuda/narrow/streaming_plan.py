"""The sizes that follow from a streaming schedule, and its work in plain numbers."""

import math
from dataclasses import dataclass

from tunefarm.core.index import Index, ceil_div
from tunefarm.kernels.cuda.compiler import REGISTERS_PER_SM
from tunefarm.kernels.cuda.contraction.plan import ProductPlan
from tunefarm.kernels.cuda.cycles import LINE_BYTES, KernelCounts, operand_reads, products_a_cycle
from tunefarm.kernels.cuda.narrow.dequantizing import decoded_type
from tunefarm.kernels.cuda.narrow.lanes import lanes_for
from tunefarm.kernels.cuda.narrow.layout import LANE_COLUMNS, PANEL, RUN, SLAB, VECTOR_WORDS, Layout
from tunefarm.kernels.cuda.text import CHUNK_BYTES, WARP

_MAX_EARLY_REGISTERS = 16
"""If a slab's activations take more, they are loaded as they are needed, and not with the weights."""
_LATE_REGISTERS = 28
"""Where activations are loaded late, ptxas holds about this many registers of them for each buffer."""
_REGISTER_CAP = 128


@dataclass
class StreamingPlan(ProductPlan):
    """Each of a block's panels has `depth_warps` warps, which take turns at its slabs, `warp_slabs` in a step."""

    layout: Layout

    def __post_init__(self) -> None:
        layout, sizes = self.layout, {name: one for name, one in self.config.items() if isinstance(one, int)}
        self.lanes, self.rows = lanes_for(layout, self.sm), self.view.extents["row"]
        self.block_rows, self.block_columns = sizes["block_rows"], sizes["block_columns"]
        self.depth_warps, self.warp_depth, self.buffers = sizes["depth_warps"], sizes["warp_depth"], sizes["buffers"]
        self.across, self.warp_slabs = self.block_columns // PANEL, self.warp_depth // SLAB
        self.warps, self.block_depth = self.across * self.depth_warps, self.depth_warps * self.warp_depth
        self.row_tiles, self.column_tiles = ceil_div(self.rows, self.block_rows), ceil_div(layout.panels, self.across)
        self.blocks, self.steps = self.row_tiles * self.column_tiles, ceil_div(layout.depth, self.block_depth)
        self.step_products = self.block_rows * self.block_columns * self.block_depth
        self.row_loads = self.block_rows // self.lanes.load_rows
        self.width = self.view.left.widest_access("depth", CHUNK_BYTES)
        """How many activations one load takes."""
        self._slab_activation_registers = (
            self.row_loads * RUN // self.width * ceil_div(self.width * self.view.left.item_bytes, 4)
        )
        self.early_activations = self._slab_activation_registers <= _MAX_EARLY_REGISTERS
        self.scaled_slabs = (
            self.warp_slabs if layout.groups < 2 else max(1, math.gcd(layout.group, self.warp_depth) // SLAB)
        )
        """How many slabs in a row always have the same scales."""
        self.strip_size = self.block_rows * self.lanes.line_stride
        self.shared_bytes = 4 * self.warps * self.strip_size

    @property
    def dynamic_row_tiles(self) -> Index:
        return ceil_div(self.view.sizes["row"], self.block_rows)

    @property
    def alignments(self) -> tuple[int, ...]:
        own = {"a": self.width * self.view.left.item_bytes, "b": CHUNK_BYTES}
        return tuple(own.get(name, tensor.item_bytes) for name, tensor in self.view.tensors.items())

    @property
    def _weight_words(self) -> int:
        """What a lane fetches in a step."""
        scales = self.warp_slabs // self.scaled_slabs * LANE_COLUMNS * self.layout.scale_words
        return self.warp_slabs * self.layout.vectors * VECTOR_WORDS + scales

    @property
    def activation_loads(self) -> int:
        """How many loads of activations a lane makes in a step."""
        return self.warp_slabs * self.row_loads * RUN // self.width

    @property
    def registers(self) -> int:
        """A guess at what ptxas will report."""
        early = self.warp_slabs * self._slab_activation_registers
        held = self.buffers * (self._weight_words + (early if self.early_activations else 0))
        held += 0 if self.early_activations else self.buffers * _LATE_REGISTERS
        sums = self.lanes.pieces * self.row_loads * self.lanes.elements
        pointers = 0 if self.early_activations or not self.view.ranges else self.row_loads
        return 20 + sums + held + pointers + LANE_COLUMNS * decoded_type(self.layout)[1]

    @property
    def min_blocks(self) -> int:
        """Left alone, ptxas may take a few registers over 128, and halve the warps on an SM."""
        return REGISTERS_PER_SM // (_REGISTER_CAP * self.threads) if self.registers <= _REGISTER_CAP else 1

    def counts(self, sms: int, resident_blocks: int, spill_bytes: float) -> KernelCounts:
        left, out, rows = self.view.left, self.view.out, min(self.rows, self.block_rows)
        left_bytes, right_bytes = self.rows * self.layout.depth * left.item_bytes, 4 * self.layout.words
        tiles = {"row_tiles": self.row_tiles, "column_tiles": self.column_tiles, "group_rows": self.row_tiles}
        left_reads, right_reads = operand_reads(self.sm, sms, left_bytes=left_bytes, right_bytes=right_bytes, **tiles)
        fetched_bytes = right_bytes / (self.column_tiles * self.steps) + rows * self.block_depth * left.item_bytes
        outputs = rows * self.block_columns
        shuffled = 3 * self.row_loads * self.lanes.elements if self.lanes.partial else 0
        return KernelCounts(
            sm=self.sm,
            sms=sms,
            products_a_cycle=products_a_cycle(self.sm, self.layout.engine),
            blocks=self.blocks,
            warps=self.warps,
            resident_blocks=resident_blocks,
            steps=self.steps,
            buffers=self.buffers,
            pipelined=self.buffers > 1,
            step_products=self.step_products,
            step_fetched_bytes=fetched_bytes,
            step_lines=fetched_bytes / LINE_BYTES,
            step_accesses=self.threads * (self._weight_words / VECTOR_WORDS + self.activation_loads),
            # L1 serves the activations through shared memory's own pipe.
            step_shared_bytes=self.threads * self.activation_loads * self.width * left.item_bytes,
            out_bytes=outputs * out.item_bytes,
            out_accesses=outputs,
            out_shared_bytes=2 * self.shared_bytes + 4 * WARP * self.warps * shuffled,
            dram_bytes=left_reads * left_bytes
            + right_reads * right_bytes
            + self.rows * self.layout.columns * out.item_bytes,
            spill_bytes=spill_bytes,
        )
