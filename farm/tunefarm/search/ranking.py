"""Guesses how fast schedules are, from the analytic policy, the shared model and this problem's own trials."""

from collections.abc import Sequence

import numpy as np

from tunefarm.core.schedule import Config
from tunefarm.core.trial import Observation
from tunefarm.core.workload import Array
from tunefarm.kernels.space import Space
from tunefarm.model.booster import Booster, Features
from tunefarm.model.speeds import importance, relative_speeds

_LEAST_TRIALS = 6
_MOST_TRIALS = 1024
_DEFAULT_SPEED = 0.9
_SHARED_WEIGHT = 0.7


class Ranker:
    """Starts from a prior, and fits a second, small model to the prior's errors on this problem."""

    def __init__(self, space: Space, history: Sequence[Observation] = (), shared: Booster | None = None) -> None:
        self._space, self._shared = space, shared
        self._scale = _DEFAULT_SPEED / space.estimate(space.default())
        self._errors: Booster | None = None
        if len(history) >= _LEAST_TRIALS:
            speeds = relative_speeds([trial.latency_us for trial in history])[-_MOST_TRIALS:]
            rows, prior = self._prior([space.features(one.config, one.resources) for one in history[-_MOST_TRIALS:]])
            self._errors = Booster.fit(rows, speeds - prior, importance(speeds), rounds=40, depth=4, seed=len(history))

    def __call__(self, configs: Sequence[Config]) -> Array:
        rows, prior = self._prior([self._space.features(config) for config in configs])
        return prior + self._errors.predict(rows) if self._errors else prior

    def _prior(self, rows: Sequence[Features]) -> tuple[list[Features], Array]:
        prior = np.array([row["estimate"] for row in rows]) * self._scale
        if self._shared:
            # Trees say nothing about what is unlike their data, so the analytic policy keeps a voice.
            prior = _SHARED_WEIGHT * self._shared.predict(rows) + (1 - _SHARED_WEIGHT) * prior
        return [{**row, "prior": float(guess)} for row, guess in zip(rows, prior, strict=True)], prior
