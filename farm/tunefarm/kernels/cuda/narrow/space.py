"""The CUDA template for narrow weights: its two methods' knobs and limits, its default and its features."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence

from tunefarm.core.dtypes import BFLOAT16
from tunefarm.core.index import ceil_div, next_power_of_two
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.schedule import Config, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.compiler import REGISTERS_PER_SM
from tunefarm.kernels.cuda.contraction.base_space import FEW_ROWS, ProductSpace
from tunefarm.kernels.cuda.contraction.engines import ENGINES
from tunefarm.kernels.cuda.contraction.estimate import guess_registers, kernel_counts
from tunefarm.kernels.cuda.contraction.space import CudaContraction
from tunefarm.kernels.cuda.cycles import cycle_costs, issue_cycles
from tunefarm.kernels.cuda.narrow.dequantizing import decoding_instructions
from tunefarm.kernels.cuda.narrow.lanes import lanes_for
from tunefarm.kernels.cuda.narrow.layout import PANEL, RUN, SLAB, Layout
from tunefarm.kernels.cuda.narrow.streaming import render_streaming
from tunefarm.kernels.cuda.narrow.streaming_plan import StreamingPlan
from tunefarm.kernels.cuda.narrow.tiled import TiledPlan, render_narrow_tiles
from tunefarm.kernels.cuda.text import WARP
from tunefarm.kernels.space import Knob, Source, word_features

_STREAMING: dict[str, tuple[Value, ...]] = {
    "method": ("streaming", "tiles"),
    "block_rows": (1, 2, 4, 8, 16, 32),
    "block_columns": (32, 64, 128),
    "depth_warps": (1, 2, 4, 8, 16),
    "warp_depth": (32, 64, 96, 128, 192, 256),  # What a warp fetches at once.
    "buffers": (1, 2),  # Steps in registers. With two, the next is on its way while one is multiplied.
}
_MAX_WARPS = 16
_SAFE_REGISTERS = 240
_WARPS_OF_AN_SM = 12
_MAX_STREAMED_ROWS = 64
"""With more rows, streaming decodes each weight so often that the default is not left to the estimate."""
_MAX_LOADS = 32
"""The most loads of activations in one step, which bounds the length of the code."""
_PRODUCTS_OF_AN_INSTRUCTION = {"fma": WARP, "m8n8k4": 256, "mma": 1024}


def has_narrow_weight(workload: Contraction) -> bool:
    """Whether `b` is one constant matrix, of a type that must be decoded before it is multiplied."""
    decoded = bool(workload.weights) or workload.dtype is BFLOAT16
    return workload.constant == "b" and decoded and workload.extents[0] == 1


class _Tiles(CudaContraction):
    """The usual template's schedules, for whole panels of a packed weight."""

    def __init__(self, workload: Contraction, target: Target, layout: Layout) -> None:
        super().__init__(workload, target)
        self._layout, self.view = layout, layout.view
        own: dict[str, tuple[Value, ...]] = {
            "block_columns": (32, 64, 128, 256),
            "block_batch": (1,),
            "load_bytes": (16,),
        }
        self.knobs = [Knob(knob.name, own.get(knob.name, knob.values)) for knob in self.knobs]

    def _packing_knobs(self, target: Target) -> list[Knob]:
        return []

    def plan(self, config: Config) -> TiledPlan:
        return TiledPlan(self.workload, self.view, self.sm, config, self._layout)


class CudaNarrowContraction(ProductSpace[Contraction, StreamingPlan | TiledPlan]):
    """A knob that the method does not use stays at its first value."""

    template = "cuda.narrow_contraction"
    version = 1

    def __init__(self, workload: Contraction, target: Target) -> None:
        super().__init__(workload, target)
        self.layout = Layout(self.workload, self.engines[0])
        self.view, self._tiles = self.layout.view, _Tiles(workload, target, self.layout)
        self._min_rows = lanes_for(self.layout, self.sm).load_rows
        values = dict(_STREAMING)
        for knob in self._tiles.knobs:
            both = {*knob.values, *values.get(knob.name, ())}
            values[knob.name] = tuple(sorted(both, key=int)) if knob.name in values else knob.values
        self.knobs = [Knob(name, own) for name, own in values.items()]
        self.words = word_features(
            [*self.knobs, Knob("engine", tuple(ENGINES)), Knob("layout", ("swizzled", "padded"))]
        )

    def plan(self, config: Config) -> StreamingPlan | TiledPlan:
        return self._tiles.plan(config) if config["method"] == "tiles" else self._streaming(config)

    def _streaming(self, config: Config) -> StreamingPlan:
        return StreamingPlan(self.workload, self.view, self.sm, config, self.layout)

    def render(self, config: Config) -> Source:
        plan = self.plan(config)
        return render_narrow_tiles(plan) if isinstance(plan, TiledPlan) else render_streaming(plan)

    def serves(self, config: Config, sizes: Sequence[int]) -> bool:
        return config["method"] != "tiles" or self._tiles.serves(config, sizes)

    def describe(self, config: Config) -> list[str]:
        kept = f"The weights stay {self.workload.weights or self.workload.dtype} in memory"
        if isinstance(plan := self.plan(config), TiledPlan):
            return [f"{kept}, and a block decodes each tile once, into shared memory.", *self._tiles.describe(config)]
        ahead = ", one step ahead of its arithmetic" if plan.buffers > 1 else ""
        return [
            f"{kept}, and stream through registers in 16-byte loads.",
            f"Each of {plan.blocks} blocks computes {plan.block_rows} × {plan.block_columns} outputs, "
            f"with {ENGINES[self.layout.engine].words}.",
            f"Each of its warps fetches {plan.warp_depth} steps of {PANEL} columns at once{ahead}.",
            *(
                [f"{plan.depth_warps} warps share out the sum, and the block adds theirs."]
                if plan.depth_warps > 1
                else []
            ),
        ]

    def repair(self, config: Config) -> Config:
        unused = {knob.name: knob.values[0] for knob in self.knobs}
        if config["method"] == "tiles":
            return {**unused, **self._tiles.adapt(config), "method": "tiles"}
        fixed = unused | {name: Knob(name, values).nearest(config[name]) for name, values in _STREAMING.items()}
        self.lower_to(fixed, "block_rows", self.view.extents["row"])
        self.lower_to(fixed, "block_columns", self.layout.columns)
        fixed["block_rows"] = max(self._min_rows, int(fixed["block_rows"]))
        while self._shrink(fixed):
            pass
        return {**fixed, "buffers": 1} if self._streaming(fixed).steps == 1 else fixed

    def _shrink(self, config: dict[str, Value]) -> bool:
        """Takes one step toward a legal streaming schedule, in which every warp has work and every step is whole."""
        plan = self._streaming(config)
        if self.layout.slabs % plan.warp_slabs or (plan.activation_loads > _MAX_LOADS and plan.warp_slabs > 1):
            return self.lower(config, "warp_depth")
        if plan.warps > _MAX_WARPS or plan.block_depth > self.layout.slabs * SLAB:
            return self.lower(config, "depth_warps")
        if plan.shared_bytes > self.limits.shared_bytes_per_block:
            return self.lower(config, "depth_warps")
        if plan.registers > _SAFE_REGISTERS:
            return self.lower(config, "warp_depth", "buffers", "block_rows")
        return plan.registers * plan.threads > REGISTERS_PER_SM and self.lower(config, "depth_warps")

    def vary(self, config: Config, rng: random.Random) -> Config:
        """The other method starts from its own default, since it has little use for this one's values."""
        changed = super().vary(config, rng)
        return changed if changed["method"] == config["method"] else self._default_of[changed["method"]]

    def default(self) -> Config:
        if FEW_ROWS < (rows := self.view.extents["row"]) <= _MAX_STREAMED_ROWS:
            return max(self._default_of.values(), key=self.estimate)
        return self._default_of["streaming" if rows <= FEW_ROWS else "tiles"]

    @functools.cached_property
    def _default_of(self) -> dict[Value, Config]:
        streaming = self.best_guess(self._streaming_starts(), ("warp_depth", "buffers"))
        return {"streaming": streaming, "tiles": self.adapt({**self._tiles.default(), "method": "tiles"})}

    def _streaming_starts(self) -> Iterator[Config]:
        """Blocks are wide only if they outnumber the SMs, and have enough warps to hide each other's waits."""
        rows = self.view.extents["row"]
        for block_rows in (next_power_of_two(rows),) if rows <= FEW_ROWS else (FEW_ROWS, 2 * FEW_ROWS):
            panels = self.layout.panels * ceil_div(rows, block_rows)
            depth_warps = next_power_of_two(ceil_div(_WARPS_OF_AN_SM * self.sms, panels))
            for across, buffers in itertools.product((1, 2, 4), (1, 2)):
                if across == 1 or panels // across >= self.sms:
                    sizes = {"block_rows": block_rows, "block_columns": across * PANEL, "depth_warps": depth_warps}
                    yield self.adapt({"method": "streaming", **sizes, "warp_depth": 64, "buffers": buffers})

    def guess_registers(self, plan: StreamingPlan | TiledPlan) -> int:
        return guess_registers(plan) if isinstance(plan, TiledPlan) else plan.registers

    def costs(self, plan: StreamingPlan | TiledPlan, resident_blocks: int, spill_bytes: float) -> dict[str, float]:
        given = self.sms, resident_blocks, spill_bytes
        counts = kernel_counts(plan, *given) if isinstance(plan, TiledPlan) else plan.counts(*given)
        decoding = plan.block_columns * plan.block_depth / (WARP * RUN) * decoding_instructions(self.layout)
        arithmetic = decoding + plan.step_products / _PRODUCTS_OF_AN_INSTRUCTION[self.layout.engine]
        return {**cycle_costs(counts), "issue": issue_cycles(counts, arithmetic)}

    def template_features(self, plan: StreamingPlan | TiledPlan) -> dict[str, float]:
        return {
            "weight_bits": self.layout.bits,
            "log_group": math.log2(self.layout.group),
            "item_bytes": self.workload.dtype.item_bytes,
        }
