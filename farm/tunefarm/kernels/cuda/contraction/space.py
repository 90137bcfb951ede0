"""The CUDA contraction templates, for plain FMAs and for tensor cores: their knobs, limits, default and features."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from tunefarm.core.index import bounds, evaluator, next_power_of_two
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.schedule import Config, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.compiler import MAX_REGISTERS
from tunefarm.kernels.cuda.contraction.base_space import FEW_ROWS, OwnWorkload, ProductSpace
from tunefarm.kernels.cuda.contraction.engines import ENGINES
from tunefarm.kernels.cuda.contraction.estimate import guess_registers, kernel_counts
from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.contraction.source import render_contraction
from tunefarm.kernels.cuda.cycles import cycle_costs
from tunefarm.kernels.space import Knob, Source, word_features
from tunefarm.kernels.view import View, matrix_view

TENSOR_TEMPLATE = "cuda.tensor_contraction"
_MAX_WARPS = 8
_MAX_PASSES = 48
_MAX_BLOCK_COLUMNS = 256
_MAX_WORKSPACE_BYTES = 64 << 20
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_TILING = ("block_rows", "block_columns", "warp_rows", "warp_columns")
_CLASSIC_TILINGS = (
    (128, 256, 64, 64),
    (128, 128, 64, 64),
    (128, 128, 32, 64),
    (128, 64, 32, 32),
    (64, 64, 32, 32),
    (32, 64, 16, 32),
    (32, 32, 16, 32),
)


class CudaProduct(ProductSpace[OwnWorkload, Plan]):
    """Contractions and convolutions differ in their views, and in how a constant may be packed."""

    template = "cuda.contraction"
    version = 2

    def __init__(self, workload: OwnWorkload, target: Target) -> None:
        super().__init__(workload, target)
        self.view, tensor_cores = self._view(), workload.tensor_cores
        self.template = TENSOR_TEMPLATE if tensor_cores else self.template
        self._engine = ENGINES[self.engines[0]]
        columns = tuple(size for size in (16, 32, 64, 128, 256) if size >= self._engine.piece_columns)
        self.knobs = (
            Knob("engine", self.engines),
            Knob("block_rows", (16, 32, 64, 128, 256)),
            Knob("block_columns", columns),
            Knob("block_depth", (16, 32, 64, 128, 256, 512) if tensor_cores else (8, 16, 32, 64, 128, 256)),
            Knob("block_batch", (1, 2, 4, 8, 16, 32, 64)),  # Small matrices that share a tile.
            Knob("warp_rows", (16, 32, 64)),
            Knob("warp_columns", columns[:-2]),
            Knob("depth_warps", (1, 2, 4, 8)),  # Sliced-K: warps that share out each step of the reduction.
            Knob("buffers", (1, 2)),  # Tiles in shared memory. Two save a barrier in each step.
            Knob("layout", self._engine.layouts),
            Knob("load_bytes", (4, 8, 16)),  # Upper bounds: sizes and strides may allow less.
            Knob("store_bytes", (4, 8, 16)),
            Knob("group_rows", (1, 2, 4, 8)),  # The order of the blocks.
            Knob("split_depth", _SPLITS),
            *self._packing_knobs(target),
        )
        self.words = word_features(self.knobs) | {"pack_along=outputs", "pack_along=depth"}
        self.words |= {"engine=m8n8k4", "engine=mma", "layout=padded"} if tensor_cores else set()

    @abstractmethod
    def _view(self) -> View: ...

    @abstractmethod
    def _packing_knobs(self, target: Target) -> list[Knob]:
        """These knobs say which way a constant's lines run. All of a range's variants read one packed copy."""

    def render(self, config: Config) -> Source:
        return render_contraction(self.plan(config))

    def describe(self, config: Config) -> list[str]:
        plan = self.plan(config)
        work = f"{plan.block_rows} × {plan.block_columns} outputs"
        work = f"{plan.block_batch} matrices" if plan.block_batch > 1 else work
        sentences = [
            f"Each of {plan.blocks} blocks computes {work}, and each of its "
            f"warps {plan.warp_rows} × {plan.warp_columns}, with {plan.engine.words}.",
            f"It steps through the sum {plan.block_depth} at a time, in {('one', 'two')[plan.buffers - 1]} "
            f"{config['layout']} buffer{'s' if plan.buffers > 1 else ''} of shared memory.",
            f"Loads move {config['load_bytes']} bytes, and stores {config['store_bytes']}.",
        ]
        if plan.depth_warps > 1:
            sentences.append(f"{plan.depth_warps} warps share out each step, and the block adds their sums.")
        if plan.splits > 1:
            sentences.append(f"Split-K cuts the sum in {plan.splits}, and a second kernel adds the parts.")
        return sentences

    def repair(self, config: Config) -> Config:
        fixed = dict(config)
        for axis, name in (("batch", "block_batch"), ("depth", "block_depth")):
            self.lower_to(fixed, name, self.view.extents[axis])
        while self._shrink(fixed):
            pass
        plan = self.plan(fixed)
        fixed["split_depth"] = next(most for most in _SPLITS if most >= plan.splits)
        group = math.gcd(plan.group, plan.row_tiles) if isinstance(plan.dynamic_row_tiles, int) else plan.group
        fixed["group_rows"] = group if plan.column_tiles > 1 else 1
        if not (plan.left.unaligned or plan.right.unaligned):
            fixed["load_bytes"] = max(4, *(one.width * one.tensor.item_bytes for one in (plan.left, plan.right)))
        if not plan.out_unaligned:
            fixed["store_bytes"] = max(4, plan.out_width * self.view.out.item_bytes)
        if plan.steps == 1:
            fixed["buffers"] = 1
        return fixed

    def _fit_tiles(self, config: dict[str, Value]) -> None:
        """No tile is larger than its matrices need, and matrices share one only if a warp holds whole ones."""
        extents = {"rows": self.view.extents["row"], "columns": self.view.extents["column"]}
        while True:
            for side, extent in extents.items():
                self.lower_to(config, f"block_{side}", extent * int(config["block_batch"]))
                config[f"warp_{side}"] = min(int(config[f"warp_{side}"]), int(config[f"block_{side}"]))
            bands = int(config["block_rows"]) // int(config["warp_rows"])
            in_a_warp, columns = int(config["block_batch"]) // bands, bands * int(config["warp_columns"])
            if config["block_batch"] == 1:
                return
            whole = all(0 < in_a_warp * extent <= int(config[f"warp_{side}"]) for side, extent in extents.items())
            if whole and columns <= _MAX_BLOCK_COLUMNS:
                config["block_columns"] = columns
                return
            self.lower(config, "block_batch")

    def _shrink(self, config: dict[str, Value]) -> bool:
        """Takes one step toward the device's limits, if one is needed."""
        self._fit_tiles(config)
        config["depth_warps"] = min(int(config["depth_warps"]), int(config["block_depth"]) // self._engine.slice_depth)
        plan = self.plan(config)
        blocks = sorted(("block_rows", "block_columns"), key=lambda name: -int(config[name]))
        blocks = ["block_batch"] if plan.block_batch > 1 else blocks
        if plan.warps > _MAX_WARPS:
            return self.lower(config, "depth_warps", *blocks)
        if plan.shared_bytes > self.limits.shared_bytes_per_block:
            return self.lower(config, "buffers", "block_depth", *blocks)
        if plan.left.passes + plan.right.passes > _MAX_PASSES or guess_registers(plan) > MAX_REGISTERS + 16:
            return self.lower(config, "block_depth", "warp_rows", "warp_columns")
        return bounds(plan.dynamic_workspace_bytes)[0] > _MAX_WORKSPACE_BYTES and self.lower(config, "split_depth")

    def serves(self, config: Config, sizes: Sequence[int]) -> bool:
        return evaluator(self.plan(config).dynamic_workspace_bytes, self.workload.ranges)(sizes) <= _MAX_WORKSPACE_BYTES

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        free = [*_TILING, "block_depth", "depth_warps", "buffers", "group_rows", "pack_along"]
        splits = (1,) if self.view.extents["row"] <= FEW_ROWS else (1, 2, 4, 8, 32)
        common = {"buffers": 2, "load_bytes": 16, "store_bytes": 16, "group_rows": 4}
        starts = (
            self.adapt({**common, **tiling, "split_depth": split})
            for tiling in self._classic_tilings()
            for split in splits
        )
        return self.best_guess(starts, [*free, "split_depth"] if splits[1:] else free)

    def _classic_tilings(self) -> Iterator[Config]:
        depth, narrowest = 64 // self.workload.arithmetic.item_bytes, self._engine.piece_columns

        def tiled(sizes: tuple[int, ...], **others: int) -> Config:
            return {**dict(zip(_TILING, sizes, strict=True)), "block_depth": depth, **others}

        yield from map(tiled, _CLASSIC_TILINGS)
        for columns in (narrowest, 64):
            yield tiled((16, columns, 16, columns), block_depth=8 * depth, depth_warps=8)
        rows, columns = (next_power_of_two(self.view.extents[axis]) for axis in ("row", "column"))
        warp_rows, warp_columns = max(16, rows), max(narrowest, columns)
        if max(rows, columns) <= 32:
            matrices = 4 * min(warp_rows // rows, warp_columns // columns)
            yield tiled((4 * warp_rows, 4 * warp_columns, warp_rows, warp_columns), block_batch=matrices)

    def guess_registers(self, plan: Plan) -> int:
        return guess_registers(plan)

    def costs(self, plan: Plan, resident_blocks: int, spill_bytes: float) -> dict[str, float]:
        return cycle_costs(kernel_counts(plan, self.sms, resident_blocks, spill_bytes))

    def template_features(self, plan: Plan) -> dict[str, float]:
        return {
            "copy_passes": plan.left.passes + plan.right.passes,
            "left_along_depth": plan.left.along_depth,
            "right_along_depth": plan.right.along_depth,
        }


class CudaContraction(CudaProduct[Contraction]):
    def _view(self) -> View:
        return matrix_view(self.workload)

    def _packing_knobs(self, target: Target) -> list[Knob]:
        workload = self.workload
        if workload.ranges and workload.constant:
            largest = CudaContraction(workload.at([size.high for size in workload.ranges]), target)
            return [Knob("pack_along", (largest.default()["pack_along"],))]
        return [Knob("pack_along", ("outputs", "depth"))] if workload.constant else []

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
