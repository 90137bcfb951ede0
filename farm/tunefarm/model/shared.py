"""The shared cost model of a template: each schedule's speed, and its probability of failing, on any problem."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.trial import DEVICE_FEATURE
from tunefarm.core.workload import Array
from tunefarm.model import specs
from tunefarm.model.booster import Booster, Features, Line, matrix
from tunefarm.model.bundle import INPUT_SPEC, ModelBundle

_MAX_DEVICES = 8
_MAX_FEATURES = 512
_ROUNDS, _TOTAL_RATE = 120, 14.4
_ANALYTIC = Line("estimate_over_default", slope=0.9, low=0.1, high=1.6)
"""Training starts from the analytic policy, so the trees hold only corrections, and few trials change it little."""
_MIN_SPEEDUP = "min_speedup"


@dataclass(frozen=True)
class Examples:
    """Some of one problem's trials, as the model sees them."""

    device: str
    features: Sequence[Features]
    speeds: Array
    """Speeds are normalised by the problem's best, so that all sizes and devices can be pooled. A failure has 0."""

    def only(self, wanted: Sequence[bool]) -> "Examples":
        rows = [row for row, kept in zip(self.features, wanted, strict=True) if kept]
        return Examples(self.device, rows, self.speeds[np.array(wanted, bool)])


@dataclass(frozen=True)
class Prediction:
    speed: Array
    failure: Array
    """The probability of failure is NaN if the model has no such output."""
    per_device: Array
    """For an unseen device, this has the speed on each device that was trained on, and `speed` is their mean."""


class SharedModel:
    def __init__(self, booster: Booster, names: Sequence[str]) -> None:
        """`names` are those of the booster's inputs."""
        self._booster, self._names = booster, names
        try:
            self.min_speedup = float(booster.attribute(_MIN_SPEEDUP) or math.inf)
            """A built-in operator's default gives way only to a schedule that is predicted to be this much faster."""
        except ValueError:
            raise InputError(f"the model's attribute {_MIN_SPEEDUP} is no number; set it to one, such as 1.1") from None
        self._devices = {name: column for column, name in enumerate(names) if name.startswith(DEVICE_FEATURE)}

    @classmethod
    def train(cls, problems: Iterable[Examples], min_speedup: float = math.inf, rounds: int = _ROUNDS) -> Self:
        """Trains a model. The first few devices get a one-hot feature each, beside the template's own features."""
        problems = list(problems)
        rows = [{**row, DEVICE_FEATURE + one.device: 1.0} for one in problems for row in one.features]
        devices = list(dict.fromkeys(DEVICE_FEATURE + one.device for one in problems))
        # One-hot features come last, since a column of free text would make one for every row.
        own = sorted(set().union(*rows) - set(devices), key=lambda name: ("=" in name, name))[:_MAX_FEATURES]
        names, speeds = sorted(own + devices[:_MAX_DEVICES]), np.concatenate([one.speeds for one in problems])
        labels = np.column_stack([speeds, speeds == 0])

        def weigh(predictions: Array) -> Array:
            """Errors count most where a schedule is fast or is thought to be, since only those are ever chosen."""
            optimistic = np.maximum(speeds, predictions[:, 0]).clip(0, 1)
            return np.column_stack([0.08 + optimistic**5, np.ones(len(speeds))])

        start, rate = _ANALYTIC if _ANALYTIC.feature in names else None, _TOTAL_RATE / rounds
        booster = Booster.fit(matrix(rows, names), names, labels, weigh, rounds=rounds, depth=8, rate=rate, start=start)
        booster.set_attribute(_MIN_SPEEDUP, str(min_speedup))
        return cls(booster, names)

    @classmethod
    def from_bundle(cls, bundle: ModelBundle) -> Self:
        """Checks the specs against the model. One that was saved without names takes them from the spec, in order."""
        try:
            booster = Booster.from_bytes(bundle.model)
        except InputError as error:
            raise InputError(f"{bundle.model_file}: {error}; save or export it again") from None
        listed = [tensor.name for tensor in bundle.inputs]
        names = booster.names or listed
        for number, name in enumerate(listed):
            if name not in names[: booster.inputs]:
                raise specs.bad_entry(INPUT_SPEC, number, name, "the model has no such input; remove the entry")
        if len(listed) < booster.inputs:
            lacking = next((repr(name) for name in names if name not in listed), f"number {len(listed) + 1}")
            raise InputError(f"{INPUT_SPEC} lacks the model's input {lacking}; add an entry for it")
        for number, output in enumerate(bundle.outputs):
            if output.tensor.name not in specs.OUTPUTS[: booster.outputs]:
                cause = f"this model has no output {output.tensor.name}; remove the entry"
                raise specs.bad_entry("the output spec", number, output.logging_name, cause)
            if output.logging_name in names:
                cause = "an input has that name; choose another logging_name"
                raise specs.bad_entry("the output spec", number, output.logging_name, cause)
        return cls(booster, names)

    def to_bundle(self, template: str, template_version: int) -> ModelBundle:
        inputs, outputs = map(specs.Tensor, self._names), specs.default_outputs(self._booster.outputs)
        return ModelBundle(template, template_version, self._booster.to_bytes(), tuple(inputs), tuple(outputs))

    def predict(self, rows: Sequence[Features], device: str) -> Prediction:
        own = self._devices.get(DEVICE_FEATURE + device)
        columns = list(self._devices.values())[:_MAX_DEVICES] if own is None else [own]
        inputs = np.stack([matrix(rows, self._names)] * max(1, len(columns)))
        for view, column in zip(inputs, columns, strict=False):
            view[:, column] = 1
        outputs = self._booster.predict(inputs.reshape(-1, len(self._names))).reshape(len(inputs), len(rows), -1)
        outputs = np.nan_to_num(outputs)
        mean = outputs.mean(axis=0)
        failure = mean[:, 1].clip(0, 1) if self._booster.outputs > 1 else np.full(len(rows), np.nan)
        return Prediction(mean[:, 0], failure, outputs[:, :, 0].T)

    def top_features(self, count: int) -> dict[str, float]:
        """Returns the most important features, each with its share of the total gain."""
        importances = sorted(
            zip(self._names, map(float, self._booster.importances()), strict=True), key=lambda pair: -pair[1]
        )
        return {name: gain for name, gain in importances[:count] if gain > 0}
