"""The CPU contraction template: its knobs, limits, default and features."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

from tunefarm.core.index import ceil_div
from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.schedule import Config, Resources, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cpu.caches import caches_of
from tunefarm.kernels.cpu.contraction.estimate import cycle_costs
from tunefarm.kernels.cpu.contraction.plan import STRETCH, Plan, even_block
from tunefarm.kernels.cpu.contraction.source import render_contraction
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.space import Knob, Source, Space, knob_features, word_features
from tunefarm.kernels.view import View, matrix_view

_BLOCKS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
_SWITCH = (False, True)
OwnWorkload = TypeVar("OwnWorkload", bound=Product)


class CpuProduct(Space, Generic[OwnWorkload]):
    """Contractions and convolutions differ in their views alone."""

    template = "cpu.contraction"
    version = 1
    guided = True

    def __init__(self, workload: OwnWorkload, target: Target) -> None:
        self.workload, self.isa = workload.simplified(), isa_of(target)
        self.caches = caches_of(target)
        self.views = self._ranged_views() if workload.ranges else self._useful_views()
        threads = workload.threads
        splits = tuple(count for count in range(1, threads + 1) if threads % count == 0)
        splits += (2 * threads, 4 * threads, 8 * threads) if threads > 1 else ()  # Small parts can be stolen.
        self.knobs = (
            Knob("vectorise", tuple(self.views)),  # The axis that vectors run along.
            Knob("tile_rows", (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16)),
            Knob("tile_vectors", (1, 2, 3, 4, 5, 6, 7, 8)),
            Knob("block_rows", _BLOCKS),  # Upper bounds: an axis is cut into equal blocks of whole tiles.
            Knob("block_columns", _BLOCKS),
            Knob("block_depth", _BLOCKS),
            Knob("order", ("nkm", "mkn")),  # The block loops, outermost first.
            Knob("sweep", ("down", "across")),  # Where the next tile of a block lies.
            Knob("pack_left", _SWITCH),
            Knob("pack_right", ("none", "ahead", "fused")),  # In a pass of its own, or by the first tiles.
            Knob("unroll", (1, 2, 4)),
            Knob("prefetch_left", _SWITCH),
            Knob("prefetch_right", ("none", "near", "far", "across")),
            Knob("prefetch_block", _SWITCH),
            Knob("prefetch_out", ("none", "this", "next")),
            Knob("split_rows", splits),  # Threads share the batch, with each matrix cut into this many parts.
            Knob("split_columns", splits),
        )
        self.words = word_features([*self.knobs, Knob("vectorise", ("columns", "rows", "depth", "batch"))])

    @abstractmethod
    def _useful_views(self) -> dict[str, View]:
        """The view for each value of `vectorise`."""

    @abstractmethod
    def _ranged_view(self) -> View: ...

    def _ranged_views(self) -> dict[str, View]:
        """Vectors never run along a range. With a constant there is one choice, since it decides the packed layout."""
        view = self._ranged_view()
        columns, depth = view.extents["column"], view.extents["depth"]
        axes = ["columns", "depth"] if columns < 4 * self.isa.lanes and depth > 1 else ["columns"]
        if self.workload.constant:
            axes = ["depth" if 2 * columns <= self.isa.lanes <= depth else "columns"]
        return dict.fromkeys(axes, view)

    def plan(self, config: Config) -> Plan:
        return Plan(self.workload, self.views[str(config["vectorise"])], self.isa, config)

    def render(self, config: Config) -> Source:
        return render_contraction(self.plan(config))

    def describe(self, config: Config) -> list[str]:
        plan = self.plan(config)
        left, right = plan.view.left.name, plan.view.right.name
        ahead = {
            f"operand {left}": "prefetch_left",
            f"operand {right}": "prefetch_right",
            f"{right}'s next block": "prefetch_block",
            "the output": "prefetch_out",
        }
        fetched = [what for what, knob in ahead.items() if config[knob] not in (False, "none")]
        return [
            f"A tile of {plan.tile_rows} × {plan.tile_columns} outputs stays in "
            f"{plan.tile_rows * plan.tile_vectors} of {self.isa.registers} registers, "
            f"with vectors along the {config['vectorise']}.",
            f"A cache block, in whole tiles, has {plan.block_rows} × {plan.block_columns} outputs "
            f"and a depth of {plan.block_depth}.",
            *self._packing_words(plan),
            f"It prefetches {', '.join(fetched) or 'nothing'}.",
            *([f"{plan.threads} threads share {plan.tasks} tasks."] if plan.threads > 1 else []),
        ]

    def _packing_words(self, plan: Plan) -> list[str]:
        sides = (plan.view.left.name, plan.pack_left), (plan.view.right.name, plan.pack_right)
        return [
            f"{name} is packed {'once, beforehand' if name == self.workload.constant else 'block by block'}."
            for name, packs in sides
            if packs
        ]

    def repair(self, config: Config) -> Config:
        fixed = dict(config)
        self._fit_tile(fixed)
        self._fit_packing(fixed)
        plan = self.plan(fixed)
        self._fit_blocks(fixed, plan)
        self._fit_prefetches(fixed, plan)
        return fixed

    def _fit_tile(self, config: dict[str, Value]) -> None:
        """Shrinks the tile to the matrix, and until its accumulators and one step's operands fit the registers."""
        extents, dot = self.views[str(config["vectorise"])].extents, config["vectorise"] == "depth"
        rows = min(int(config["tile_rows"]), extents["row"])
        vectors = min(int(config["tile_vectors"]), ceil_div(extents["column"], 1 if dot else self.isa.lanes))
        while rows * vectors + (rows if dot else vectors) + 1 > self.isa.registers:
            rows, vectors = (rows - 1, vectors) if rows > 1.5 * vectors else (rows, vectors - 1)
        config.update(tile_rows=rows - (rows > 10 and rows % 2), tile_vectors=vectors)

    def _fit_packing(self, config: dict[str, Value]) -> None:
        view = self.views[str(config["vectorise"])]
        if config["pack_right"] == "fused" and (
            config["vectorise"] == "depth" or view.right.strides["column"].step != 1
        ):
            config["pack_right"] = "ahead"
        if self.workload.constant:
            config.update({"pack_left": True} if view.left.name == self.workload.constant else {"pack_right": "ahead"})
        if config["vectorise"] == "batch":
            config["pack_left"] = False
        elif not view.left.is_raw_float32 and config["vectorise"] != "depth":
            config["pack_left"] = True  # Converting one element for each broadcast would cost more than the FMAs.

    def _fit_blocks(self, config: dict[str, Value], plan: Plan) -> None:
        """Gives each block knob the smallest value that makes the same blocks."""
        for name, extent, multiple in (
            ("block_rows", plan.part_rows, plan.tile_rows),
            ("block_columns", plan.part_columns, plan.tile_columns),
            ("block_depth", plan.depth, plan.depth_multiple),
        ):
            config[name] = _smallest_equal_block(extent, int(config[name]), multiple)
        if plan.row_parts == 1:
            config["split_rows"] = 1
        if plan.column_parts == 1:
            config["split_columns"] = 1
        if plan.block_rows == plan.tile_rows or plan.block_columns == plan.tile_columns:
            config["sweep"] = "down" if plan.block_columns == plan.tile_columns else "across"

    def _fit_prefetches(self, config: dict[str, Value], plan: Plan) -> None:
        view, short = plan.view, plan.dot or plan.block_depth < STRETCH
        if short or plan.pack_left or view.left.strides["depth"].step != 1 or plan.rows == plan.tile_rows:
            config["prefetch_left"] = False
        if short or not plan.ahead_lines:
            config["prefetch_block"] = False
        scattered = not plan.pack_right and view.right.strides["column"].step != 1
        if plan.dot or scattered or (config["pack_right"] == "ahead" and config["prefetch_right"] == "across"):
            config["prefetch_right"] = "none"
        if plan.dot or view.out.strides["column"].step != 1:
            config["prefetch_out"] = "none"
        elif short and config["prefetch_out"] == "next":
            config["prefetch_out"] = "this"

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        free = [knob.name for knob in self.knobs if knob.name not in ("prefetch_right", "prefetch_block", "unroll")]
        return self.best_guess(self.classic_layouts(), free)

    def classic_layouts(self) -> Iterator[Config]:
        threads, vectors = self.workload.threads, 4 if self.isa.registers == 32 else 2
        loops: Config = {"tile_rows": 6, "tile_vectors": vectors, "block_rows": 8192, "sweep": "across", "unroll": 2}
        common: Config = {**loops, "block_depth": 512, "prefetch_left": True, "prefetch_out": "next"}
        panels: Config = {"pack_right": "fused", "block_columns": 128}
        few_rows: Config = {"block_columns": 8192, "tile_rows": 8, "tile_vectors": vectors * 3 // 4}
        ahead: Config = {
            **panels,
            "prefetch_block": True,
            "prefetch_right": "none" if self.workload.constant else "near",
        }
        layouts: tuple[Config, ...] = (
            panels,
            ahead,
            {**ahead, "tile_rows": 4, "tile_vectors": vectors * 3 // 2},
            {**panels, "block_columns": 8},
            {**panels, "block_depth": 8192, "prefetch_left": False},
            {**panels, "block_columns": 8192},
            {**ahead, "block_columns": 8192},
            {**panels, "pack_left": True, "order": "mkn", "block_rows": 192},
            {**few_rows, "block_depth": 8},
            {**few_rows, "block_depth": 16, "prefetch_right": "across", "prefetch_out": "none"},
            {**few_rows, "block_depth": 32},
            {**few_rows, "block_depth": 96, "sweep": "down", "prefetch_right": "far", "tile_rows": 6},
            {**few_rows, "block_depth": 8192},
            {"block_columns": 8192, "block_depth": 8192, "tile_rows": 4},
            {**panels, "block_depth": 8192, "tile_rows": 3, "tile_vectors": 4, "sweep": "down", "unroll": 4},
            {"block_columns": 8192, "block_depth": 8192, "tile_rows": 4, "tile_vectors": 8},
        )
        if self.workload.constant:
            common = {**common, "prefetch_block": True}
        choices = itertools.product(self.views, layouts, ("", "split_rows", "split_columns"))
        adapted = (self.adapt({**common, **own, "vectorise": axis, split: threads}) for axis, own, split in choices)
        yield from {tuple(config.values()): config for config in adapted}.values()

    def estimate(self, config: Config) -> float:
        return self._ideal_cycles / sum(cycle_costs(self.plan(config), self.caches).values())

    @functools.cached_property
    def _ideal_cycles(self) -> float:
        return self.workload.flops / (4 * self.isa.lanes * self.workload.threads)

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        plan = self.plan(config)
        costs = cycle_costs(plan, self.caches)
        total, view = sum(costs.values()), plan.view
        sizes = {
            "batch": plan.batch,
            "rows": plan.rows,
            "columns": plan.columns,
            "depth": plan.depth,
            "block_rows": plan.block_rows,
            "block_columns": plan.block_columns,
            "block_depth": plan.block_depth,
            "row_blocks": plan.part_rows / plan.block_rows,
            "column_blocks": plan.part_columns / plan.block_columns,
            "depth_blocks": plan.depth_blocks,
            "panel_in_l1": 4 * plan.block_depth * plan.tile_columns / self.caches.l1_bytes,
            "left_block_in_l2": 4 * plan.block_depth * plan.block_rows / self.caches.l2_bytes,
            "right_block_in_l2": 4 * plan.block_depth * plan.block_columns / self.caches.l2_bytes,
            "left_depth_step": 1 + view.left.strides["depth"].step,
            "right_depth_step": 1 + view.right.strides["depth"].step,
            "out_row_step": 1 + view.out.strides["row"].step,
        }
        return {
            **knob_features({name: value for name, value in config.items() if not name.startswith("block")}),
            **{f"log_{name}": math.log2(size) for name, size in sizes.items()},
            **{f"{cause}_share": cycles / total for cause, cycles in costs.items()},
            "estimate": self._ideal_cycles / total,
            "estimate_over_default": self._ideal_cycles / total / self.default_estimate,
            "accumulators": plan.tile_rows * plan.tile_vectors,
            "loads_per_fma": 1 / plan.tile_rows + 1 / plan.tile_vectors,
            "edge_rows": plan.rows % plan.tile_rows / plan.rows,
            "edge_columns": plan.columns % plan.tile_columns / plan.columns,
            "lanes": self.isa.lanes,
            "threads": plan.threads,
            "constant": bool(plan.prepacked),
            "item_bytes": view.left.item_bytes,
            "gelu": self.workload.has_transcendental,
        }


class CpuContraction(CpuProduct[Contraction]):
    def _useful_views(self) -> dict[str, View]:
        """Other axes than the columns are offered where the columns are few, or scattered in some tensor."""
        plain = matrix_view(self.workload)
        views, extents, lanes = {"columns": plain}, plain.extents, self.isa.lanes
        narrow = extents["column"] < 4 * lanes
        awkward = narrow or plain.right.strides["column"].step != 1 or plain.out.strides["column"].step != 1
        if awkward and extents["row"] > 1:
            views["rows"] = matrix_view(self.workload, swapped=True)
        if extents["depth"] > 1 and (narrow or (awkward and extents["row"] < 4 * lanes)):
            views["depth"] = plain
        if (
            extents["batch"] > 1
            and not self.workload.constant
            and (extents["column"] < 4 or any(tensor.strides["batch"].step == 1 for tensor in plain.tensors.values()))
        ):
            views["batch"] = matrix_view(self.workload, batch_as_columns=True)
        return views

    def _ranged_view(self) -> View:
        return matrix_view(self.workload)


@functools.lru_cache(maxsize=4096)
def _smallest_equal_block(extent: int, most: int, multiple: int) -> int:
    size = even_block(extent, most, multiple)
    return next(value for value in _BLOCKS if even_block(extent, value, multiple) == size)
