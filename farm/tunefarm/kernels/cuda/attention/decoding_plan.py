"""The sizes and layouts of a decoding attention kernel, which follow from its workload and a config."""

import functools

from tunefarm.core.index import Index, Variable, ceil_div, evaluator, largest, minimum, next_power_of_two, round_up
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config
from tunefarm.kernels.cuda.text import CHUNK_BYTES, WARP
from tunefarm.kernels.view import attention_tensors

QUAD = 4
"""Partial results are loaded and stored this many floats at a time."""
_LANE_DEPTH = 8
"""The most elements of a key that one lane takes."""
_tensors = functools.lru_cache(maxsize=64)(attention_tensors)


class DecodingPlan:
    """A KV head's rows are its query heads, for one query after another. A tile is `rows` of them.

    Each tile has `splits` blocks, whose warps take the steps through the keys in turn. So a cache whose end is masked
    is still shared out evenly. In a warp, a team of `lanes` reads one key, and `lane_keys` of them in a step.
    Where a size has a range, the plain numbers are those at its upper end, and `dynamic_` ones follow a call's sizes.
    """

    def __init__(self, workload: Attention, sm: int, sms: int, config: Config) -> None:
        self.workload, self.sm, self.config, self.tensors = workload, sm, config, _tensors(workload)
        self.rows, self.warps, self.lane_keys = (int(config[name]) for name in ("block_rows", "warps", "lane_keys"))
        self.split_keys, self.wanted_blocks = int(config["split_keys"]), int(config["split_blocks"]) * sms
        self.threads, self.columns = self.warps * WARP, round_up(workload.depth, QUAD)
        self.width = min(self.tensors[name].widest_access("depth", CHUNK_BYTES) for name in "qkv")
        self.lanes = max(self.rows, next_power_of_two(ceil_div(self.columns, _LANE_DEPTH)))
        self.passes, self.teams = ceil_div(self.columns, self.lanes * self.width), WARP // self.lanes
        self.lane_depth, self.warp_keys = self.passes * self.width, self.teams * self.lane_keys
        self.block_keys = self.warps * self.warp_keys
        self.record = self.columns + QUAD
        """The floats of one row's partial result: its sums, then its row max and its row sum."""
        self.shared_bytes = 4 * self.warps * self.rows * self.record

        self.dynamic_rows = workload.num_queries * workload.group
        self.dynamic_row_tiles = ceil_div(self.dynamic_rows, self.rows)
        self._dynamic_tiles = workload.batch_size * workload.kv_heads * self.dynamic_row_tiles
        self._dynamic_max_splits = ceil_div(workload.num_keys, self.split_keys)
        filling = self.wanted_blocks // minimum(self._dynamic_tiles, self.wanted_blocks)
        self.dynamic_splits = minimum(self._dynamic_max_splits, filling)
        self.dynamic_blocks = self._dynamic_tiles * self.dynamic_splits
        self.splits, self.blocks = self._at_upper_ends(self.dynamic_splits), self._at_upper_ends(self.dynamic_blocks)
        self.launches = min(2, self.splits)
        self.may_split = largest(self.dynamic_splits) > 1

    def _at_upper_ends(self, index: Index) -> int:
        ranges = self.workload.ranges
        return evaluator(index, ranges)([size.high for size in ranges])

    @property
    def max_blocks(self) -> int:
        """The most blocks that any sizes need. A smaller batch may have more than the largest has."""
        return min(largest(self.dynamic_blocks), max(self.wanted_blocks, self.blocks))

    @property
    def dynamic_joined_rows(self) -> Index:
        """The rows that the second launch joins, which is 0 where the keys are not split."""
        return (
            minimum(self.dynamic_splits - 1, 1) * self.workload.batch_size * self.workload.kv_heads * self.dynamic_rows
        )

    @property
    def dynamic_workspace_bytes(self) -> Index:
        """A record for each row of each block. It never falls as a size grows, so the largest sizes' serves all."""
        if not self.may_split:
            return 0
        blocks = minimum(self._dynamic_tiles * self._dynamic_max_splits, self.wanted_blocks)
        used = (
            self.dynamic_blocks
            if isinstance(self.dynamic_blocks, int)
            else minimum(self._dynamic_max_splits - 1, 1) * blocks
        )
        return used * (4 * self.rows * self.record)

    def place_of(self, row: Index) -> dict[str, Index]:
        """The query head and the query of one of the rows of `kv_head`."""
        group = self.workload.group
        return {"head": Variable("kv_head") * group + row % group, "query": row // group}

    @property
    def out_width(self) -> int:
        return min(QUAD, self.width)

    @property
    def alignments(self) -> tuple[int, ...]:
        widths = {"mask": 1, "out": self.out_width}
        return tuple(widths.get(name, self.width) * tensor.item_bytes for name, tensor in self.tensors.items())

    @property
    def registers(self) -> int:
        """A guess at what ptxas will report."""
        loaded = 2 * self.passes * ceil_div(self.width * self.workload.dtype.item_bytes, 4)
        return 32 + 2 * self.rows * self.lane_depth + self.lane_keys * (loaded + 2 + 2 * self.workload.mask)
