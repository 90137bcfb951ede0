"""The sizes and layouts that follow from a contraction and a config. The source and the estimate both read them."""

from dataclasses import dataclass, field
from functools import cached_property

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Index, ceil_div
from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.schedule import Config
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cuda.contraction.engines import ENGINES
from tunefarm.kernels.cuda.contraction.engines.base import PIECE_ROWS
from tunefarm.kernels.cuda.contraction.tiles import Tile
from tunefarm.kernels.cuda.text import CHUNK_BYTES, WARP
from tunefarm.kernels.cuda.unaligned import worth_shifting
from tunefarm.kernels.text import size_parameters
from tunefarm.kernels.view import View


@dataclass
class ProductPlan:
    """What is known of any kernel for a contraction, however it multiplies."""

    workload: Product
    view: View
    sm: int
    config: Config
    blocks: int = field(init=False)
    warps: int = field(init=False)
    steps: int = field(init=False)
    step_products: int = field(init=False)
    """A block's multiply-adds in one step, with those on padding."""
    shared_bytes: int = field(init=False)

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def size_parameters(self) -> tuple[str, str]:
        return size_parameters(map(str, self.view.ranges), "Index")

    @cached_property
    def finished(self) -> list[Accessor]:
        """The tensors that the epilogue reads, and then the output."""
        return [tensor for tensor in self.view.tensors.values() if tensor not in (self.view.left, self.view.right)]


@dataclass
class Plan(ProductPlan):
    """A block's warps form `bands` rows, each `across` wide, and `depth_warps` such grids share out each step.

    Where `block_batch` matrices share a tile, each has a slot of its rows and a slot of its columns. Only the
    diagonal of that tile is wanted, so a band has one warp. Where a size has a range, the numbers here are upper
    bounds, and the `dynamic_` properties are in terms of a call's sizes.
    """

    def __post_init__(self) -> None:
        sizes = {name: value for name, value in self.config.items() if isinstance(value, int)}
        self.batch, self.rows, self.columns, self.depth = self.view.extents.values()
        self.block_rows, self.block_columns = sizes["block_rows"], sizes["block_columns"]
        self.warp_rows, self.warp_columns = sizes["warp_rows"], sizes["warp_columns"]
        self.block_depth, self.buffers, self.group = sizes["block_depth"], sizes["buffers"], sizes["group_rows"]
        self.block_batch, self.depth_warps = sizes["block_batch"], sizes["depth_warps"]
        self.slot_rows, self.slot_columns = self.block_rows // self.block_batch, self.block_columns // self.block_batch
        self.bands = self.block_rows // self.warp_rows
        self.across = self.block_columns // self.warp_columns if self.block_batch == 1 else 1
        self.warps, self.warp_depth = self.bands * self.across * self.depth_warps, self.block_depth // self.depth_warps
        self.row_tiles, self.column_tiles = (
            ceil_div(self.rows, self.slot_rows),
            ceil_div(self.columns, self.slot_columns),
        )
        self.steps = ceil_div(ceil_div(self.depth, self.block_depth), sizes["split_depth"])
        self.splits = ceil_div(self.depth, self.steps * self.block_depth)
        self.blocks = ceil_div(self.batch, self.block_batch) * self.splits * self.row_tiles * self.column_tiles
        self.dtype = FLOAT32 if self.config["engine"] == "fma" else self.view.left.dtype
        common = self.block_depth, self.dtype, self.config["layout"] == "swizzled", sizes["load_bytes"], self.threads
        self.left = Tile("left", self.view.left, "row", self.block_rows, *common)
        self.right = self._right_tile(Tile("right", self.view.right, "column", self.block_columns, *common))
        engine = ENGINES[str(self.config["engine"])]
        self.engine = engine(self.left, self.right, self.warp_rows, self.warp_columns, self.sm)
        self.stage_bytes = self.left.size_bytes + self.right.size_bytes
        self.right_offset = self.left.size_bytes // self.dtype.item_bytes
        self.strip_columns = self.across * self.warp_columns
        self.step_products = self.block_rows * self.strip_columns * self.block_depth
        self.strip_stride = self.strip_columns + 8
        self.strip_size = self.bands * PIECE_ROWS * self.strip_stride
        """Sums leave through shared memory, a row of pieces from each band at a time."""
        self.shared_bytes = max(self.buffers * self.stage_bytes, 4 * self.depth_warps * self.strip_size)
        self.outputs = self.batch * self.rows * self.columns
        self.workspace_bytes = 4 * self.splits * self.outputs if self.splits > 1 else 0

    def _right_tile(self, plain: Tile) -> Tile:
        """An operand that is not a plain tensor is copied in its own way."""
        return plain

    @property
    def dynamic_row_tiles(self) -> Index:
        return ceil_div(self.view.sizes["row"], self.slot_rows)

    @property
    def dynamic_blocks(self) -> Index:
        return (
            ceil_div(self.view.sizes["batch"], self.block_batch)
            * self.dynamic_row_tiles
            * (self.splits * self.column_tiles)
        )

    @property
    def dynamic_outputs(self) -> Index:
        return self.view.sizes["batch"] * self.view.sizes["row"] * self.columns

    @property
    def dynamic_workspace_bytes(self) -> Index:
        return 4 * self.splits * self.dynamic_outputs if self.splits > 1 else 0

    @cached_property
    def out_unaligned(self) -> bool:
        """Whether each row's wide stores start where its address allows, and narrow ones do its two ends."""
        plain = self.splits == self.block_batch == 1 and self.config["store_bytes"] == CHUNK_BYTES
        return plain and worth_shifting(self.finished[::-1], "column", 2 * self._widest_out)

    @property
    def _widest_out(self) -> int:
        return CHUNK_BYTES // max(tensor.item_bytes for tensor in self.finished)

    @cached_property
    def out_width(self) -> int:
        """How many columns a thread finishes at once."""
        if self.out_unaligned:
            return self._widest_out
        return min(tensor.widest_access("column", int(self.config["store_bytes"])) for tensor in self.finished)

    @property
    def alignments(self) -> tuple[int, ...]:
        own = {tile.tensor.name: tile.alignment for tile in (self.left, self.right)}
        width = 1 if self.out_unaligned else self.out_width
        return tuple(own.get(name, width * tensor.item_bytes) for name, tensor in self.view.tensors.items())
