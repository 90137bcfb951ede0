"""Who runs what: sessions, queues and expiring leases. It decides from its inputs and a clock, and does no I/O."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tunefarm.core.schedule import Binary
from tunefarm.core.target import Device, Problem
from tunefarm.core.trial import setup_limit_s
from tunefarm.wire.channel import SessionOverError

HEARTBEAT_S = 1.0
SILENCE_S = 12.0
MOST_ATTEMPTS = 3
_MOST_IN_A_LEASE = 4


@dataclass(eq=False)
class Work:
    """One trial, or the contenders of a final round."""

    binaries: Mapping[int, Binary]
    final: bool = False
    peak_probe: Binary | None = None
    attempts: int = 0
    failure: str = ""

    @property
    def alone(self) -> bool:
        """Work that has failed goes alone, so that a second failure counts against nothing else."""
        return self.final or self.attempts > 0


@dataclass(eq=False)
class Queue:
    """One job's work."""

    problem: Problem
    run_limit_s: float
    yardstick: Binary | None = None
    best_ratio: float | None = None
    waiting: deque[Work] = field(default_factory=deque)
    withdrawn: bool = False


@dataclass(frozen=True)
class Lease:
    token: str
    queue: Queue
    works: tuple[Work, ...]
    deadline: float


@dataclass(eq=False)
class Member:
    device: Device
    session: str = ""
    """Empty while the device is out of the fleet."""
    seen: float = 0.0
    lease: Lease | None = None
    absence: str = "offline"
    busy: str = ""
    """Why its last lease could not be timed."""

    @property
    def state(self) -> str:
        return self.absence if not self.session else "busy" if self.lease else "idle"

    def takes(self, problem: Problem) -> bool:
        same = self.device.target.name == problem.target.name
        return bool(self.session) and same and not self.device.refusal(problem.workload)


class Scheduler:
    def __init__(
        self, known: Iterable[Device], clock: Callable[[], float], drop: Callable[[Queue, Work], None]
    ) -> None:
        """`drop` is told of work that will never be leased again: it is withdrawn, or has used up its attempts."""
        self.members = {device.id: Member(device) for device in known}
        self._clock, self._drop = clock, drop
        self._sessions: dict[str, Member] = {}
        self.queues: list[Queue] = []

    def register(self, device: Device) -> Member:
        if earlier := self.members.get(device.id):
            self.dismiss(earlier, "offline", "its agent started again while holding the lease")
        member = self.members[device.id] = Member(device, secrets.token_hex(16), self._clock())
        self._sessions[member.session] = member
        return member

    def hear(self, session: str) -> Member:
        if session not in self._sessions:
            raise SessionOverError("this session has ended; register again")
        self._sessions[session].seen = self._clock()
        return self._sessions[session]

    def dismiss(self, member: Member, absence: str, failure: str = "") -> None:
        if lease := member.lease:
            self.give_back(lease.queue, lease.works, failure)
        self._sessions.pop(member.session, None)
        member.session, member.lease, member.absence = "", None, absence

    def expire(self) -> None:
        now = self._clock()
        for member in list(self._sessions.values()):
            if now - member.seen > SILENCE_S:
                self.dismiss(member, "offline", f"device {member.device.id} fell silent")
            elif member.lease and now > member.lease.deadline:
                self.dismiss(member, "unhealthy", f"device {member.device.id} did not finish its lease in time")

    def add(self, queue: Queue, work: Work) -> None:
        if queue.withdrawn:
            self._drop(queue, work)
            return
        queue.waiting.append(work)
        if queue not in self.queues:
            self.queues.append(queue)

    def withdraw(self, queue: Queue) -> None:
        queue.withdrawn = True
        while queue.waiting:
            self._drop(queue, queue.waiting.pop())
        self.queues = [other for other in self.queues if other is not queue]

    def give_back(self, queue: Queue, works: Iterable[Work], failure: str = "") -> None:
        """Queues leased work again. It loses an attempt only if there was a failure."""
        for work in works:
            if failure:
                work.attempts, work.failure = work.attempts + 1, failure
            if work.attempts >= MOST_ATTEMPTS:
                self._drop(queue, work)
            else:
                self.add(queue, work)

    def takers(self, problem: Problem) -> int:
        return sum(member.takes(problem) and not member.busy for member in self._sessions.values())

    def hindrance(self, problem: Problem) -> str:
        return next((member.busy for member in self._sessions.values() if member.takes(problem) and member.busy), "")

    def lease(self, member: Member) -> Lease | None:
        """The next lease for a member that holds none. Jobs take turns."""
        queue = next((queue for queue in self.queues if member.takes(queue.problem)), None)
        if queue is None:
            return None
        share = min(_MOST_IN_A_LEASE, math.ceil(len(queue.waiting) / len(self._sessions)))
        works = [queue.waiting.popleft()]
        while len(works) < share and not (works[0].alone or queue.waiting[0].alone):
            works.append(queue.waiting.popleft())
        self.queues.remove(queue)
        if queue.waiting:
            self.queues.append(queue)
        member.lease = Lease(secrets.token_hex(16), queue, tuple(works), self._clock() + _allowance_s(queue, works))
        return member.lease


def _allowance_s(queue: Queue, works: list[Work]) -> float:
    """More than the agent's own limits add up to, so that only a stuck agent passes it."""
    once_s = setup_limit_s(queue.problem.workload) + 2 * queue.run_limit_s * sum(len(work.binaries) for work in works)
    return once_s * (2 if works[0].final else 1)
