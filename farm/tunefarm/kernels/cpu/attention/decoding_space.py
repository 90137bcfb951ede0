"""The CPU attention template for few queries on many keys. A schedule may also be the usual one, which packs them."""

import functools
from collections.abc import Sequence

from tunefarm.core.index import bounds, ceil_div, evaluator, largest
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config, Resources, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cpu.attention.decoding_source import DecodingSource
from tunefarm.kernels.cpu.attention.space import CpuAttention
from tunefarm.kernels.cpu.entry import THREAD_START_CYCLES
from tunefarm.kernels.space import Knob, Source, word_features

_FEW_QUERIES, _MAX_QUERIES = 16, 64
_MAX_DEPTH = 512
"""A task's queries and sums lie on its stack."""
_MAX_WORKSPACE_BYTES = 16 << 20
_BYTES_A_CYCLE = 6
_BLOCK_CYCLES, _TASK_CYCLES = 80, 150
_UNUSED: Config = {"tile_heads": 1, "split_keys": 1, "prefetch": False}


class CpuDecodingAttention(CpuAttention):
    template = "cpu.decoding_attention"
    version = 1

    def __init__(self, workload: Attention, target: Target) -> None:
        super().__init__(workload, target)
        self.knobs = (
            *self.knobs,  # Along the depth, `tile_depth` counts vectors.
            Knob("vectorise", ("queries", "depth")),
            Knob("tile_heads", tuple(count for count in range(1, 9) if workload.group % count == 0)),
            Knob("split_keys", (1, 2, 3, 4, 8, 16) if workload.threads > 1 else (1,)),
            Knob("prefetch", (False, True)),
        )
        self.words = word_features(self.knobs)

    def _source(self, config: Config) -> DecodingSource:
        return DecodingSource(self.workload, self.isa, config)

    @functools.cached_property
    def _default(self) -> Config:
        usual = {**self._packing_default(), **_UNUSED, "vectorise": "queries"}
        classic: Config = {
            "vectorise": "depth",
            "tile_keys": 4,
            "tile_depth": 8,
            "block_keys": 64,
            "unroll": 2,
            "prefetch": True,
        }
        starts = [self.adapt({**classic, "tile_heads": heads}) for heads in (8, 4, 2)]
        return max(usual, self.best_guess(starts, ("tile_heads", "split_keys")), key=self.estimate)

    def repair(self, config: Config) -> Config:
        if config["vectorise"] == "queries":
            return {**super().repair(config), **_UNUSED}
        fixed: dict[str, Value] = {**config, "tile_vectors": 1}
        heads, vectors = int(config["tile_heads"]), ceil_div(self.workload.depth, self.isa.lanes)
        if 2 * (heads + 1) > self.isa.registers:
            self.lower(fixed, "tile_heads")
        room = max(2, (self.isa.registers - 1) // (int(fixed["tile_heads"]) + 1))
        while (keys := int(fixed["tile_keys"])) > room or self.isa.lanes % keys:
            self.lower(fixed, "tile_keys")
        while int(fixed["tile_depth"]) > max(2, min(room, vectors)):
            self.lower(fixed, "tile_depth")
        self.lower_to(fixed, "block_keys", self.workload.keys)
        while bounds(self._source(fixed).workspace_bytes)[0] > _MAX_WORKSPACE_BYTES:
            self.lower(fixed, "split_keys")
        return fixed

    def serves(self, config: Config, sizes: Sequence[int]) -> bool:
        if config["vectorise"] == "queries":
            return True
        needs = self.workload.num_queries, self._source(config).workspace_bytes
        queries, size_bytes = (evaluator(one, self.workload.ranges)(sizes) for one in needs)
        return queries <= _MAX_QUERIES and size_bytes <= _MAX_WORKSPACE_BYTES

    def estimate(self, config: Config) -> float:
        """The share of the cycles that go to useful FMAs."""
        workload, lanes = self.workload, self.isa.lanes
        area, heads = workload.keys * ceil_div(workload.depth, lanes), workload.batch * workload.heads
        waiting = 2 * workload.keys * workload.depth * workload.dtype.item_bytes / _BYTES_A_CYCLE / workload.group
        if config["vectorise"] == "queries":
            vectors = ceil_div(workload.queries, lanes)
            work = vectors * workload.keys * workload.depth / super().estimate(config) + 3 * area / workload.group
            tasks, cycles = heads * ceil_div(vectors, int(config["tile_vectors"])), work + waiting
        else:
            tasks = largest(self._source(config).tasks)
            cycles = workload.queries * self._cycles_for_a_query(config) + waiting * (0.4 if config["prefetch"] else 1)
        threads = min(workload.threads, tasks)
        busiest = heads * cycles * ceil_div(tasks, threads) / tasks + (THREAD_START_CYCLES if threads > 1 else 0)
        return heads * workload.queries * area / workload.threads / busiest

    def _cycles_for_a_query(self, config: Config) -> float:
        workload, heads = self.workload, int(config["tile_heads"])
        vectors, load = ceil_div(workload.depth, self.isa.lanes), 2 if workload.dtype.conversion else 1

        def product(tile: int) -> float:
            return max(heads * tile + tile * (load - 1), heads + tile * load, 8) / 2 / (heads * tile)

        per_key = vectors * (product(int(config["tile_keys"])) + product(min(vectors, int(config["tile_depth"])))) + 4
        blocks = ceil_div(workload.keys, int(config["block_keys"]))
        return workload.keys * per_key + blocks * _BLOCK_CYCLES + int(config["split_keys"]) * _TASK_CYCLES

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        workload = self.workload
        return super().features(config, resources) | {"group": workload.group, "item_bytes": workload.dtype.item_bytes}

    def describe(self, config: Config) -> list[str]:
        if config["vectorise"] == "queries":
            return super().describe(config)
        splits = int(config["split_keys"])
        return [
            f"A task takes one query of {config['tile_heads']} heads, which share each load, through the keys, "
            f"{config['block_keys']} at a time.",
            f"Vectors run along the head dimension. Register tiles cover {config['tile_keys']} keys, and then "
            f"{config['tile_depth']} vectors of values.",
            *([f"The keys are split in {splits}, and the parts are joined at the end."] if splits > 1 else []),
        ]

    def render(self, config: Config) -> Source:
        return super().render(config) if config["vectorise"] == "queries" else self._source(config).render()


def attention_space(workload: Attention, target: Target) -> CpuAttention:
    few = bounds(workload.num_queries)[0] <= _FEW_QUERIES and workload.num_keys != workload.num_queries
    return (CpuDecodingAttention if few and workload.depth <= _MAX_DEPTH else CpuAttention)(workload, target)
