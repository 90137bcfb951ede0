"""The CPU template for products whose weight stays narrow in memory. Its loops and its knobs are the contraction's."""

import itertools
from collections.abc import Iterator

from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.schedule import Config, Resources, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cpu.contraction.narrow_weights import narrow_weights
from tunefarm.kernels.cpu.contraction.plan import Plan
from tunefarm.kernels.cpu.contraction.space import CpuContraction
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.space import Knob
from tunefarm.kernels.view import View, matrix_view

_NARROW_KNOB_VALUES: dict[str, tuple[Value, ...]] = {
    "pack_right": ("none", "ahead"),  # Decoded in the tiles' registers, or once for each block.
    "prefetch_block": (False,),
}


class CpuNarrowContraction(CpuContraction):
    template = "cpu.narrow_contraction"
    version = 1

    def __init__(self, workload: Contraction, target: Target) -> None:
        super().__init__(workload, target)
        self.knobs = tuple(Knob(knob.name, _NARROW_KNOB_VALUES.get(knob.name, knob.values)) for knob in self.knobs)

    def _useful_views(self) -> dict[str, View]:
        return {"columns": matrix_view(self.workload, a_left=True)}

    _ranged_views = _useful_views

    def _fit_packing(self, config: dict[str, Value]) -> None:
        if config["pack_right"] == "none" or not self.views["columns"].left.is_raw_float32:
            config["pack_left"] = True

    def _fit_prefetches(self, config: dict[str, Value], plan: Plan) -> None:
        asked = config["prefetch_right"]
        super()._fit_prefetches(config, plan)
        if plan.decodes_in_tiles:
            config.update(prefetch_right=asked, prefetch_out="none")

    def classic_layouts(self) -> Iterator[Config]:
        vectors = self.isa.registers // 8
        whole = dict.fromkeys(("block_rows", "block_columns", "block_depth"), 8192)
        streaming: Config = {**whole, "pack_right": "none", "order": "mkn", "sweep": "down", "prefetch_right": "near"}
        blocked: Config = {"pack_right": "ahead", "sweep": "across", "block_depth": 512, "block_columns": 128}
        layouts: tuple[Config, ...] = (
            {**streaming, "tile_rows": 2, "tile_vectors": 4},
            {**streaming, "tile_rows": 6, "tile_vectors": vectors},
            {**blocked, "tile_rows": 6, "tile_vectors": vectors, "block_rows": 8192},
            {**blocked, "tile_rows": 6, "tile_vectors": vectors, "block_rows": 192, "order": "mkn", "pack_left": True},
        )
        for layout, split in itertools.product(layouts, ("", "split_rows", "split_columns")):
            yield self.adapt({"unroll": 2, **layout, split: self.workload.threads})

    def _packing_words(self, plan: Plan) -> list[str]:
        where = "in the tiles' registers" if plan.decodes_in_tiles else "block by block, to float32"
        return [f"b is packed once, as {self.workload.weights or self.workload.dtype}, and is decoded {where}."]

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        weights = self.plan(config).weights
        assert weights
        own = {"weight_bits": weights.bits, "run": weights.run, "decode_operations": weights.decode_operations}
        return super().features(config, resources) | own


def contraction_space(workload: Contraction, target: Target) -> CpuContraction:
    narrow = narrow_weights(workload.simplified(), isa_of(target).lanes)
    return (CpuNarrowContraction if narrow else CpuContraction)(workload, target)
