"""The sizes and layouts that follow from an attention and a config, as the plans of its two products."""

import functools
import math
from dataclasses import replace

from tunefarm.core.index import Index, largest, next_power_of_two
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import matmul
from tunefarm.core.schedule import Config
from tunefarm.kernels.accessor import Accessor, strided
from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.text import WARP
from tunefarm.kernels.view import AXES, View, attention_tensors

_SAFE_REGISTERS, _LONG_COPY_REGISTERS = 230, 30
_AXES = {
    "q": {"query": "row", "depth": "depth"},
    "k": {"key": "column", "depth": "depth"},
    "v": {"key": "depth", "depth": "column"},
    "mask": {"query": "row", "key": "column"},
    "out": {"query": "row", "depth": "column"},
}
"""Each tensor's axes, as the product that it is part of names them."""


@functools.lru_cache(maxsize=64)
def _operands(workload: Attention) -> dict[str, Accessor]:
    return {name: one.with_axes(head="batch", **_AXES[name]) for name, one in attention_tensors(workload).items()}


class AttentionPlan:
    """The head dimension is cut into `chunks`. A tile holds one chunk of one step's keys, or of its values."""

    launches = 1

    def __init__(self, workload: Attention, sm: int, config: Config) -> None:
        self.workload, self.sm, self.config = workload, sm, config
        self.keys, self.chunk = int(config["block_keys"]), int(config["block_depth"])
        q, k, v, *mask, out = _operands(workload).values()
        self.mask = next(iter(mask), None)
        weights = strided(
            "weights", workload.dtype.arithmetic, {"row": (workload.queries, self.keys), "depth": (self.keys, 1)}
        )
        self.scores = self._plan([q, k], workload.num_keys, workload.depth, self.keys, self.chunk)
        self.values = self._plan([weights, v, out], workload.depth, workload.num_keys, self.chunk, self.keys)
        self.values.engine = replace(self.values.engine, left_in_registers=True)
        self.chunks, self.warps, self.threads = self.scores.steps, self.scores.warps, self.scores.threads
        self.blocks = workload.batch * workload.heads * self.scores.row_tiles
        self.queries_in_registers = config["queries_in"] == "registers"
        self.buffer_bytes = max(self.scores.right.size_bytes, self.values.right.size_bytes)
        query_bytes = self.scores.left.size_bytes
        self.shared_bytes = max(
            2 * self.buffer_bytes + (0 if self.queries_in_registers else self.chunks * query_bytes),
            query_bytes,
            4 * self.values.strip_size,
        )

    def _plan(
        self, tensors: list[Accessor], columns: Index, depth: Index, block_columns: int, block_depth: int
    ) -> Plan:
        workload, config = self.workload, self.config
        extents = dict(
            zip(AXES, (workload.batch_size * workload.heads, workload.num_queries, columns, depth), strict=True)
        )
        view = View(
            extents, tensors[0], tensors[1], {tensor.name: tensor for tensor in tensors}, workload.size_parameters
        )
        # Padding needs no register for each turn of a swizzle. But its stores share banks where lines are ragged.
        ragged = self.chunk < next_power_of_two(self.chunk)
        tiling = {
            "engine": config["engine"],
            "layout": "swizzled" if workload.dtype.tensor_cores and ragged else "padded",
            "block_rows": config["block_queries"],
            "warp_rows": config["warp_queries"],
            "block_depth": block_depth,
            **dict.fromkeys(("block_columns", "warp_columns"), block_columns),
            **dict.fromkeys(("block_batch", "depth_warps", "buffers", "group_rows", "split_depth"), 1),
            **dict.fromkeys(("load_bytes", "store_bytes"), 16),
        }
        return Plan(matmul(workload.queries, largest(columns), largest(depth)), view, self.sm, tiling)

    def mask_width(self, mask: Accessor) -> int:
        return math.gcd(self.scores.engine.adjacent, mask.widest_access("column", 16))

    @property
    def alignments(self) -> tuple[int, ...]:
        tiles = self.scores.left, self.scores.right, self.values.right
        mask = [self.mask_width(self.mask) * self.mask.item_bytes] if self.mask else []
        return *(tile.alignment for tile in tiles), *mask, self.values.alignments[-1]

    @property
    def registers(self) -> int:
        """A guess at what ptxas will report."""
        engine, depth = self.scores.engine, self.chunks * self.chunk
        sums = engine.warp_rows * (depth + self.keys) // WARP
        queries = (
            engine.row_pieces * engine.fragment[1] * (depth // engine.slice_depth if self.queries_in_registers else 1)
        )
        pieces = max(self.keys, self.chunk) // engine.piece_columns
        fragments = pieces * engine.fragment[1] * (2 if engine.pipelined else 1)
        mask = engine.warp_rows * self.keys // WARP // (4 // self.mask.item_bytes) if self.mask else 0
        return 24 + sums + queries + fragments + self._copy_registers + mask

    @property
    def _copy_registers(self) -> int:
        return max(tile.held_registers + tile.passes for tile in (self.scores.right, self.values.right))

    @property
    def may_spill(self) -> bool:
        """ptxas starts loads early, the more so with several chunks or long copies, and then exceeds the guess."""
        early = self.chunks > 1 or self._copy_registers >= _LONG_COPY_REGISTERS
        return self.registers + (10 + self._copy_registers if early else 0) > _SAFE_REGISTERS
