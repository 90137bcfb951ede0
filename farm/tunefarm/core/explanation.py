"""Why a kernel is as fast as it is. Field names are those of `explain --json`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.core.reports import ScheduleInfo


@dataclass(frozen=True, kw_only=True)
class Roofline:
    flops: int
    moved_bytes: int
    arithmetic_floor_us: float | None
    memory_floor_us: float | None
    origin: str
    """Of the floors: `measured` beside the kernel, `borrowed` from another workload's, `published`, or `unknown`."""
    bound: str | None
    """`memory` or `arithmetic`, whichever has the higher floor."""
    share: float | None
    """That floor over the kernel's time."""


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    registers: int
    spill_bytes: int
    shared_bytes: int
    threads: int
    blocks: int
    resident_blocks: int
    share: float
    """Of the threads that an SM can hold."""


@dataclass(frozen=True, kw_only=True)
class KnobEffect:
    knob: str
    best: str
    worst: str
    slowdown: float
    """Of the worst value against the best."""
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
