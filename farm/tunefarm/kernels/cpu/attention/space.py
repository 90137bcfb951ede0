"""The CPU attention template: its knobs, limits, default and features."""

import functools

from tunefarm.core.index import ceil_div
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.target import Target
from tunefarm.kernels.cpu.attention.source import AttentionSource
from tunefarm.kernels.cpu.caches import caches_of
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.space import Knob, Source, Space, knob_features

_KEY_BLOCKS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_SOFTMAX_CYCLES = 10
_TILE_CALL = 12


class CpuAttention(Space):
    template = "cpu.attention"
    version = 1
    guided = True

    def __init__(self, workload: Attention, target: Target) -> None:
        self.workload, self.isa, self._caches = workload.simplified(), isa_of(target), caches_of(target)
        self.knobs = (
            Knob("tile_vectors", (1, 2, 3, 4)),  # Of queries, which are all that a task takes.
            Knob("tile_keys", (2, 3, 4, 5, 6, 8, 12)),
            Knob("tile_depth", (2, 3, 4, 5, 6, 8, 12)),
            Knob("block_keys", _KEY_BLOCKS),  # An upper bound. Only one block's scores exist at a time.
            Knob("unroll", (1, 2, 4)),
        )

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        return self._packing_default()

    def _packing_default(self) -> Config:
        classic = {"tile_keys": 6, "tile_depth": 6, "block_keys": 96, "unroll": 2}
        starts = [self.adapt({**classic, "tile_vectors": vectors}) for vectors in (4, 3, 2)]
        return self.best_guess(starts, ("tile_keys", "tile_depth", "block_keys"))

    def repair(self, config: Config) -> Config:
        workload = self.workload
        vectors = min(int(config["tile_vectors"]), ceil_div(workload.queries, self.isa.lanes))
        fixed = {**config, "tile_vectors": vectors}
        for knob, extent in zip(self.knobs[1:3], (workload.keys, workload.depth), strict=True):
            most = max(2, min(int(config[knob.name]), extent, (self.isa.registers - 1) // vectors - 1))
            fixed[knob.name] = max(int(rows) for rows in knob.values if int(rows) <= most)
        blocks = ceil_div(workload.keys, int(config["block_keys"]))
        return {**fixed, "block_keys": next(most for most in _KEY_BLOCKS if ceil_div(workload.keys, most) == blocks)}

    def estimate(self, config: Config) -> float:
        """The share of the cycles that go to FMAs, for one vector of queries."""
        source, depth = AttentionSource(self.workload, self.isa, config), self.workload.depth
        vectors, keys = int(config["tile_vectors"]), source.block_keys

        def product(count: int, tile: int, steps: int) -> float:
            tiles = [rows for rows in [tile] * (count // tile) + [count % tile] if rows]
            return sum(steps * (max(rows * vectors, rows + vectors, 8) / 2 + 0.3) + _TILE_CALL for rows in tiles)

        block = product(keys, int(config["tile_keys"]), depth) + product(depth, int(config["tile_depth"]), keys)
        block = block / vectors + _SOFTMAX_CYCLES * keys + 2 * depth
        crowded = 4 * source.width * max(keys, depth) > 0.6 * self._caches.l1_bytes
        wasted = 1 + self.workload.is_causal * (source.width + keys) / (2 * self.workload.queries)
        cycles = ceil_div(self.workload.keys, keys) * block * (1 + 0.05 * crowded) * wasted
        return self.workload.keys * depth / cycles

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        workload = self.workload
        sizes = {"queries": workload.queries, "keys": workload.keys, "depth": workload.depth}
        return {
            **knob_features(config),
            **self.common_features(config, heads=workload.batch * workload.heads, **sizes),
            "mask": workload.mask,
            "causal": workload.is_causal,
            "lanes": self.isa.lanes,
            "threads": workload.threads,
        }

    def describe(self, config: Config) -> list[str]:
        source = AttentionSource(self.workload, self.isa, config)
        return [
            f"A task takes {source.width} queries through the keys, {source.block_keys} at a time.",
            f"Register tiles cover {config['tile_keys']} keys, and then {config['tile_depth']} values.",
        ]

    def render(self, config: Config) -> Source:
        return AttentionSource(self.workload, self.isa, config).render()
