"""What the farm tells its users. Field names are those of the commands' JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tunefarm.core.dispatch import TableRow, read_table
from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Config

ENDED_STATES = ("done", "failed", "cancelled")
MIN_HELD_OUT = 30
"""A model's scores on fewer held-out trials than this are mostly chance."""


@dataclass(frozen=True, kw_only=True)
class SizeTiming:
    sizes: tuple[int, ...]
    variant: int
    latency_us: float
    gflops: float
    default_latency_us: float | None
    library_latency_us: float | None


@dataclass(frozen=True, kw_only=True)
class RangeInfo:
    workload: str
    """The range that was tuned."""
    sizes: tuple[str, ...]
    """The names of its run-time sizes, in the order of every tuple of sizes here."""
    lows: tuple[int, ...]
    variants: tuple[Config, ...]
    table: tuple[TableRow, ...]
    """A call takes the variant of the first row that none of its sizes exceeds."""
    timings: tuple[SizeTiming, ...]

    @classmethod
    def from_data(cls, data: Mapping[str, Any] | None) -> "RangeInfo | None":
        """Rebuilds it from what `dataclasses.asdict` made of it. Fields that it does not know are left out."""
        if data is None:
            return None
        names = [one.name for one in fields(SizeTiming) if one.name != "sizes"]
        timings = (
            SizeTiming(sizes=tuple(one["sizes"]), **{name: one[name] for name in names}) for one in data["timings"]
        )
        lists: dict[str, Any] = {name: tuple(data[name]) for name in ("sizes", "lows", "variants")}
        return cls(workload=data["workload"], table=read_table(data["table"]), timings=tuple(timings), **lists)


@dataclass(frozen=True, kw_only=True)
class ScheduleInfo:
    match: str
    verified: bool
    latency_us: float | None
    """The latency is None unless this workload was measured on this target. A range's times are geometric means."""
    origin: str
    template: str
    config: Config
    workload: str
    target: str
    gflops: float | None = None
    peak_gflops: float | None = None
    """The peak is measured in the same round as the latency, as are the default's and the library's times."""
    default_latency_us: float | None = None
    library_latency_us: float | None = None
    library: str | None = None
    memory_floor_us: float | None = None
    """This is the time of a kernel that only reads the inputs and writes the outputs."""
    neighbour: str | None = None
    """For a nearest match, this names the workload that was tuned."""
    reference: str | None = None
    """A user's kernel was verified against `expected` data, or against the `default` schedule's output."""
    timing: str | None = None
    """On a GPU, all these times are `warm`, or `flushed`: taken with L2 emptied before each call."""
    conditions: str | None = None
    """This says what slowed the device as it was timed, if anything did."""
    range: RangeInfo | None = None
    """This is set if the kernel takes its sizes at run time."""


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    job: str | None
    """The id is None for an answer from the cache."""
    state: str
    outcomes: Mapping[str, int]
    """These count the trials that this job added, by outcome."""
    best: ScheduleInfo | None
    message: str
    workload: str
    target: str | None
    trials: int | None
    """`trials` and `seconds` are the job's budget."""
    seconds: float | None
    spent_s: float
    created_unix_s: float
    submitter: str = ""
    priority: int = 0
    kernel: str = ""
    """This is the kernel's name in other tuners' files, where `sizes` is its problem size."""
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
    timing: str | None = None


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
    offline: bool = False
    """This says that its agent is away, which a state such as `drained` or `quarantined` does not tell."""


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
    """This is the pairwise ranking accuracy, over pairs that differ by more than 2%. Chance gives 0.5."""
    first_choice: float
    """This is the top-1 score: the speed of the trial that is ranked first, as a fraction of the best."""


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    held_out: Quality | None
    incumbent: Quality | None
    """The promoted model and the analytic policy are scored on the same held-out trials."""
    analytic: Quality | None
    batch: Quality | None
    """The policy that was in use is scored on the new trials, before this model trains on them."""
    features: Mapping[str, float]
    predicted_us: Sequence[float] = ()
    """For some held-out trials, this is their problem's best time over their predicted speed."""
    measured_us: Sequence[float] = ()
    min_speedup: float | None = None
    """A query gets the model's choice above this predicted speedup over the default. None if none has proved real."""

    @property
    def lead(self) -> float | None:
        """This is by how much it puts more pairs in order than the analytic policy, to the nearest percent."""
        ours, theirs = self.held_out, self.analytic
        return round(ours.pairs_in_order - theirs.pairs_in_order, 2) if ours and theirs else None

    @property
    def proven(self) -> bool:
        return bool(self.held_out and self.held_out.trials >= MIN_HELD_OUT and (self.lead or 0) > 0)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "ModelReport":
        """Rebuilds a report from what `dataclasses.asdict` made of it."""
        scores: dict[str, Any] = {
            name: data[name] and Quality(**data[name]) for name in ("held_out", "incumbent", "analytic", "batch")
        }
        times: dict[str, Any] = {name: tuple(data.get(name, ())) for name in ("predicted_us", "measured_us")}
        return cls(features=data["features"], min_speedup=data.get("min_speedup"), **scores, **times)


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    id: int | None
    """The id is None for a bundle that is not stored."""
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
