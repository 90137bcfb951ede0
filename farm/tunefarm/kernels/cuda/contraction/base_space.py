"""What the CUDA templates for contractions share: how a plan's costs become an estimate and features."""

import math
from abc import abstractmethod
from typing import Generic, TypeVar

from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.compiler import MAX_REGISTERS, blocks_per_sm
from tunefarm.kernels.cuda.contraction.engines import engines_for
from tunefarm.kernels.cuda.contraction.plan import ProductPlan
from tunefarm.kernels.cuda.cycles import products_a_cycle, total_cycles
from tunefarm.kernels.cuda.entry import checked_limits
from tunefarm.kernels.space import Space, knob_features
from tunefarm.kernels.view import View

FEW_ROWS = 16
"""With this many rows or fewer, a second launch is a large part of the time, so a default has no split-K."""
OwnWorkload = TypeVar("OwnWorkload", bound=Product)
OwnPlan = TypeVar("OwnPlan", bound=ProductPlan)


class ProductSpace(Space, Generic[OwnWorkload, OwnPlan]):
    view: View

    def __init__(self, workload: OwnWorkload, target: Target) -> None:
        self.limits, self.workload = checked_limits(workload, target), workload.simplified()
        self.sm, self.sms = target.properties["sm"], target.properties["sms"]
        self.engines = engines_for(workload.arithmetic, self.sm)

    @abstractmethod
    def plan(self, config: Config) -> OwnPlan: ...

    @abstractmethod
    def guess_registers(self, plan: OwnPlan) -> int: ...

    @abstractmethod
    def costs(self, plan: OwnPlan, resident_blocks: int, spill_bytes: float) -> dict[str, float]:
        """Cycles on the busiest SM, by cause."""

    @abstractmethod
    def template_features(self, plan: OwnPlan) -> dict[str, float]: ...

    def estimate(self, config: Config) -> float:
        return self._occupancy_and_costs(self.plan(config), {})["estimate"]

    def _occupancy_and_costs(self, plan: OwnPlan, resources: Resources) -> dict[str, float]:
        """Uses ptxas's report where the schedule has been compiled, and a guess at it where it has not."""
        guess = self.guess_registers(plan)
        registers = int(resources.get("registers", min(guess, MAX_REGISTERS)))
        spill_bytes = resources.get("spill_bytes", 4 * max(0, guess - MAX_REGISTERS))
        resident = max(1, blocks_per_sm(self.limits, plan.threads, registers, plan.shared_bytes))
        total = total_cycles(costs := self.costs(plan, resident, spill_bytes))
        peak = 2 * products_a_cycle(self.sm, str(plan.config["engine"])) * self.sms
        return {
            "estimate": self.workload.flops / peak / total,
            "registers": registers,
            "spill_bytes": spill_bytes,
            "shared_kb": plan.shared_bytes / 1024,
            "resident_blocks": resident,
            "occupancy": resident * plan.threads / self.limits.threads_per_sm,
            "log_waves": math.log2(plan.blocks / (self.sms * resident)),
            **{f"{cause}_share": cycles / total for cause, cycles in costs.items()},
        }

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        plan = self.plan(config)
        sizes = {**self.view.extents, "steps": plan.steps, "blocks_for_each_sm": plan.blocks / self.sms}
        return {
            **knob_features(config),
            **(modelled := self._occupancy_and_costs(plan, resources or {})),
            "estimate_over_default": modelled["estimate"] / self.default_estimate,
            **{f"log_{name}": math.log2(size) for name, size in sizes.items()},
            "useful_share": self.workload.flops / 2 / (plan.blocks * plan.steps * plan.step_products),
            "warps": plan.warps,
            **self.template_features(plan),
            "out_item_bytes": self.view.out.item_bytes,
            "gelu": self.workload.has_transcendental,
            "sm": self.sm,
            "sms": self.sms,
        }
