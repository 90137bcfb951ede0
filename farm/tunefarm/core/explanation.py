"""Why a kernel is as fast as it is. Field names are those of `explain --json`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.core.reports import ScheduleInfo

_NOISE = 1.02


def beats(latency_us: float | None, floor_us: float | None) -> bool:
    """Says whether a kernel ran below a floor by more than timing noise, which shows that the floor is wrong."""
    return bool(latency_us and floor_us and floor_us > _NOISE * latency_us)


def beats_peak(schedule: ScheduleInfo) -> bool:
    """Says whether a kernel ran faster than the peak that was measured beside it. A range may do so at any size."""
    rates = [schedule.gflops or 0, *(one.gflops for one in (schedule.range.timings if schedule.range else ()))]
    return bool(schedule.peak_gflops and max(rates) > _NOISE * schedule.peak_gflops)


@dataclass(frozen=True, kw_only=True)
class Roofline:
    flops: int
    moved_bytes: int
    arithmetic_floor_us: float | None
    memory_floor_us: float | None
    origin: str
    """The floors are `measured` beside the kernel, `borrowed` from another workload, `published`, or `unknown`."""
    bound: str | None
    """The kernel is bound by `memory` or `arithmetic`, whichever has the higher floor."""
    share: float | None
    """This is the fraction of the roofline that the kernel reaches: the higher floor over its time."""
    beaten: Sequence[str] = ()
    """These name the floors that the kernel ran below, which are wrong. With any, `bound` and `share` are None."""


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    registers: int
    spill_bytes: int
    shared_bytes: int
    threads: int
    blocks: int
    resident_blocks: int
    share: float
    """This is the occupancy: resident threads as a fraction of those that an SM can hold."""


@dataclass(frozen=True, kw_only=True)
class KnobEffect:
    knob: str
    best: str
    """This is the value that the best schedule has."""
    worst: str
    slowdown: float
    """This is the time with the worst value over the time with the best."""
    origin: str


@dataclass(frozen=True, kw_only=True)
class Failures:
    outcome: str
    count: int
    message: str


@dataclass(frozen=True, kw_only=True)
class Explanation:
    schedule: ScheduleInfo
    words: Sequence[str]
    roofline: Roofline | None
    occupancy: Occupancy | None
    trials: int
    knobs: Sequence[KnobEffect]
    failures: Sequence[Failures]
    advice: Sequence[str]
    source: str | None
