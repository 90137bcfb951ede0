"""The prior: what the analytic policy and the shared model predict for schedules before any is measured."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tunefarm.core.schedule import Config, Value
from tunefarm.core.workload import Array
from tunefarm.kernels.space import Knob, Space, is_odd_size
from tunefarm.model.specs import OUTPUTS
from tunefarm.model.training_log import Scores
from tunefarm.search.gaussian_process import Inputs

if TYPE_CHECKING:  # A search with no model does not wait for XGBoost to load.
    from tunefarm.model.shared import SharedModel

Key = tuple[Value, ...]

_MAX_CACHED = 8192
_MAX_CATEGORIES = 16
# Trees say nothing of what is unlike their data, so the analytic policy keeps some weight.
_MODEL_WEIGHT = 0.9
_ANALYTIC_STD = 0.25
_MODEL_STD = 0.4
_USUAL_SPEED = 0.8
_FAILURE_TRUST = 0.8
_ANALYTIC, _SPEED, _FAILURE, _PER_DEVICE = range(4)


class Prior:
    def __init__(self, space: Space, device: str, model: "SharedModel | None") -> None:
        self._space, self._device, self._model = space, device, model
        self._names = [knob.name for knob in space.knobs]
        self._encodings = [(knob.name, _coordinates(knob)) for knob in space.free_knobs]
        self._unit = space.default_estimate if space.has_baseline else 1.0
        self._cache: dict[Key, tuple[list[float], list[float]]] = {}

    def key(self, config: Config) -> Key:
        return tuple([config[name] for name in self._names])

    def inputs(self, configs: Sequence[Config]) -> Inputs:
        coordinates, predictions = self._look_up(configs)
        analytic = predictions[:, _ANALYTIC] / self._unit
        if self._model is None:
            return Inputs(coordinates, analytic, _ANALYTIC_STD * (analytic[:, None] - 1))
        speed = predictions[:, _SPEED]
        # With a column for each pooled device, the trials show which of them this one resembles.
        learned = np.column_stack([speed - _USUAL_SPEED, predictions[:, _PER_DEVICE:] - speed[:, None]])
        return Inputs(
            np.column_stack([coordinates, speed.astype(np.float32)]),
            _MODEL_WEIGHT * speed + (1 - _MODEL_WEIGHT) * analytic,
            np.column_stack([_ANALYTIC_STD * (analytic - 1), _MODEL_STD * learned]),
        )

    def mean(self, configs: Sequence[Config]) -> Array:
        return self.inputs(configs).prior_mean

    def success_probability(self, configs: Sequence[Config]) -> Array:
        """Returns each one's probability of working. It is never 0, since this device may run what others could not."""
        if self._model is None:
            return np.ones(len(configs))
        return np.asarray(1 - _FAILURE_TRUST * np.nan_to_num(self._look_up(configs)[1][:, _FAILURE]))

    def scores(self, config: Config) -> Scores:
        analytic, *outputs = self._look_up([config])[1][0, :_PER_DEVICE].tolist()
        return Scores(analytic, dict(zip(OUTPUTS, outputs, strict=False)))

    def _look_up(self, configs: Sequence[Config]) -> tuple[Array, Array]:
        known = self._cache = self._cache if len(self._cache) < _MAX_CACHED else {}
        keys = list(map(self.key, configs))
        if new := {key: config for key, config in zip(keys, configs, strict=True) if key not in known}:
            for (key, config), predictions in zip(new.items(), self._predict(list(new.values())), strict=True):
                known[key] = [one for name, encoding in self._encodings for one in encoding[config[name]]], predictions
        return np.array([known[key][0] for key in keys], np.float32), np.array([known[key][1] for key in keys])

    def _predict(self, configs: Sequence[Config]) -> list[list[float]]:
        if self._model is None:
            return [[self._space.estimate(config)] for config in configs]
        rows = [self._space.features(config) for config in configs]
        prediction = self._model.predict(rows, self._device)
        columns = [row["estimate"] for row in rows], prediction.speed, prediction.failure, prediction.per_device
        predictions: list[list[float]] = np.column_stack(columns).tolist()
        return predictions


def _coordinates(knob: Knob) -> dict[Value, list[float]]:
    """Encodes a number by its rank and by whether it is an odd size, and a categorical value as one-hot."""
    count, odd = len(knob.values), any(map(is_odd_size, knob.values))
    if isinstance(knob.values[0], str) and 2 < count <= _MAX_CATEGORIES:
        return {value: [0.5 if value == other else 0.0 for other in knob.values] for value in knob.values}
    if odd:
        return {value: [place / (count - 1), float(is_odd_size(value))] for value, place in knob.places.items()}
    return {value: [place / (count - 1)] for value, place in knob.places.items()}
