"""The scheduler's records: work, a job's queue of it, leases, and the devices that hold them."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunefarm.core.ranges import Sizes
from tunefarm.core.reports import DeviceInfo
from tunefarm.core.schedule import Binary
from tunefarm.core.target import Device, Problem
from tunefarm_tracker.fleet.health import DeviceHealth
from tunefarm_tracker.fleet.shares import Claim

MAX_FAILURES = 3


@dataclass(eq=False)
class Work:
    """One trial, or the contenders of a final round."""

    binaries: Mapping[int, Binary]
    final: bool = False
    peak_probe: Binary | None = None
    memory_probe: Binary | None = None
    without_library: bool = False
    attempts: int = 0
    failure: str = ""
    failed_on: set[str] = field(default_factory=set)

    @property
    def alone(self) -> bool:
        """Work that has failed goes alone, so that a second failure counts against nothing else."""
        return self.final or self.attempts > 0


@dataclass(eq=False)
class Queue:
    """One job's work, or one device's check."""

    problem: Problem
    run_limit_s: float
    claim: Claim = field(default_factory=Claim)
    checks: "Member | None" = None
    baseline: Binary | None = None
    best_ratio: float | None = None
    timed_sizes: dict[Sizes, float | None] = field(default_factory=dict)
    """For a range, where it is timed, with the best ratio at each."""
    waiting: deque[Work] = field(default_factory=deque)
    withdrawn: bool = False
    _fits: dict[tuple[object, ...], bool] = field(default_factory=dict)

    def fits(self, device: Device) -> bool:
        """Says whether a device of the problem's target can run the workload."""
        if (abilities := device.abilities) not in self._fits:
            self._fits[abilities] = not device.refusal(self.problem.workload, self.problem.timing)
        return self._fits[abilities]


@dataclass(frozen=True)
class Lease:
    token: str
    queue: Queue
    works: tuple[Work, ...]
    started: float
    deadline: float

    @property
    def holds_trials(self) -> bool:
        return not (self.works[0].final or self.queue.checks)


@dataclass(eq=False)
class Member:
    device: Device
    health: DeviceHealth = field(default_factory=DeviceHealth)
    session: str = ""
    """The session is empty while the device is out of the fleet."""
    seen: float = 0.0
    lease: Lease | None = None
    check: Queue | None = None
    absence: str = "offline"
    busy: str = ""
    """This says why the device's last lease could not be timed."""
    failures: int = 0
    """This counts the leases in a row that the device could not run."""
    failure: str = ""
    failed: float = 0.0
    storing: asyncio.Future[Any] | None = None
    """This is the database write of the device's last report."""
    joined: float = 0.0
    busy_s: float = 0.0
    """This is the time spent on leases that have ended, since the device joined."""

    @property
    def token(self) -> str:
        return self.health.token

    @property
    def state(self) -> str:
        if self.health.quarantine:
            return "quarantined"
        if self.health.drained:
            return "draining" if self.lease else "drained"
        if self.session and self.failures >= MAX_FAILURES:
            return "unhealthy"
        return self.absence if not self.session else "busy" if self.lease else "idle"

    @property
    def available(self) -> bool:
        return bool(self.session) and self.health.takes_work

    def describe(self) -> DeviceInfo:
        device, note = self.device, self.health.note or self.busy or (self.failure if self.failures else "")
        return DeviceInfo(
            id=device.id,
            target=device.target.name,
            state=self.state,
            host=device.host,
            note=note,
            offline=not self.session,
            driver=device.driver,
            cores=device.cores,
            memory_bytes=device.memory_bytes,
        )
