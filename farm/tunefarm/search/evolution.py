"""Breeds candidates by mutation and crossover, so that no space is ever enumerated."""

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from tunefarm.core.schedule import Config
from tunefarm.core.workload import Array
from tunefarm.kernels.space import Space

Rank = Callable[[Sequence[Config]], Array]

_CROSSOVER = 0.1


class Population:
    """A set of legal configs, in the order in which they were added."""

    def __init__(self, space: Space, key: Callable[[Config], Hashable], rng: random.Random) -> None:
        self._space, self._key, self._rng = space, key, rng
        self._seen: set[Hashable] = set()
        self._allows: Rank | None = None
        self.configs: list[Config] = []

    def exclude(self, configs: Iterable[Config]) -> None:
        self._seen.update(map(self._key, configs))

    def add(self, configs: Iterable[Config]) -> None:
        new = []
        for config in configs:
            if (key := self._key(config)) not in self._seen:
                self._seen.add(key)
                new.append(config)
        self.configs += self._allowed(new)

    def restrict(self, allows: Rank) -> None:
        """Keeps only the configs that `allows` marks as true, now and from now on."""
        self._allows = allows
        self.configs = self._allowed(self.configs)

    def add_random(self, count: int) -> None:
        self.add(self._space.sample(self._rng) for _ in range(count))

    def add_offspring(self, parents: Sequence[Config], count: int) -> None:
        self.add(self._breed(parents) for _ in range(count if parents else 0))

    def best(self, rank: Rank, count: int) -> list[Config]:
        order = np.argsort(-rank(self.configs), kind="stable")[:count] if self.configs else ()
        return [self.configs[row] for row in order]

    def _allowed(self, configs: list[Config]) -> list[Config]:
        return list(itertools.compress(configs, self._allows(configs))) if self._allows and configs else configs

    def _breed(self, parents: Sequence[Config]) -> Config:
        rng = self._rng
        if rng.random() < _CROSSOVER:
            pair = rng.choice(parents), rng.choice(parents)
            return self._space.repair({name: rng.choice(pair)[name] for name in pair[0]})
        return self._space.mutate(rng.choice(parents), rng)
