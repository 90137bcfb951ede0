"""The sizes and layouts that follow from a contraction and a config. The source and the estimate both read them."""

import math
from dataclasses import dataclass
from functools import cached_property

from tunefarm.core.dtypes import DType
from tunefarm.core.index import ceil_div, round_up
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.schedule import Config
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cuda.instructions import Instruction, instructions_for
from tunefarm.kernels.view import View

WARP = 32
CHUNK_BYTES = 16
"""The widest access. Shared memory serves eight different chunks at once."""
STRIP_ROWS = 16
"""A warp's sums leave through shared memory this many rows at a time."""


@dataclass
class Operand:
    """A block's tile of one operand in shared memory. Its lines run the way that the operand's do in global memory."""

    name: str
    tensor: Accessor
    axis: str
    size: int
    """How many positions of `axis` the tile covers."""
    dtype: DType
    """The tile's own type, which is that of the arithmetic."""
    config: Config
    threads: int

    def __post_init__(self) -> None:
        steps = [self.tensor.strides[axis].step or math.inf for axis in ("depth", self.axis)]
        self.along_depth, depth = steps[0] <= steps[1], int(self.config["block_depth"])
        self.lines, self.length = (self.size, depth) if self.along_depth else (depth, self.size)
        self.chunk, along = CHUNK_BYTES // self.dtype.item_bytes, "depth" if self.along_depth else self.axis
        self.width = min(self.chunk, self.tensor.widest_access(along, int(self.config["load_bytes"])))
        self.swizzled = self.config["layout"] == "swizzled"
        self.stride = self.length + (0 if self.swizzled else self.chunk)
        self.size_bytes = round_up(self.lines * self.stride * self.dtype.item_bytes, 128)
        self.copies = self.lines * self.length // self.width
        self.passes = ceil_div(self.copies, self.threads)


@dataclass
class Plan:
    workload: Contraction
    view: View
    sm: int
    config: Config

    def __post_init__(self) -> None:
        sizes = {name: value for name, value in self.config.items() if isinstance(value, int)}
        self.batch, self.rows, self.columns, self.depth = self.view.extents.values()
        self.engine = str(self.config["engine"])
        self.block_rows, self.block_columns = sizes["block_rows"], sizes["block_columns"]
        self.warp_rows, self.warp_columns = sizes["warp_rows"], sizes["warp_columns"]
        self.block_depth, self.buffers, self.group = sizes["block_depth"], sizes["buffers"], sizes["group_rows"]
        self.warps = self.block_rows // self.warp_rows * (self.block_columns // self.warp_columns)
        self.threads = WARP * self.warps
        self.row_tiles, self.column_tiles = (
            ceil_div(self.rows, self.block_rows),
            ceil_div(self.columns, self.block_columns),
        )
        self.steps = ceil_div(ceil_div(self.depth, self.block_depth), sizes["split_depth"])
        self.splits = ceil_div(self.depth, self.steps * self.block_depth)
        self.blocks = self.batch * self.splits * self.row_tiles * self.column_tiles
        self.dtype = self.view.left.dtype.arithmetic
        self.left = Operand("left", self.view.left, "row", self.block_rows, self.dtype, self.config, self.threads)
        self.right = Operand(
            "right", self.view.right, "column", self.block_columns, self.dtype, self.config, self.threads
        )
        self.stage_bytes = self.left.size_bytes + self.right.size_bytes
        self.strip_stride = self.warp_columns + 8
        self.shared_bytes = max(self.buffers * self.stage_bytes, 4 * self.warps * STRIP_ROWS * self.strip_stride)
        self.outputs = self.batch * self.rows * self.columns
        self.workspace_bytes = 4 * self.splits * self.outputs if self.splits > 1 else 0

    @property
    def instruction(self) -> Instruction:
        return instructions_for(self.dtype, self.sm)[self.engine]

    @cached_property
    def finished(self) -> list[Accessor]:
        """The tensors that the epilogue reads, and then the output."""
        return [tensor for tensor in self.view.tensors.values() if tensor not in (self.view.left, self.view.right)]

    @cached_property
    def out_width(self) -> int:
        """How many columns a thread finishes at once."""
        return min(tensor.widest_access("column", int(self.config["store_bytes"])) for tensor in self.finished)

    @property
    def alignments(self) -> tuple[int, ...]:
        widths = {self.left.tensor.name: self.left.width, self.right.tensor.name: self.right.width}
        return tuple(tensor.item_bytes * widths.get(name, self.out_width) for name, tensor in self.view.tensors.items())
