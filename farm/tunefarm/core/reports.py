"""What the farm tells its users. Field names are those of the commands' JSON."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Config

ENDED_STATES = ("done", "failed", "cancelled")


@dataclass(frozen=True, kw_only=True)
class ScheduleInfo:
    match: str
    verified: bool
    latency_us: float | None
    """None unless this workload was measured on this target."""
    origin: str
    template: str
    config: Config
    workload: str
    target: str
    gflops: float | None = None
    peak_gflops: float | None = None
    """Measured in the same round as the latency, as are the default schedule's and the library's."""
    default_latency_us: float | None = None
    library_latency_us: float | None = None
    library: str | None = None
    neighbour: str | None = None
    """For a nearest match, the workload that was tuned."""


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    job: str | None
    """None for an answer from the cache."""
    state: str
    outcomes: Mapping[str, int]
    """The trials that this job added."""
    best: ScheduleInfo | None
    message: str
    workload: str
    target: str | None
    trials: int | None
    """The budget, as is `seconds`."""
    seconds: float | None
    spent_s: float
    created_unix_s: float


@dataclass(frozen=True, kw_only=True)
class TrialInfo:
    config: Config
    outcome: str
    latency_us: float | None
    origin: str
    device: str | None
    message: str
    samples_us: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    id: str
    target: str
    state: str
    host: str
    cores: int
    memory_bytes: int


class JobFailedError(TunefarmError):
    """A job ended with no verified kernel. `info` has its outcomes."""

    def __init__(self, info: JobInfo) -> None:
        super().__init__(info)
        self.info = info

    def __str__(self) -> str:
        return f"job {self.info.job} failed: {self.info.message}"
