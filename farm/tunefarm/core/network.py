"""A neural network as the farm sees it: its workloads, each with a count."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.workload import Workload

Dims = Mapping[str, int | str | Iterable[int | str]]


@dataclass(frozen=True)
class OnnxSource:
    """What `read_onnx` was given."""

    path: Path
    dims: Dims
    dtype: str | None
    threads: int


@dataclass(frozen=True)
class LeftOut:
    """Operators of one kind that no kernel stands in for."""

    operator: str
    reason: str
    count: int


@dataclass(frozen=True)
class Network:
    workloads: Mapping[Workload, int]
    """Each workload has the number of its calls in one run of the model at each combination of sizes."""
    left_out: Sequence[LeftOut] = ()
    source: OnnxSource | None = field(default=None, compare=False, repr=False, kw_only=True)
    """An export reads the model from there again."""


@dataclass(frozen=True)
class ModelExport:
    """What became of a model's sites in its export."""

    target: str
    operators: int
    threads: int
    """Those that its kernels use. It is 0 if it has none that run on a CPU."""
    left_out: Sequence[LeftOut]


@dataclass(frozen=True, kw_only=True)
class WorkloadInfo:
    workload: str
    count: int
    before_us: float | None
    """The time of one call of the default schedule, timed beside the best."""
    after_us: float | None
    share: float | None
    """Its share of the time that all calls of the tuned workloads take."""
    best: ScheduleInfo | None
    jobs: tuple[str, ...]
    message: str


@dataclass(frozen=True, kw_only=True)
class NetworkInfo:
    state: str
    outcomes: Mapping[str, int]
    before_us: float
    """The time of all calls of the tuned workloads, as is `after_us`."""
    after_us: float
    workloads: Sequence[WorkloadInfo]
    left_out: Sequence[LeftOut]
