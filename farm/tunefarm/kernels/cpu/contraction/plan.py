"""The sizes and layouts that follow from a contraction and a config. The source and the estimate both read them."""

from dataclasses import dataclass
from functools import cached_property

from tunefarm.core.index import Index, ceil_div, largest, round_up
from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.schedule import Config
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.caches import LINE_BYTES, odd_lines
from tunefarm.kernels.cpu.contraction.narrow_weights import narrow_weights
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.view import View

STRETCH = 16
"""Reduction steps between a tile's prefetches: one cache line of a row of floats."""
TABLE_ROWS = 64
"""How many rows of a convolution's input are packed with one table of their offsets."""
_MAX_RANGED_PART = 1024
"""More rows of a range than this are taken in several parts, so that its largest sizes run as those that were timed."""


def even_block(extent: int, most: int, multiple: int) -> int:
    """The size, a multiple of `multiple`, that cuts `extent` into equal blocks of about `most` or less."""
    return round_up(ceil_div(extent, ceil_div(extent, max(multiple, most - most % multiple))), multiple)


def tile_counts(extent: int, tile: int) -> dict[int, int]:
    """How many tiles of each size cover an axis: the whole ones, and then one for any remainder."""
    return {size: count for size, count in ((tile, extent // tile), (extent % tile, 1)) if size and count}


@dataclass
class Plan:
    """Where the batch or the rows have a range, the numbers here are upper bounds."""

    workload: Product
    view: View
    isa: Isa
    config: Config

    def __post_init__(self) -> None:
        config, extents = self.config, self.view.extents
        self.batch, self.rows, self.columns, self.depth = extents.values()
        self.dot = config["vectorise"] == "depth"
        """Vectors run along the reduction, and each accumulator ends as one output."""
        self.elementwise = config["vectorise"] == "batch"
        """Both operands are loaded as vectors along the columns."""
        self.pack_left, self.pack_right = bool(config["pack_left"]), config["pack_right"] != "none"
        self.fused_packing = config["pack_right"] == "fused"
        """The first tile to use a panel of the right operand also packs it, so the copy hides behind arithmetic."""
        self.tile_rows, self.tile_vectors = int(config["tile_rows"]), int(config["tile_vectors"])
        self.tile_columns = self.tile_vectors * (1 if self.dot else self.isa.lanes)
        self.ranged_rows = not isinstance(rows := self.view.sizes["row"], int)
        splits = int(config["split_rows"])
        self.part_rows = round_up(ceil_div(self.rows, splits), self.tile_rows)
        self.dynamic_row_parts: Index = ceil_div(self.rows, self.part_rows)
        """How many parts the rows are cut into at the sizes of a call."""
        if self.ranged_rows:
            self.part_rows = min(self.part_rows, round_up(_MAX_RANGED_PART, self.tile_rows))
            self.dynamic_row_parts = ceil_div(rows, splits * self.part_rows) * splits
        self.part_columns = round_up(ceil_div(self.columns, int(config["split_columns"])), self.tile_columns)
        self.row_parts = largest(self.dynamic_row_parts)
        self.column_parts = ceil_div(self.columns, self.part_columns)
        self.tasks = self.batch * self.row_parts * self.column_parts
        self.threads = min(self.workload.threads, self.tasks)
        self.weights = narrow_weights(self.workload, self.isa.lanes)
        """The constant's layout, if it stays narrow. To pack the right operand is then to decode a block of it."""
        self.decodes_in_tiles = bool(self.weights) and not self.pack_right
        self.depth_multiple = self.isa.lanes if self.dot or self.pack_left else 8
        self.depth_multiple = self.weights.run if self.weights else self.depth_multiple
        self.block_rows = even_block(self.part_rows, int(config["block_rows"]), self.tile_rows)
        self.block_columns = even_block(self.part_columns, int(config["block_columns"]), self.tile_columns)
        self.block_depth = even_block(self.depth, int(config["block_depth"]), self.depth_multiple)
        self.block_depth = self.block_depth if self.weights else min(self.depth, self.block_depth)
        self.depth_blocks = ceil_div(self.depth, self.block_depth)
        self.columns_outermost = config["order"] == "nkm"
        sides = {} if self.weights else {self.view.left.name: "left", self.view.right.name: "right"}
        self.prepacked = sides.get(self.workload.constant, "")
        """The side whose blocks were all packed before the call."""
        self.panelled = bool(self.prepacked and self.workload.ranges)
        """Whether the constant lies in panels of the whole depth, each one vector wide, or for dot products one column.

        No knob but `vectorise` changes that layout, so all of a range's variants read the same packed copy.
        """
        self.lists_lines = bool(config["prefetch_block"]) and self.prepacked != "right"
        """Whether the next block's cache lines must be listed to be prefetched. A packed constant's lie in a row."""
        self.line_type = "const char **" if self.lists_lines else "const char *"

    @property
    def prepacked_cuts(self) -> tuple[int, int]:
        """The sizes of a task's part and of a block, along the constant's own axis."""
        return (
            (self.part_columns, self.block_columns) if self.prepacked == "right" else (self.part_rows, self.block_rows)
        )

    @property
    def prepacked_parts(self) -> int:
        return self.column_parts if self.prepacked == "right" else self.row_parts

    @property
    def prepacked_block_bytes(self) -> int:
        return self._block_bytes(self.prepacked)

    @property
    def panel_width(self) -> int:
        return 1 if self.dot else self.isa.lanes

    @property
    def panel_floats(self) -> int:
        return odd_lines(self.depth * self.panel_width)

    @property
    def panelled_matrix_floats(self) -> int:
        return ceil_div(self.columns, self.panel_width) * self.panel_floats

    @property
    def packed_bytes(self) -> int:
        if self.weights:
            return self.batch * self.weights.matrix_bytes
        if self.panelled:
            return 4 * self.batch * self.panelled_matrix_floats
        blocks = self.batch * self.prepacked_parts * ceil_div(*self.prepacked_cuts) * self.depth_blocks
        return blocks * self.prepacked_block_bytes

    def _block_bytes(self, side: str) -> int:
        if side == "left":
            return 4 * self.block_rows * self.packed_stride
        return round_up(4 * self.block_columns * (self.packed_stride if self.dot else self.block_depth), LINE_BYTES)

    @property
    def edge_row_packs(self) -> bool:
        """Whether the short tile at the last rows is ever the first to use a panel."""
        in_part = (self.rows - self.rows % self.tile_rows) % self.part_rows
        return self.ranged_rows or in_part == 0 or (not self.columns_outermost and in_part % self.block_rows == 0)

    @property
    def packed_stride(self) -> int:
        """Floats in a packed row that runs along the depth."""
        return odd_lines(self.block_depth)

    @property
    def run_sums_stride(self) -> int:
        """Floats for each packed row of the left operand, where tiles decode integers."""
        return 2 * self.block_depth // self.depth_multiple

    @cached_property
    def sums_in_output(self) -> bool:
        """Whether partial sums can wait in the output between depth blocks."""
        stride = self.view.out.strides["column"]
        return self.view.out.is_raw_float32 and stride.step <= 1 and stride.linear

    @property
    def sums_stride(self) -> int:
        return round_up(self.block_columns if self.columns_outermost else self.part_columns, 16)

    @cached_property
    def ahead_lines(self) -> int:
        """The most cache lines that one block of the right operand lies in."""
        if self.prepacked == "right":
            return self.prepacked_block_bytes // LINE_BYTES
        along = contiguous_axis(self.view.right, ("column", "depth"))
        sizes = {"column": self.block_columns, "depth": self.block_depth}
        if along is None:
            return 0
        length = sizes.pop(along)
        return sizes.popitem()[1] * (ceil_div(length * self.view.right.item_bytes, LINE_BYTES) + 1)

    @property
    def ahead_rate(self) -> int:
        """Lines of the next block to prefetch in each stretch, so that this block's tiles get through them all."""
        rows = self.part_rows if self.columns_outermost else self.block_rows
        tiles = rows // self.tile_rows * (self.block_columns // self.tile_columns)
        return min(STRETCH, ceil_div(self.ahead_lines, tiles * max(1, self.block_depth // STRETCH)))

    @property
    def rows_ahead(self) -> int:
        """Rows of the left operand that a tile prefetches. Tiles that lie side by side share out the next ones."""
        side_by_side = self.block_columns // self.tile_columns if self.config["sweep"] == "across" else 1
        return ceil_div(self.tile_rows, side_by_side)

    @cached_property
    def scratch_bytes(self) -> dict[str, int]:
        """The buffers in one thread's share of the workspace."""
        packed = {"left": self.pack_left, "right": self.pack_right, self.prepacked: False}
        sizes = {f"packed_{side}": self._block_bytes(side) for side in packed if packed[side]}
        if self.depth_blocks > 1 and not self.sums_in_output:
            sizes["sums"] = 4 * self.sums_stride * (self.part_rows if self.columns_outermost else self.block_rows)
        if self.decodes_in_tiles and self.workload.group:
            sizes["run_sums"] = 4 * self.block_rows * self.run_sums_stride
        if self.lists_lines:
            sizes["lines"] = 8 * (self.ahead_lines + self.ahead_rate * (self.block_depth // STRETCH))
        return {name: round_up(size, LINE_BYTES) for name, size in sizes.items()}


def contiguous_axis(tensor: Accessor, axes: tuple[str, ...]) -> str | None:
    return next((axis for axis in axes if tensor.strides[axis].step == 1), None)


def packs_windows(tensor: Accessor, inner: str, outer: str) -> bool:
    """Whether it is a convolution's input that is no plain matrix along these axes, and so cannot be read in place."""
    plain = tensor.strides[inner].linear and (outer == "row" or tensor.strides[outer].linear)
    return tensor.slides and not (tensor.valid.always and plain)


def packs_runs(tensor: Accessor, inner: str, lanes: int) -> bool:
    """Whether such an input has runs of adjacent elements that fill a vector, as where its channels lie last."""
    return inner == "depth" and tensor.strides[inner].step == 1 and tensor.strides[inner].run >= lanes
