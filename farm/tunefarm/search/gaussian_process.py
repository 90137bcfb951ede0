"""A Gaussian process over one problem's own trials. It corrects the prior, and estimates its own uncertainty."""

import math
from dataclasses import dataclass

import numpy as np

from tunefarm.core.workload import Array

_STEPS = 6
_STEP_SIZE = 0.7
_TOTAL_INVERSE_LENGTHSCALE = 2.0


@dataclass(frozen=True)
class Inputs:
    """Schedules as the process sees them, one in each row."""

    coordinates: Array
    """These are the inputs of the covariance function, scaled from 0 to 1."""
    prior_mean: Array
    """The prior mean is the speed that is predicted with no trial."""
    basis: Array
    """Each column is one term of the prior mean, times the standard deviation of that term's weight."""

    def __getitem__(self, rows: slice) -> "Inputs":
        return Inputs(self.coordinates[rows], self.prior_mean[rows], self.basis[rows])


class GaussianProcess:
    """Models speed as an offset + the prior's terms, each weighted + an exponential-kernel residual + noise.

    All of it is learned from the trials, so a term that misleads soon loses its weight.
    """

    def __init__(self, trials: Inputs, speeds: Array, amplitude: float, noise: float) -> None:
        """Fits the hyperparameters, from first guesses at the standard deviations of the residual and of the noise."""
        count, width = trials.coordinates.shape
        self.trials, self._offset_variance = trials, amplitude**2
        self.offset = float(np.sum(speeds - trials.prior_mean)) / max(1, count)
        residuals = speeds - trials.prior_mean - self.offset
        differences = np.abs(trials.coordinates[:, None] - trials.coordinates[None]).reshape(count * count, width)
        linear = self._offset_variance + trials.basis @ trials.basis.T
        # The hyperparameters: an inverse lengthscale for each coordinate, the signal variance and the noise variance.
        start = np.log([*[_TOTAL_INVERSE_LENGTHSCALE / max(1, width)] * width, amplitude**2, noise**2])
        logs, squares = start.copy(), np.zeros_like(start)
        for step in range(_STEPS + 1):
            *_, self._variance, self.noise = values = np.exp(logs)
            self._inverse_lengthscales = values[:-2].astype(np.float32)
            distances = (differences @ self._inverse_lengthscales).reshape(count, count)
            stationary = self._variance * np.exp(-distances, dtype=np.float64)
            self.inverse = np.linalg.inv(stationary + linear + self.noise * np.eye(count))
            self.weights = self.inverse @ residuals
            if step < _STEPS:  # AdaGrad on the marginal likelihood, with a standard normal prior on each logarithm.
                sensitivity = (np.outer(self.weights, self.weights) - self.inverse) / 2
                on_stationary = (sensitivity * stationary).ravel().astype(np.float32)
                gradient = [
                    *(-self._inverse_lengthscales * (on_stationary @ differences)),
                    on_stationary.sum(),
                    self.noise * np.trace(sensitivity),
                ] - (logs - start)
                squares += gradient**2
                logs += _STEP_SIZE * gradient / (np.sqrt(squares) + 0.5)

    def covariance(self, one: Inputs, other: Inputs) -> Array:
        distances = np.abs(one.coordinates[:, None] - other.coordinates[None]) @ self._inverse_lengthscales
        stationary = self._variance * np.exp(-distances, dtype=np.float64)
        return np.asarray(stationary + self._offset_variance + one.basis @ other.basis.T)

    def variance(self, points: Inputs) -> Array:
        return np.asarray(self._variance + self._offset_variance + (points.basis**2).sum(axis=1))


class Posterior:
    """The posterior of a Gaussian process over some candidates."""

    def __init__(self, process: GaussianProcess, points: Inputs) -> None:
        self._process, self._points = process, points
        self._cross = process.covariance(points, process.trials)
        self._mean = points.prior_mean + process.offset + self._cross @ process.weights
        self._variance = process.variance(points) - ((self._cross @ process.inverse) * self._cross).sum(axis=1)
        self._pending: list[Array] = []

    def expected_improvement(self) -> Array:
        """Returns each candidate's expected improvement over the best speed so far, which is 1."""
        std = np.sqrt(self._variance.clip(1e-10))
        z = (self._mean - 1) / std
        cdf = np.array([math.erfc(-one / math.sqrt(2)) / 2 for one in z.tolist()])
        return np.asarray(std * (z * cdf + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)))

    def add_pending(self, row: int) -> None:
        """Conditions the variance on a pending trial, since there is then less to learn from those like it."""
        covariance = self._process.covariance(self._points, self._points[row : row + 1])[:, 0]
        covariance -= self._cross @ (self._process.inverse @ self._cross[row])
        covariance -= sum(earlier * earlier[row] for earlier in self._pending)
        self._pending.append(covariance / math.sqrt(max(covariance[row], 0) + self._process.noise))
        self._variance = self._variance - self._pending[-1] ** 2
