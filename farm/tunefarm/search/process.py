"""A Gaussian process over one problem's own trials. It corrects the prior, and estimates its own uncertainty."""

import math
from dataclasses import dataclass

import numpy as np

from tunefarm.core.workload import Array

_STEPS = 6
_STEP_SIZE = 0.7
_TOTAL_RATE = 3.0
_LOG_NOISE = -4.0


@dataclass(frozen=True)
class Points:
    """Schedules as the process sees them, one in each row."""

    places: Array
    """These are the inputs of the covariance function, scaled from 0 to 1."""
    expected: Array
    """The prior mean is the speed that is predicted with no trial."""
    doubts: Array
    """Each column is one term of the prior mean, times the standard deviation of that term's weight."""

    def __getitem__(self, rows: slice) -> "Points":
        return Points(self.places[rows], self.expected[rows], self.doubts[rows])


class Process:
    """Models speed as an offset + the prior's terms, each weighted + an exponential-kernel residual + noise.

    All of it is learned from the trials, so a guess that misleads soon loses its weight.
    """

    def __init__(self, trials: Points, speeds: Array, amplitude: float) -> None:
        """Fits the hyperparameters. `amplitude` is the prior standard deviation of speeds around the prior mean."""
        count, width = trials.places.shape
        self.trials, self.level, self._level_variance = (
            trials,
            float(np.sum(speeds - trials.expected)) / max(1, count),
            amplitude**2,
        )
        errors = speeds - trials.expected - self.level
        gaps = np.abs(trials.places[:, None] - trials.places[None]).reshape(count * count, width)
        linear = self._level_variance + trials.doubts @ trials.doubts.T
        # How fast likeness fades along each coordinate, then the variances of the rough part and of the noise.
        start = np.log([*[_TOTAL_RATE / max(1, width)] * width, amplitude**2, amplitude**2 * math.exp(_LOG_NOISE)])
        logs, squares = start.copy(), np.zeros_like(start)
        for step in range(_STEPS + 1):
            *_, self._variance, self.noise = values = np.exp(logs)
            self._rates = values[:-2].astype(np.float32)
            rough = self._variance * np.exp(-(gaps @ self._rates), dtype=np.float64).reshape(count, count)
            self.inverse = np.linalg.inv(rough + linear + self.noise * np.eye(count))
            self.weights = self.inverse @ errors
            if step < _STEPS:  # Up the likelihood, with each logarithm held to its start by a standard normal prior.
                pull = (np.outer(self.weights, self.weights) - self.inverse) / 2
                on_rough = (pull * rough).ravel().astype(np.float32)
                slope = [*(-self._rates * (on_rough @ gaps)), on_rough.sum(), self.noise * np.trace(pull)] - (
                    logs - start
                )
                squares += slope**2
                logs += _STEP_SIZE * slope / (np.sqrt(squares) + 0.5)

    def covariance(self, one: Points, other: Points) -> Array:
        distances = np.abs(one.places[:, None] - other.places[None]) @ self._rates
        rough = self._variance * np.exp(-distances, dtype=np.float64)
        return np.asarray(rough + self._level_variance + one.doubts @ other.doubts.T)

    def variance(self, points: Points) -> Array:
        return np.asarray(self._variance + self._level_variance + (points.doubts**2).sum(axis=1))


class Belief:
    """The posterior of a Gaussian process over some candidates."""

    def __init__(self, process: Process, points: Points) -> None:
        self._process, self._points = process, points
        self._cross = process.covariance(points, process.trials)
        self._mean = points.expected + process.level + self._cross @ process.weights
        self._variance = process.variance(points) - ((self._cross @ process.inverse) * self._cross).sum(axis=1)
        self._awaited: list[Array] = []

    def gains(self) -> Array:
        """Returns each candidate's expected improvement over the best speed so far, which is 1."""
        deviation = np.sqrt(self._variance.clip(1e-10))
        lead = (self._mean - 1) / deviation
        chance = np.array([math.erfc(-one / math.sqrt(2)) / 2 for one in lead.tolist()])
        return np.asarray(deviation * (lead * chance + np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)))

    def await_trial(self, row: int) -> None:
        """Conditions the variance on a pending trial, since there is then less to learn from those like it."""
        shared = self._process.covariance(self._points, self._points[row : row + 1])[:, 0]
        shared -= self._cross @ (self._process.inverse @ self._cross[row])
        shared -= sum(earlier * earlier[row] for earlier in self._awaited)
        self._awaited.append(shared / math.sqrt(max(shared[row], 0) + self._process.noise))
        self._variance = self._variance - self._awaited[-1] ** 2
