"""What workers compute. Each task is a pure function, so a worker that dies loses nothing."""

import functools
import random
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Binary, Build, Config
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Measurement, Observation
from tunefarm.kernels import backends
from tunefarm.kernels.space import Source, Space

if TYPE_CHECKING:
    from tunefarm.model.booster import Booster

# The search and the model are imported inside the tasks that need them: the tracker and compiles need no XGBoost.


@functools.lru_cache(maxsize=64)
def space_of(problem: Problem) -> Space:
    return backends.space_for(problem)


def build(problem: Problem, config: Config) -> Build | Measurement:
    return backends.compile_for(problem.target, space_of(problem).render(config))


def build_source(target: Target, source: Source) -> Build:
    """Compiles what ought to compile."""
    result = backends.compile_for(target, source)
    if isinstance(result, Measurement):
        raise TunefarmError(f"the compiler fails on known-good code ({summary(result.message)}); check it, or set CC")
    return result


def build_self_test(target: Target) -> Binary:
    space = space_of(Problem(backends.SELF_TEST, target))
    return build_source(target, space.render(space.default())).binary


def summary(message: str) -> str:
    """The line of a compiler's or a device's message that says most."""
    lines = message.strip().splitlines() or [""]
    return next((line for line in lines if "error" in line.lower()), lines[0]).strip()[:300]


def propose(
    problem: Problem,
    history: Sequence[Observation],
    taken: Collection[str],
    hints: Sequence[Config],
    model: bytes | None,
    count: int,
    seed: str,
) -> list[Config]:
    from tunefarm.search import evolution, ranking

    space = space_of(problem)
    rank = ranking.Ranker(space, history, _load(model) if model else None)
    return evolution.propose(space, rank, history, taken, count, random.Random(seed), hints)


def predict(problem: Problem, model: bytes | None) -> Config:
    if model is None:
        return space_of(problem).default()
    from tunefarm.search import evolution, ranking

    return evolution.predict(space_of(problem), ranking.Ranker(space_of(problem), shared=_load(model)))


def check_model(model: bytes) -> None:
    _load(model)


def train(pool: Sequence[tuple[Problem, Sequence[Observation]]]) -> bytes:
    from tunefarm.model.speeds import train_shared

    return train_shared(
        (
            [space_of(problem).features(trial.config, trial.resources) for trial in trials],
            [trial.latency_us for trial in trials],
        )
        for problem, trials in pool
    ).to_bytes()


@functools.lru_cache(maxsize=4)
def _load(model: bytes) -> "Booster":
    from tunefarm.model.booster import Booster

    return Booster.from_bytes(model)
