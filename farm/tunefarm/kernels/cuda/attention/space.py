"""The CUDA attention template. Its `method` knob chooses between the tiled kernel and the decoding one."""

import functools
import random
from collections.abc import Sequence

from tunefarm.core.errors import InputError
from tunefarm.core.index import bounds, evaluator
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.attention.decoding_plan import DecodingPlan
from tunefarm.kernels.cuda.attention.decoding_space import DecodingAttention
from tunefarm.kernels.cuda.attention.method import AttentionMethod
from tunefarm.kernels.cuda.attention.tiled_plan import AttentionPlan
from tunefarm.kernels.cuda.attention.tiled_space import TiledAttention
from tunefarm.kernels.space import Knob, Source, Space, knob_features, word_features

_MAX_DEPTH = 256
_FEW_QUERIES = 16
"""The most queries for which the decoding kernel is proposed. In a range it serves twice as many."""
_METHOD = Knob("method", ("tiled", "decoding"))


class CudaAttention(Space):
    template = "cuda.attention"
    version = 3

    def __init__(self, workload: Attention, target: Target) -> None:
        self.workload = workload.simplified()
        self._tiled, self._decoding = TiledAttention(self.workload, target), DecodingAttention(self.workload, target)
        self.limits, self.sm, self.sms = self._tiled.limits, self._tiled.sm, self._tiled.sms
        if workload.depth > _MAX_DEPTH:
            raise InputError(f"on a GPU, the head dimension may be at most {_MAX_DEPTH}; use bmm and softmax")
        self.knobs = (_METHOD, *self._tiled.knobs, *self._decoding.knobs)
        self.words = {*word_features([_METHOD]), *self._tiled.words}
        self._may_decode = bounds(workload.num_queries)[0] <= _FEW_QUERIES

    def _method(self, config: Config) -> AttentionMethod:
        return self._tiled if config["method"] == "tiled" else self._decoding

    def plan(self, config: Config) -> AttentionPlan | DecodingPlan:
        return self._method(config).plan(config)

    @functools.cached_property
    def _defaults(self) -> Config:
        """The other method's knobs rest at these, so a change of method alone gives a good schedule."""
        return {**self._tiled.default(), **self._decoding.default()}

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        methods = _METHOD.values if self.workload.queries <= _FEW_QUERIES else ("tiled",)
        return max(({"method": method, **self._defaults} for method in methods), key=self.estimate)

    def repair(self, config: Config) -> Config:
        """A fixed size keeps any method, since a range's variants are judged there, and must be judged as they are."""
        if self.workload.ranges and not self._may_decode:
            config = {**config, "method": "tiled"}
        method = self._method(config)
        own = method.repair({knob.name: config[knob.name] for knob in method.knobs})
        return {"method": config["method"], **self._defaults, **own}

    def serves(self, config: Config, sizes: Sequence[int]) -> bool:
        queries = evaluator(self.workload.num_queries, self.workload.ranges)(sizes)
        return config["method"] == "tiled" or queries <= 2 * _FEW_QUERIES

    def sample(self, rng: random.Random) -> Config:
        return super().sample(rng) if self._may_decode else {**self.default(), **self._tiled.sample(rng)}

    def vary(self, config: Config, rng: random.Random) -> Config:
        """Changes the method or its own knobs, and never a knob of the other method."""
        method = self._method(config)
        if self._may_decode and rng.randrange(len(method.knobs) + 1) == 0:
            return {**config, "method": _METHOD.neighbour(config["method"], rng)}
        return method.vary(config, rng)

    def estimate(self, config: Config) -> float:
        return self._method(config).estimate(config)

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        workload = self.workload
        sizes = {"queries": workload.queries, "keys": workload.keys, "depth": workload.depth, "group": workload.group}
        return {
            **{knob.name: 0.0 for knob in self.knobs if not isinstance(knob.values[0], str)},
            **knob_features({"method": config["method"]}),
            **self._method(config).features(config, resources),
            **self.common_features(config, **sizes),
            "mask": workload.mask,
            "causal": workload.is_causal,
            "sm": self.sm,
        }

    def describe(self, config: Config) -> list[str]:
        return self._method(config).describe(config)

    def render(self, config: Config) -> Source:
        return self._method(config).render(config)
