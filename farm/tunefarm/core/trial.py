"""What came of measuring a schedule."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.workload import Array, Workload

DEVICE_FEATURE = "device="
"""This prefix and a target's name make a one-hot feature, which is 1 for trials on that target."""
_SHORTEST_US, _LONGEST_US = 1e-6, 1e12


class Outcome(StrEnum):
    OK = "ok"
    WRONG_RESULT = "wrong_result"
    INVALID = "invalid"
    COMPILE_ERROR = "compile_error"
    COMPILE_TIMEOUT = "compile_timeout"
    LAUNCH_ERROR = "launch_error"
    RUN_TIMEOUT = "run_timeout"
    CRASHED = "crashed"
    LOST = "lost"


class Origin(StrEnum):
    MEASURED = "measured"
    IMPORTED = "imported"
    REPLAYED = "replayed"
    PREDICTED = "predicted"


def _check_times(*times: float | None) -> None:
    if bad := [time for time in times if time is not None and not _SHORTEST_US < time < _LONGEST_US]:
        raise InputError(f"a latency of {bad[0]} µs is impossible; check the device's timer")


@dataclass(frozen=True)
class AtSizes:
    """A ranged kernel's times at one set of sizes."""

    sizes: tuple[int, ...]
    samples_us: tuple[float, ...]
    baseline_us: float | None = None

    def __post_init__(self) -> None:
        _check_times(*self.samples_us or [0.0], self.baseline_us)

    @property
    def latency_us(self) -> float:
        return statistics.median(self.samples_us)

    def to_data(self) -> list[Any]:
        """Only the median is stored."""
        return [self.sizes, self.latency_us, self.baseline_us]


def read_by_size(data: Sequence[Any] | None) -> tuple[AtSizes, ...]:
    return tuple(AtSizes(tuple(sizes), (latency_us,), baseline_us) for sizes, latency_us, baseline_us in data or ())


@dataclass(frozen=True)
class Measurement:
    """Only an `ok` outcome has samples, and each is a real time: no other can be constructed."""

    outcome: Outcome
    samples_us: tuple[float, ...] = ()
    message: str = ""
    """This says why it failed or, with `ok`, what slowed the device as it was timed."""
    baseline_us: float | None = None
    """The baseline is the default schedule, and its samples are interleaved with the candidate's."""
    by_size: tuple[AtSizes, ...] = ()
    """A range's other times are geometric means of these."""

    def __post_init__(self) -> None:
        if bool(self.samples_us) != (self.outcome is Outcome.OK):
            raise InputError(f"an outcome of {self.outcome} came with {len(self.samples_us)} samples")
        _check_times(*self.samples_us, self.baseline_us)

    @property
    def latency_us(self) -> float | None:
        return statistics.median(self.samples_us) if self.samples_us[1:] else next(iter(self.samples_us), None)


@dataclass(frozen=True)
class Observation:
    """As much of a trial as the search and the model need. A failure has no latency."""

    config: Config
    latency_us: float | None
    baseline_us: float | None = None
    resources: Resources | None = None
    by_size: tuple[AtSizes, ...] = ()


def on_scale(latency_us: float, baseline_us: float | None, usual_us: float | None) -> float:
    """Returns what a trial would have taken, had the baseline that was timed beside it taken its usual time."""
    return latency_us * usual_us / baseline_us if baseline_us and usual_us else latency_us


def drift_corrected(trials: Sequence[Observation]) -> list[Observation]:
    """Scales one problem's times by their baselines. A shared host drifts by more than schedules differ."""
    usual_us = statistics.median([trial.baseline_us for trial in trials if trial.baseline_us] or [1.0])
    return [
        replace(trial, latency_us=on_scale(trial.latency_us, trial.baseline_us, usual_us), baseline_us=usual_us)
        if trial.latency_us and trial.baseline_us
        else trial
        for trial in trials
    ]


def relative_time(trial: Observation, among: Sequence[tuple[int, ...]]) -> float | None:
    """For a range, the geometric mean of its times over the baseline's. None unless it was timed at all these sizes."""
    ratios = [one.latency_us / (one.baseline_us or 1) for one in trial.by_size if one.sizes in among]
    return statistics.geometric_mean(ratios) if len(ratios) == len(among) else None


def relative_speeds(latencies_us: Sequence[float | None]) -> Array:
    """Normalises speeds, so that the fastest has 1 and a failure has 0."""
    best = min(filter(None, latencies_us), default=0.0)
    return np.array([best / latency if latency else 0.0 for latency in latencies_us])


def run_limit_s(workload: Workload) -> float:
    """Returns a trial's default time limit: enough for a few calls of a kernel that is 100 times too slow."""
    return 10 + workload.flops / 2e8 + sum(argument.size_bytes for argument in workload.arguments) / 2e7


def setup_limit_s(workload: Workload) -> float:
    """Returns how long an agent may take to start its child and compute the reference."""
    return 30 + 2 * run_limit_s(workload)
