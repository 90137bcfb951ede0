"""The schedules of the decoding attention kernel, which splits the keys among blocks and warps (flash-decoding)."""

import math

from tunefarm.core.index import ceil_div
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.attention.decoding_plan import DecodingPlan
from tunefarm.kernels.cuda.attention.decoding_source import DecodingSource
from tunefarm.kernels.cuda.attention.method import AttentionMethod
from tunefarm.kernels.cuda.cycles import FITTED, products_a_cycle
from tunefarm.kernels.cuda.text import WARP
from tunefarm.kernels.space import Knob, Source

_SAFE_REGISTERS = 230
_CLASSIC = {"block_rows": 8, "lane_keys": 4, "split_keys": 128, "split_blocks": 4}
_OVERHEAD_STEPS = 2
"""Loading the queries and joining the warps' results cost about as much as so many steps."""


class DecodingAttention(AttentionMethod):
    def __init__(self, workload: Attention, target: Target) -> None:
        super().__init__(workload, target)
        self.knobs = (
            Knob("block_rows", (1, 2, 4, 8)),
            Knob("warps", (1, 2, 4, 8)),
            Knob("lane_keys", (1, 2, 4, 8)),
            Knob("split_keys", (32, 64, 128, 256, 512, 1024, 2048)),
            Knob("split_blocks", (1, 2, 3, 4, 6, 8)),
        )

    def plan(self, config: Config) -> DecodingPlan:
        return DecodingPlan(self.workload, self.sm, self.sms, config)

    def default(self) -> Config:
        """All of a group's heads share each load, and the splits make one wave. It serves any batch and any cache."""
        plans = [self.plan(self.repair({**_CLASSIC, "warps": warps})) for warps in (4, 2)]
        plan = next((one for one in plans if self._resident_blocks(one) > 1), plans[0])
        return self.adapt({**plan.config, "split_blocks": min(self._resident_blocks(plan), _CLASSIC["split_blocks"])})

    def repair(self, config: Config) -> Config:
        fixed, workload = dict(config), self.workload
        self.lower_to(fixed, "block_rows", workload.queries * workload.group)
        self.lower_to(fixed, "warps", ceil_div(workload.keys, self.plan(fixed).warp_keys))
        self.lower_to(fixed, "lane_keys", ceil_div(workload.keys, self.plan(fixed).teams))
        while self.plan(fixed).registers > _SAFE_REGISTERS:
            self.lower(fixed, "lane_keys", "block_rows")
        while self.plan(fixed).shared_bytes > self.limits.shared_bytes_per_block:
            self.lower(fixed, "warps")
        return {**fixed, "split_keys": max(int(fixed["split_keys"]), self.plan(fixed).block_keys)}

    def _busy_cycles(self, config: Config) -> float:
        """Counts cycles for the arithmetic, for L2, which serves each tile of rows anew, and for waiting."""
        plan, workload = self.plan(config), self.workload
        blocks, steps = ceil_div(plan.blocks, self.sms), ceil_div(workload.keys, plan.splits * plan.block_keys)
        # For each key a lane widens and multiplies two lines, shuffles its rows' scores and weights, and weighs one.
        instructions = plan.lane_keys * (2 * plan.lane_depth * (plan.rows + 1) + 3 * plan.rows + 20)
        warp_cycles = instructions * WARP / products_a_cycle(self.sm, "fma")
        arithmetic = blocks * plan.warps * (steps + _OVERHEAD_STEPS) * warp_cycles
        loaded_bytes = plan.blocks / plan.splits * 2 * workload.keys * workload.depth * workload.dtype.item_bytes
        waves = ceil_div(blocks, self._resident_blocks(plan))
        waiting = waves * (steps + _OVERHEAD_STEPS) * (FITTED.memory_latency + instructions)
        return math.hypot(arithmetic, loaded_bytes / self.sms / FITTED.l2_bytes_a_cycle, waiting)

    def describe(self, config: Config) -> list[str]:
        plan = self.plan(config)
        among = f"{plan.splits} blocks of {plan.warps} warps" if plan.splits > 1 else f"a block's {plan.warps} warps"
        joining = ["A second launch joins the blocks' partial results, in a fixed order."] if plan.splits > 1 else []
        return [
            f"Each of {plan.blocks} blocks takes {plan.rows} queries of one KV head's group, which share each load.",
            f"The keys are split among {among}. A warp takes {plan.warp_keys} at a time, with plain FMAs.",
            f"Keys and values go straight into registers, {plan.width * self.workload.dtype.item_bytes} bytes a load.",
            *joining,
        ]

    def render(self, config: Config) -> Source:
        plan = self.plan(config)
        return DecodingSource(plan).render(min(int(config["split_blocks"]), self._resident_blocks(plan)))
