"""Active learning: which of the shapes near those that users ask for would teach the shared model most."""

import contextlib
import random
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.index import largest
from tunefarm.core.ranges import load_of
from tunefarm.core.target import Problem
from tunefarm.kernels.space import Space
from tunefarm.search.pool import ProblemTraits

if TYPE_CHECKING:
    from tunefarm.model.shared import SharedModel

_MAX_DISTANCE = 4.0
"""The pool says as little about a shape at this distance as about any that is farther."""
_MAX_LOAD, _MAX_CHECK_BYTES = 4, 1 << 30
_SCHEDULES = 64
_MIN_DISAGREEMENT = 0.02


def shapes_near(asked: Problem) -> list[Problem]:
    """Returns the problem, and each with half or twice a batch or length that is above 1, but none that is large."""
    workload = asked.workload.simplified()
    shapes = [workload]
    for name, extent in workload.rangeable.items():
        for size in (largest(extent) // 2, 2 * largest(extent)) if largest(extent) > 1 else ():
            with contextlib.suppress(InputError):
                shapes.append(workload.over({name: size}))
    shapes = [one for one in shapes if one.check_bytes <= _MAX_CHECK_BYTES]
    accelerator = asked.target.kind.accelerator
    return [replace(asked, workload=one) for one in shapes if load_of(one, (), accelerator) <= _MAX_LOAD]


def novelty(problem: Problem, pooled: Collection[ProblemTraits]) -> float:
    """Returns the distance to the nearest problem that the model has learned from."""
    return min([_MAX_DISTANCE, *map(ProblemTraits.of(problem).distance, pooled)])


def disagreement(space: Space, device: str, model: "SharedModel | None") -> float:
    """Returns how far the model and the analytic policy differ on the schedules around the default."""
    if model is None:
        return _MIN_DISAGREEMENT
    rng = random.Random(0)
    rows = [space.features(space.mutate(space.default(), rng)) for _ in range(_SCHEDULES)]
    ratios = model.predict(rows, device).speed.clip(0.01) / np.array([row["estimate"] for row in rows])
    return max(_MIN_DISAGREEMENT, float(np.log(ratios).std()))
