"""Evolutionary search: breed schedules from the best ones, and pass on for measuring those that rank highest."""

import random
from collections.abc import Callable, Collection, Iterable, Sequence

from tunefarm.core.schedule import Config
from tunefarm.core.trial import Observation
from tunefarm.core.workload import Array
from tunefarm.kernels.space import Space

Rank = Callable[[Sequence[Config]], Array]

_GENERATIONS = 3
_OFFSPRING = 64
_PARENTS = 8
_STRANGERS = 32
_LAST_SAMPLES = 2000
_CROWDING = 0.03
_CLEAR_GAIN = 1.05


def propose(
    space: Space,
    rank: Rank,
    history: Sequence[Observation],
    taken: Collection[str],
    count: int,
    rng: random.Random,
    hints: Sequence[Config] = (),
) -> list[Config]:
    """Up to `count` schedules whose digests are not `taken`. The default and the hints come first.

    Fewer are returned only if no more can be found.
    """
    pool = _Pool(space, rank, taken)
    known = [space.default(), *hints]
    chosen = pool.add(known)[:count]
    timed = sorted((trial for trial in history if trial.latency_us), key=lambda trial: trial.latency_us or 0)
    fastest = [trial.config for trial in timed[:_PARENTS]] or known
    strangers = pool.add(space.sample(rng) for _ in range(_STRANGERS))
    neighbours = pool.add(space.mutate(rng.choice(fastest[:3]), rng) for _ in range(_OFFSPRING))
    for _ in range(_GENERATIONS):
        parents = [*fastest, *(pool.configs[digest] for digest in pool.best(_PARENTS))]
        pool.add(_breed(space, parents, rng) for _ in range(_OFFSPRING))
    if len(pool.configs) < count:
        pool.add(space.sample(rng) for _ in range(_LAST_SAMPLES))
    while len(chosen) < min(count, len(pool.configs)):
        # Some picks lean less on the ranking, which knows nothing of what has never been tried.
        draw = rng.random()
        group = strangers if draw < 0.1 else rng.sample(neighbours, min(4, len(neighbours))) if draw < 0.4 else []
        chosen.append(pool.pick(group, chosen))
    return [pool.configs[digest] for digest in chosen]


def predict(space: Space, rank: Rank) -> Config:
    """The best guess with no trial: the default, unless another schedule ranks clearly higher."""
    pool, rng = _Pool(space, rank, ()), random.Random(0)
    (default,) = pool.add([space.default()])
    pool.add(space.sample(rng) for _ in range(_OFFSPRING))
    for _ in range(2 * _GENERATIONS):
        parents = [pool.configs[digest] for digest in pool.best(_PARENTS)]
        pool.add(_breed(space, parents, rng) for _ in range(_OFFSPRING))
    (best,) = pool.best(1)
    return pool.configs[best if pool.scores[best] > _CLEAR_GAIN * pool.scores[default] else default]


def _breed(space: Space, parents: Sequence[Config], rng: random.Random) -> Config:
    first, second = rng.choice(parents), rng.choice(parents)
    if rng.random() < 0.25:
        return space.repair({name: rng.choice((first, second))[name] for name in first})
    return space.mutate(first, rng)


class _Pool:
    """Untried schedules and their scores, by digest."""

    def __init__(self, space: Space, rank: Rank, taken: Collection[str]) -> None:
        self._space, self._rank, self._taken = space, rank, taken
        self.configs: dict[str, Config] = {}
        self.scores: dict[str, float] = {}

    def add(self, configs: Iterable[Config]) -> list[str]:
        digests = {self._space.schedule(config).digest: config for config in configs}
        new = {key: config for key, config in digests.items() if key not in self._taken and key not in self.configs}
        if new:
            self.configs.update(new)
            self.scores.update(zip(new, self._rank(list(new.values())), strict=True))
        return list(new)

    def best(self, count: int) -> list[str]:
        return sorted(self.scores, key=self.scores.__getitem__, reverse=True)[:count]

    def pick(self, group: Sequence[str], chosen: Sequence[str]) -> str:
        """The best of the group, or else of all, with a handicap for resembling one that is already chosen."""

        def worth(digest: str) -> float:
            config = self.configs[digest]
            distances = (sum(config[name] != self.configs[other][name] for name in config) for other in chosen[-8:])
            return self.scores[digest] - _CROWDING / min(distances, default=1)

        free = [digest for digest in group if digest not in chosen]
        return max(free or [digest for digest in self.best(len(chosen) + 32) if digest not in chosen], key=worth)
