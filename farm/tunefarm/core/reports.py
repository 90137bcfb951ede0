"""What the farm tells its users. Field names are those of the commands' JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
    memory_floor_us: float | None = None
    """For only reading its inputs and writing its outputs."""
    neighbour: str | None = None
    """For a nearest match, the workload that was tuned."""
    reference: str | None = None
    """For a user's kernel, what it was verified against: `expected` data, or the `default` schedule's output."""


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
    submitter: str = ""
    priority: int = 0
    kernel: str = ""
    """Its name in other tuners' files, where `sizes` is its problem size."""
    sizes: tuple[int, ...] = ()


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
    note: str = ""
    driver: str = ""


@dataclass(frozen=True, kw_only=True)
class TokenInfo:
    id: str
    name: str
    role: str
    created_unix_s: float
    revoked_unix_s: float | None


@dataclass(frozen=True)
class Quality:
    """How well a policy ranks some trials, each against the others of its problem."""

    trials: int
    pairs_in_order: float
    """Of the pairs that differ by more than 2%. Chance gives 0.5."""
    first_choice: float
    """The speed of the trial that it ranks first, as a share of the best one's."""


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    held_out: Quality | None
    incumbent: Quality | None
    """The promoted model's, on the same held-out trials, as is the analytic policy's."""
    analytic: Quality | None
    batch: Quality | None
    """The deciding policy's, on the new trials, before this model learned from them."""
    features: Mapping[str, float]
    predicted_us: Sequence[float] = ()
    """For some held-out trials: their problem's best time, over the speed that the model gives them."""
    measured_us: Sequence[float] = ()

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "ModelReport":
        """The inverse of `dataclasses.asdict`."""
        scores: dict[str, Any] = {
            name: data[name] and Quality(**data[name]) for name in ("held_out", "incumbent", "analytic", "batch")
        }
        times: dict[str, Any] = {name: tuple(data.get(name, ())) for name in ("predicted_us", "measured_us")}
        return cls(features=data["features"], **scores, **times)


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    id: int | None
    """None for a bundle that is not stored."""
    family: str
    template_version: int
    state: str
    source: str
    trials: int
    created_unix_s: float
    report: ModelReport


class JobFailedError(TunefarmError):
    """A job ended with no verified kernel. `info` has its outcomes."""

    def __init__(self, info: JobInfo) -> None:
        super().__init__(info)
        self.info = info

    def __str__(self) -> str:
        return f"job {self.info.job} failed: {self.info.message}"
