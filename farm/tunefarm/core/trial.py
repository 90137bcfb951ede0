"""What came of measuring a schedule."""

import math
import statistics
from dataclasses import dataclass
from enum import StrEnum

from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Config
from tunefarm.core.workload import Workload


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


@dataclass(frozen=True)
class Measurement:
    """Only an `ok` outcome has samples, and each is a real time: no other can be constructed."""

    outcome: Outcome
    samples_us: tuple[float, ...] = ()
    message: str = ""

    def __post_init__(self) -> None:
        if bool(self.samples_us) != (self.outcome is Outcome.OK):
            raise InputError(f"an outcome of {self.outcome} came with {len(self.samples_us)} samples")
        if bad := [sample for sample in self.samples_us if not 0 < sample < math.inf]:
            raise InputError(f"a latency of {bad[0]} µs is impossible; check the device's timer")

    @property
    def latency_us(self) -> float | None:
        return statistics.median(self.samples_us) if self.samples_us else None


@dataclass(frozen=True)
class Observation:
    """As much of a trial as the search and the model need. A failure has no latency."""

    config: Config
    latency_us: float | None


def run_limit_s(workload: Workload) -> float:
    """How long one trial may take by default: enough for a few calls of a kernel that is 100 times too slow."""
    return 10 + workload.flops / 2e8 + sum(argument.size_bytes for argument in workload.arguments) / 2e7


def setup_limit_s(workload: Workload) -> float:
    """How long an agent may take to start its child and compute the reference."""
    return 30 + 2 * run_limit_s(workload)
