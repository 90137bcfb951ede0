"""The CUDA attention template: its knobs, limits, default and features."""

import functools
import itertools
import math

from tunefarm.core.errors import InputError
from tunefarm.core.index import ceil_div
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.attention_source import AttentionSource
from tunefarm.kernels.cuda.compiler import blocks_per_sm
from tunefarm.kernels.cuda.engines import ENGINE_NAMES, engines_for
from tunefarm.kernels.cuda.entry import checked_limits
from tunefarm.kernels.cuda.estimate import MAX_REGISTERS, products_a_cycle
from tunefarm.kernels.space import Knob, Source, Space, knob_features, word_features

_MAX_DEPTH = 128


class CudaAttention(Space):
    template = "cuda.attention"
    version = 1

    def __init__(self, workload: Attention, target: Target) -> None:
        self.workload, self.limits = workload.simplified(), checked_limits(workload, target)
        self.sm, self.sms = target.properties["sm"], target.properties["sms"]
        if workload.depth > _MAX_DEPTH:
            raise InputError(f"on a GPU, the head dimension may be at most {_MAX_DEPTH}; use bmm and softmax")
        engines = engines_for(workload.dtype, self.sm)
        self.knobs = (
            Knob("engine", engines),
            Knob("block_queries", (16, 32, 64, 128)),  # A warp takes 16.
            Knob("block_keys", (32, 64, 128)),
            Knob("layout", ("swizzled", "padded") if "mma" in engines else ("padded",)),
            Knob("prefetch", (False, True)),  # The next keys and values wait in registers.
        )
        self.words = word_features([Knob("engine", ("fma", "wmma", "mma")), Knob("layout", ("swizzled", "padded"))])

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        sizes = itertools.product((64, 32, 128, 16), (64, 32))
        return max(
            (self.adapt({"block_queries": queries, "block_keys": keys, "prefetch": True}) for queries, keys in sizes),
            key=self.estimate,
        )

    def repair(self, config: Config) -> Config:
        fixed = {**config, "layout": config["layout"] if config["engine"] == "mma" else "padded"}
        for name, least, extent in (
            ("block_keys", 32, self.workload.keys),
            ("block_queries", 16, self.workload.queries),
        ):
            while int(fixed[name]) > least and (int(fixed[name]) // 2 >= extent or self._too_large(fixed)):
                fixed[name] = int(fixed[name]) // 2
        fits = self._source(fixed).registers < MAX_REGISTERS and self.workload.keys > int(fixed["block_keys"])
        return {**fixed, "prefetch": bool(fixed["prefetch"]) and fits}

    def estimate(self, config: Config) -> float:
        """Rough cycles on the busiest SM, for multiplying, for shared memory and for waiting."""
        source, engine = self._source(config), str(config["engine"])
        plan, depth, item_bytes = source.scores, source.values.block_columns, source.scores.dtype.item_bytes
        resident = blocks_per_sm(self.limits, plan.threads, min(MAX_REGISTERS, source.registers), source.shared_bytes)
        blocks, keys, rate = ceil_div(source.blocks, self.sms), plan.block_columns, products_a_cycle(self.sm, engine)
        warp_bytes = item_bytes * (2 * keys * depth + 16 * depth + 32 * keys) + 128 * (keys + depth)
        shared = (plan.warps * warp_bytes + 2 * keys * depth * item_bytes) / (64 if self.sm == 75 else 128)
        issue_utilisation = min(1.0, plan.warps * min(blocks, max(1, resident)) / 8) ** 0.7
        busy = blocks * math.hypot(2 * plan.block_rows * keys * depth / rate, shared) / issue_utilisation
        waiting = ceil_div(blocks, max(1, resident)) * (150 if config["prefetch"] else 600)
        cycles = 3000 + source.values.steps * math.hypot(busy, waiting)
        return float(self.workload.flops / (2 * rate * self.sms) / cycles)

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        workload, source = self.workload, self._source(config)
        sizes = {"queries": workload.queries, "keys": workload.keys, "depth": workload.depth}
        return {
            **knob_features(config),
            **self.common_features(config, blocks_for_each_sm=source.blocks / self.sms, **sizes),
            "registers": (resources or {}).get("registers", source.registers),
            "shared_kb": source.shared_bytes / 1024,
            "mask": workload.mask,
            "causal": workload.causal,
            "sm": self.sm,
        }

    def describe(self, config: Config) -> list[str]:
        return [
            f"Each of {self._source(config).blocks} blocks takes {config['block_queries']} queries through the keys, "
            f"{config['block_keys']} at a time, with {ENGINE_NAMES[str(config['engine'])]}.",
            "Only one step's scores exist, in shared memory.",
            *(["The next keys and values are fetched meanwhile."] if config["prefetch"] else []),
        ]

    def render(self, config: Config) -> Source:
        return self._source(config).render()

    def _source(self, config: Config) -> AttentionSource:
        return AttentionSource(self.workload, self.sm, config)

    def _too_large(self, config: Config) -> bool:
        return self._source(config).shared_bytes > self.limits.shared_bytes_per_block
