"""The CUDA contraction templates, for plain FMAs and for tensor cores: their knobs, limits, default and features."""

import functools
import itertools
import math
from collections.abc import Iterator

from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.schedule import Config, Resources, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.compiler import blocks_per_sm
from tunefarm.kernels.cuda.engines import ENGINE_NAMES, engines_for
from tunefarm.kernels.cuda.entry import checked_limits
from tunefarm.kernels.cuda.estimate import MAX_REGISTERS, cycle_costs, guess_registers, products_a_cycle, total_cycles
from tunefarm.kernels.cuda.kernel import render_contraction
from tunefarm.kernels.cuda.plan import Plan
from tunefarm.kernels.space import Knob, Source, Space, knob_features, word_features
from tunefarm.kernels.view import View, matrix_view

TENSOR_TEMPLATE = "cuda.tensor_contraction"
_MAX_WARPS = 8
_MAX_PASSES = 48
_MAX_WORKSPACE_BYTES = 64 << 20
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_IDLE_SM_PENALTY = 1.3


class CudaContraction(Space):
    template = "cuda.contraction"
    version = 1

    def __init__(self, workload: Contraction, target: Target) -> None:
        self.limits, self.sm, self.sms = (
            checked_limits(workload, target),
            target.properties["sm"],
            target.properties["sms"],
        )
        self.workload = workload.simplified()
        self.view, tensor_cores = matrix_view(self.workload), workload.dtype.tensor_cores
        self.template = TENSOR_TEMPLATE if tensor_cores else self.template
        engines = engines_for(workload.dtype, self.sm)
        self.knobs = (
            Knob("engine", engines),
            Knob("block_rows", (16, 32, 64, 128, 256)),
            Knob("block_columns", (32, 64, 128, 256)),
            Knob("block_depth", (16, 32, 64, 128) if tensor_cores else (8, 16, 32)),  # The reduction step.
            Knob("warp_rows", (16, 32, 64)),
            Knob("warp_columns", (32, 64)),
            Knob("buffers", (1, 2)),  # Tiles in shared memory. Two save a barrier in each step.
            Knob("layout", ("swizzled", "padded") if "mma" in engines else ("padded",)),
            Knob("load_bytes", (4, 8, 16)),  # Upper bounds: sizes and strides may allow less.
            Knob("store_bytes", (4, 8, 16)),
            Knob("group_rows", (1, 2, 4, 8)),  # The order of the blocks.
            Knob("split_depth", _SPLITS),
            *([Knob("pack_along", ("outputs", "depth"))] if workload.constant else []),  # Which way its lines run.
        )
        self.words = word_features(self.knobs) | {"pack_along=outputs", "pack_along=depth"}
        self.words |= {"engine=mma", "layout=swizzled"} if tensor_cores else set()

    def plan(self, config: Config) -> Plan:
        if not self.workload.constant:
            return Plan(self.workload, self.view, self.sm, config)
        return Plan(*self._packed[config["pack_along"]], self.sm, config)

    @functools.cached_property
    def _packed(self) -> dict[Value, tuple[Contraction, View]]:
        """The workload as its kernel sees it, for each layout of its packed constant."""
        indices, term = self.workload.indices, self.workload.terms[self.workload.constant]
        found: dict[Value, tuple[Contraction, View]] = {}
        for along, last in (("outputs", indices.rows + indices.columns), ("depth", indices.summed)):
            packed = self.workload.with_constant_as("".join(sorted(term, key=last.__contains__)))
            found[along] = packed, matrix_view(packed)
        return found

    def render(self, config: Config) -> Source:
        return render_contraction(self.plan(config))

    def describe(self, config: Config) -> list[str]:
        plan = self.plan(config)
        return [
            f"Each of {plan.blocks} blocks computes {plan.block_rows} × {plan.block_columns} outputs, and each of its "
            f"warps {plan.warp_rows} × {plan.warp_columns}, with {ENGINE_NAMES[plan.engine]}.",
            f"It steps through the sum {plan.block_depth} at a time, in {('one', 'two')[plan.buffers - 1]} "
            f"{config['layout']} buffer{'s' if plan.buffers > 1 else ''} of shared memory.",
            f"Loads move {config['load_bytes']} bytes, and stores {config['store_bytes']}.",
            *(
                [f"Split-K cuts the sum in {plan.splits}, and a second kernel adds the parts."]
                if plan.splits > 1
                else []
            ),
        ]

    def repair(self, config: Config) -> Config:
        fixed = dict(config)
        if fixed["engine"] != "mma":
            fixed["layout"] = "padded"
        for axis, name in (("row", "block_rows"), ("column", "block_columns"), ("depth", "block_depth")):
            while int(fixed[name]) // 2 >= self.view.extents[axis] and self._halve(fixed, name):
                pass
        while self._shrink(fixed):
            pass
        plan = self.plan(fixed)
        fixed["split_depth"] = next(most for most in _SPLITS if most >= plan.splits)
        fixed["group_rows"] = math.gcd(plan.group, plan.row_tiles) if plan.column_tiles > 1 else 1
        fixed["load_bytes"] = max(4, *(one.width * one.tensor.item_bytes for one in (plan.left, plan.right)))
        fixed["store_bytes"] = max(4, plan.out_width * self.view.out.item_bytes)
        if plan.steps == 1:
            fixed["buffers"] = 1
        return fixed

    def _halve(self, config: dict[str, Value], *names: str) -> bool:
        """Lowers the first of these knobs that can go lower."""
        for knob in sorted(
            (knob for knob in self.knobs if knob.name in names), key=lambda knob: names.index(knob.name)
        ):
            if position := knob.values.index(config[knob.name]):
                config[knob.name] = knob.values[position - 1]
                return True
        return False

    def _shrink(self, config: dict[str, Value]) -> bool:
        """Takes one step toward the device's limits, if one is needed."""
        for side in ("rows", "columns"):
            config[f"warp_{side}"] = min(int(config[f"warp_{side}"]), int(config[f"block_{side}"]))
        plan = self.plan(config)
        blocks = sorted(("block_rows", "block_columns"), key=lambda name: -int(config[name]))
        if plan.warps > _MAX_WARPS:
            return self._halve(config, *blocks)
        if plan.shared_bytes > self.limits.shared_bytes_per_block:
            return self._halve(config, "buffers", "block_depth", *blocks)
        if plan.left.passes + plan.right.passes > _MAX_PASSES or guess_registers(plan) > MAX_REGISTERS + 16:
            return self._halve(config, "block_depth", "warp_rows", "warp_columns")
        return plan.workspace_bytes > _MAX_WORKSPACE_BYTES and self._halve(config, "split_depth")

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        free = ("block_rows", "block_columns", "block_depth", "warp_rows", "warp_columns", "buffers", "split_depth")
        return self.best_guess(self._classic_tilings(), (*free, "pack_along"))

    def _classic_tilings(self) -> Iterator[Config]:
        common = {"buffers": 2, "load_bytes": 16, "store_bytes": 16, "group_rows": 4}
        common["block_depth"] = 64 // self.workload.dtype.arithmetic.item_bytes
        tilings = (
            (128, 128, 64, 64),
            (128, 128, 32, 64),
            (128, 64, 32, 32),
            (64, 64, 32, 32),
            (32, 64, 16, 32),
            (32, 32, 16, 32),
        )
        for tiling, splits in itertools.product(tilings, (1, 2, 4, 8, 32)):
            sizes = dict(zip(("block_rows", "block_columns", "warp_rows", "warp_columns"), tiling, strict=True))
            yield self.adapt({**common, **sizes, "split_depth": splits})

    def estimate(self, config: Config) -> float:
        return self._behaviour(self.plan(config), {})["estimate"]

    def _behaviour(self, plan: Plan, resources: Resources) -> dict[str, float]:
        """Uses ptxas's report where the schedule has been compiled, and a guess at it where it has not."""
        guess = guess_registers(plan)
        registers = int(resources.get("registers", min(guess, MAX_REGISTERS)))
        spill_bytes = resources.get("spill_bytes", 4 * max(0, guess - MAX_REGISTERS + 16))
        resident = max(1, blocks_per_sm(self.limits, plan.threads, registers, plan.shared_bytes))
        costs = cycle_costs(plan, self.sms, resident, spill_bytes)
        total = total_cycles(costs) * (_IDLE_SM_PENALTY if plan.blocks < self.sms else 1)
        return {
            "estimate": self.workload.flops / (2 * products_a_cycle(self.sm, plan.engine) * self.sms) / total,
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
        padded = plan.blocks * plan.block_rows * plan.block_columns * plan.steps * plan.block_depth
        return {
            **knob_features(config),
            **(behaviour := self._behaviour(plan, resources or {})),
            "estimate_over_default": behaviour["estimate"] / self.default_estimate,
            **{f"log_{name}": math.log2(size) for name, size in sizes.items()},
            "useful_share": self.workload.flops / 2 / padded,
            "warps": plan.warps,
            "copy_passes": plan.left.passes + plan.right.passes,
            "left_along_depth": plan.left.along_depth,
            "right_along_depth": plan.right.along_depth,
            "out_item_bytes": self.view.out.item_bytes,
            "gelu": self.workload.has_transcendental,
            "sm": self.sm,
            "sms": self.sms,
        }
