"""The schedules of the tiled attention kernel, in which a block takes many queries of one head through the keys."""

import functools
import itertools
import math

from tunefarm.core.index import ceil_div, round_up
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.attention.method import AttentionMethod
from tunefarm.kernels.cuda.attention.tiled_plan import AttentionPlan
from tunefarm.kernels.cuda.attention.tiled_source import AttentionSource
from tunefarm.kernels.cuda.compiler import MAX_REGISTERS
from tunefarm.kernels.cuda.contraction.engines import ENGINES, engines_for
from tunefarm.kernels.cuda.cycles import products_a_cycle, shared_bytes_a_cycle
from tunefarm.kernels.space import Knob, Source, word_features

_MAX_WARPS = 8
_MAX_PASSES = 24
_FEW_KEYS, _COPYING_QUERIES = 64, 64
_TILE_CYCLES = 300
"""The least that a tile takes, for its barrier and for the part of a load's latency that nothing hides."""
_PLACES = ("registers", "shared")


class TiledAttention(AttentionMethod):
    def __init__(self, workload: Attention, target: Target) -> None:
        super().__init__(workload, target)
        engines = engines_for(workload.dtype, self.sm)
        self._piece = ENGINES[engines[0]].piece_columns
        self.knobs = (
            Knob("engine", engines),
            Knob("block_queries", (16, 32, 64, 128, 256)),
            Knob("warp_queries", (16, 32)),
            Knob("block_keys", tuple(keys for keys in (16, 32, 64, 128) if keys >= self._piece)),
            Knob("block_depth", tuple(range(self._piece, 97, self._piece))),  # A tile's share of the head dimension.
            Knob("queries_in", _PLACES if workload.dtype.tensor_cores else ("shared",)),
        )
        self.words = word_features([Knob("engine", tuple(ENGINES)), Knob("queries_in", _PLACES)])

    def plan(self, config: Config) -> AttentionPlan:
        return AttentionPlan(self.workload, self.sm, config)

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        """Each step has a fixed cost for its softmax, so steps are as long as they can be with no spill."""
        names = ("block_queries", "warp_queries", "block_keys", "block_depth")
        sizes = itertools.product((128, 64), (16, 32), (64, 32), (96, 64))
        configs = [self.adapt(dict(zip(names, one, strict=True))) for one in sizes]
        if safe := [config for config in configs if not self.plan(config).may_spill]:
            return max(safe, key=lambda config: (config["block_keys"], self.estimate(config)))
        return max(configs, key=self.estimate)

    def repair(self, config: Config) -> Config:
        fixed = dict(config)
        self.lower_to(fixed, "block_keys", self.workload.keys)
        # With many keys and few queries the work is in copying, so warps that have no query may stay to share it.
        copying = _COPYING_QUERIES if self.workload.keys > _FEW_KEYS else 1
        self.lower_to(fixed, "block_queries", max(self.workload.queries, copying))
        while self._shrink(fixed):
            pass
        return fixed

    def _shrink(self, config: dict[str, Value]) -> bool:
        """Takes one step toward the device's limits, if one is needed."""
        chunks = ceil_div(self.workload.depth, int(config["block_depth"]))
        config["block_depth"] = round_up(ceil_div(self.workload.depth, chunks), self._piece)
        config["warp_queries"] = min(int(config["warp_queries"]), int(config["block_queries"]))
        plan = self.plan(config)
        if plan.warps > _MAX_WARPS:
            return self.lower(config, "block_queries")
        if plan.shared_bytes > self.limits.shared_bytes_per_block:
            larger = 4 * plan.buffer_bytes > plan.shared_bytes
            return self.lower(
                config, *(("block_keys", "block_depth") if larger else ()), "block_queries", "block_depth"
            )
        if plan.scores.right.passes > _MAX_PASSES:
            return self.lower(config, "block_keys", "block_depth")
        if plan.registers <= MAX_REGISTERS:
            return False
        least = {**config, "warp_queries": 16, "block_keys": self._piece, "block_depth": self._piece}
        if plan.queries_in_registers and self.plan(least).registers > MAX_REGISTERS:
            config["queries_in"] = "shared"
            return True
        return self.lower(config, "warp_queries", "block_keys", "block_depth")

    def _busy_cycles(self, config: Config) -> float:
        """Rough cycles on the busiest SM: for multiplying, for shared memory, for the softmax and for waiting."""
        plan, rate = self.plan(config), products_a_cycle(self.sm, str(config["engine"]))
        scores, depth, engine = plan.scores, plan.chunks * plan.chunk, plan.scores.engine
        resident = self._resident_blocks(plan)
        blocks, area = ceil_div(plan.blocks, self.sms), scores.block_rows * plan.keys
        lines = 2 * plan.keys + (0 if plan.queries_in_registers else scores.warp_rows)
        shared_bytes = (plan.warps * lines * engine.fragment_reads + 2 * plan.keys) * depth * scores.dtype.item_bytes
        # An SM has 64 lanes for the softmax: some six instructions for each score, and a rescale for each sum.
        softmax = (6 * area + scores.block_rows * (depth + 80)) / 64
        work = math.hypot(2 * area * depth / rate, shared_bytes / shared_bytes_a_cycle(self.sm), softmax)
        # Each of four schedulers needs two warps, for one's softmax to overlap the other's products.
        issue_utilisation = min(1.0, plan.warps * min(blocks, resident) / 8) ** 0.7
        waiting = ceil_div(blocks, resident) * 2 * plan.chunks * _TILE_CYCLES
        steps = plan.values.steps
        if self.workload.is_causal:
            before = self.workload.keys - self.workload.queries if self.workload.causal_lower_right else 0
            mean_keys = (scores.row_tiles + 1) * scores.block_rows // 2 + max(0, before)
            steps = min(steps, ceil_div(mean_keys, plan.keys))
        return steps * math.hypot(blocks * work / issue_utilisation, waiting)

    def describe(self, config: Config) -> list[str]:
        plan = self.plan(config)
        place = "registers" if plan.queries_in_registers else "shared memory"
        return [
            f"Each of {plan.blocks} blocks takes {config['block_queries']} queries through the keys, "
            f"{plan.keys} at a time, with {plan.scores.engine.words}.",
            f"A warp has {config['warp_queries']} queries, in {place}. Its scores and sums stay in registers.",
            f"Keys and values pass through shared memory {plan.chunk} of the head dimension at a time.",
        ]

    def render(self, config: Config) -> Source:
        return AttentionSource(self.plan(config)).render()
