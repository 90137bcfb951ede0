"""What the two kinds of CUDA attention kernel share as spaces, so that their estimates and features compare."""

import math
from abc import abstractmethod

from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.attention.decoding_plan import DecodingPlan
from tunefarm.kernels.cuda.attention.tiled_plan import AttentionPlan
from tunefarm.kernels.cuda.compiler import MAX_REGISTERS, blocks_per_sm
from tunefarm.kernels.cuda.contraction.engines import engines_for
from tunefarm.kernels.cuda.cycles import LAUNCH_CYCLES, dram_cycles, products_a_cycle
from tunefarm.kernels.cuda.entry import checked_limits
from tunefarm.kernels.space import Space, knob_features


class AttentionMethod(Space):
    """One method has some of the template's knobs, and ignores the others in a config."""

    def __init__(self, workload: Attention, target: Target) -> None:
        self.workload, self.limits = workload, checked_limits(workload, target)
        self.sm, self.sms = target.properties["sm"], target.properties["sms"]

    @abstractmethod
    def plan(self, config: Config) -> AttentionPlan | DecodingPlan: ...

    @abstractmethod
    def _busy_cycles(self, config: Config) -> float:
        """Rough cycles on the busiest SM, if launches were free and DRAM's bandwidth had no limit."""

    def _resident_blocks(self, plan: AttentionPlan | DecodingPlan) -> int:
        return max(1, blocks_per_sm(self.limits, plan.threads, min(MAX_REGISTERS, plan.registers), plan.shared_bytes))

    def estimate(self, config: Config) -> float:
        """The share of the GPU's arithmetic peak."""
        workload = self.workload
        moving = dram_cycles(self.sm, self.sms, sum(one.size_bytes for one in workload.arguments))
        cycles = self.plan(config).launches * LAUNCH_CYCLES + math.hypot(self._busy_cycles(config), moving)
        rate = products_a_cycle(self.sm, engines_for(workload.dtype, self.sm)[0])
        return float(workload.flops / (2 * rate * self.sms) / cycles)

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        """Returns the features that depend on the schedule."""
        plan = self.plan(config)
        return {
            **knob_features({knob.name: config[knob.name] for knob in self.knobs}),
            "log_blocks_for_each_sm": math.log2(plan.blocks / self.sms),
            "launches": plan.launches,
            "registers": (resources or {}).get("registers", plan.registers),
            "shared_kb": plan.shared_bytes / 1024,
        }
