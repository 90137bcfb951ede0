"""Trains a template's shared model on its pool, and evaluates models on held-out trials."""

import math
from collections.abc import Sequence

import numpy as np

from tunefarm.core.reports import ModelReport, Quality
from tunefarm.core.trial import drift_corrected, relative_speeds
from tunefarm.core.workload import Array
from tunefarm.kernels.backends import space_for
from tunefarm.kernels.space import Space
from tunefarm.model.quality import MIN_SPEEDUPS, ranking_quality, trusted_speedup
from tunefarm.model.shared import Examples, SharedModel
from tunefarm.search.pool import Sample

_FEATURES_SHOWN = 12
_TIMES_SHOWN = 200
_FOLDS, _FOLD_ROUNDS = 4, 40


class TrainingSet:
    def __init__(self, pool: Sequence[Sample]) -> None:
        self._pool, self._spaces = pool, [space_for(sample.problem) for sample in pool]
        self._examples = list(map(_examples, self._spaces, pool))
        self._held_out = [one.only(sample.held_out) for sample, one in zip(pool, self._examples, strict=True)]
        self.trials = sum(len(sample.trials) - sum(sample.held_out) for sample in pool)
        """This counts the trials that a model trains on, which are those not held out."""

    def train(self) -> SharedModel:
        pairs = zip(self._pool, self._examples, strict=True)
        examples = [one.only([not held for held in sample.held_out]) for sample, one in pairs]
        opaque = any(space.opaque for space in self._spaces)
        min_speedup = MIN_SPEEDUPS[0] if opaque else trusted_speedup(self._cross_validate(examples))
        return SharedModel.train(examples, min_speedup)

    def _cross_validate(self, examples: Sequence[Examples]) -> list[tuple[float, float]]:
        """Returns each shape's predicted and measured speedup, for the first choice of a model that never saw it."""
        shapes = sorted({sample.problem.workload.digest for sample in self._pool})
        folds = [shapes.index(sample.problem.workload.digest) % _FOLDS for sample in self._pool]
        speedups = []
        for fold in range(_FOLDS if len(shapes) >= _FOLDS else 0):
            if others := [one for one, own in zip(examples, folds, strict=True) if own != fold and one.features]:
                model = SharedModel.train(others, rounds=_FOLD_ROUNDS)
                held = [at for at, own in enumerate(folds) if own == fold]
                speedups += [_first_choice(model, self._spaces[at], self._pool[at], self._examples[at]) for at in held]
        return list(filter(None, speedups))

    def score_batch(self, model: SharedModel | None, after: int) -> Quality | None:
        """Scores a model on the trials whose numbers are above `after`."""
        pairs = zip(self._pool, self._examples, strict=True)
        return _quality(model, [one.only([trial.number > after for trial in sample.trials]) for sample, one in pairs])

    def evaluate(self, model: SharedModel, incumbent: SharedModel | None, batch: Quality | None = None) -> ModelReport:
        pairs = self._times(model)
        return ModelReport(
            predicted_us=tuple(predicted for predicted, _ in pairs),
            measured_us=tuple(measured for _, measured in pairs),
            held_out=_quality(model, self._held_out),
            incumbent=_quality(incumbent, self._held_out) if incumbent else None,
            analytic=_quality(None, self._held_out),
            batch=batch,
            min_speedup=model.min_speedup if math.isfinite(model.min_speedup) else None,
            features=model.top_features(_FEATURES_SHOWN),
        )

    def _times(self, model: SharedModel) -> list[tuple[float, float]]:
        pairs = []
        for sample, one in zip(self._pool, self._held_out, strict=True):
            times = [trial.latency_us for trial in drift_corrected([trial.observation for trial in sample.trials])]
            if one.features and (best_us := min(filter(None, times), default=0)):
                predicted = model.predict(one.features, one.device).speed.clip(0.01)
                pairs += [
                    (float(best_us / speed), float(best_us / true))
                    for speed, true in zip(predicted, one.speeds, strict=True)
                    if true
                ]
        return pairs[:: 1 + len(pairs) // _TIMES_SHOWN]


def _examples(space: Space, sample: Sample) -> Examples:
    trials = drift_corrected([trial.observation for trial in sample.trials])
    features = [space.features(trial.config, trial.resources) for trial in trials]
    return Examples(sample.problem.target.name, features, relative_speeds([trial.latency_us for trial in trials]))


def _first_choice(model: SharedModel, space: Space, sample: Sample, examples: Examples) -> tuple[float, float] | None:
    if not sample.trials:
        return None
    *speeds, default = model.predict([*examples.features, space.features(space.default())], examples.device).speed
    chosen = sample.trials[int(np.argmax(speeds))].observation
    if chosen.latency_us and not chosen.baseline_us:
        return None
    measured = chosen.baseline_us / chosen.latency_us if chosen.baseline_us and chosen.latency_us else 0.0
    return max(speeds) / max(default, 0.01), measured


def _quality(model: SharedModel | None, problems: Sequence[Examples]) -> Quality | None:
    """Returns the model's ranking quality or, with no model, the analytic policy's."""

    def scores(one: Examples) -> Array:
        return (
            model.predict(one.features, one.device).speed
            if model
            else np.array([row["estimate"] for row in one.features])
        )

    return ranking_quality((scores(one), one.speeds) for one in problems if len(one.features) > 1)
