"""Who runs what: sessions, queues and expiring leases. It decides from its inputs and a clock, and does no I/O."""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tunefarm.core.target import Device, Target
from tunefarm.core.trial import setup_limit_s
from tunefarm.wire.channel import SessionOverError
from tunefarm_tracker import metrics
from tunefarm_tracker.fleet.health import DeviceHealth
from tunefarm_tracker.fleet.leases import MAX_FAILURES, Lease, Member, Queue, Work
from tunefarm_tracker.fleet.shares import Shares

HEARTBEAT_S = 2.0
SILENCE_S = 12.0
MAX_ATTEMPTS = 3
_MAX_IN_A_LEASE = 4
_BACKOFF_S = 60.0


@dataclass
class Lane:
    """One target's online devices and open queues."""

    shares: Shares
    members: set[Member] = field(default_factory=set)
    queues: list[Queue] = field(default_factory=list)


class Scheduler:
    def __init__(
        self, known: Mapping[Device, DeviceHealth], clock: Callable[[], float], drop: Callable[[Queue, Work], None]
    ) -> None:
        """`drop` is told of work that will never be leased again: it is withdrawn, or has used up its attempts."""
        self.members = {device.id: Member(device, health) for device, health in known.items()}
        self._clock, self._drop = clock, drop
        self.sessions: dict[str, Member] = {}
        self.lanes: dict[str, Lane] = {}

    def register(self, device: Device, health: DeviceHealth | None = None) -> Member:
        if earlier := self.members.get(device.id):
            self.dismiss(earlier, "offline", "its agent started again while holding the lease")
        member = Member(device, health or DeviceHealth(), secrets.token_hex(16), self._clock(), joined=self._clock())
        self.members[device.id] = self.sessions[member.session] = member
        self._lane(device.target).members.add(member)
        return member

    def hear(self, session: str, token: str = "") -> Member:
        member = self.sessions.get(session)
        if member is None or member.token != token:
            raise SessionOverError("this session has ended; register again")
        member.seen = self._clock()
        return member

    def dismiss(self, member: Member, absence: str, failure: str = "") -> None:
        if member.check:
            self.withdraw(member.check)
        if lease := self.end_lease(member, "lost" if failure else "returned"):
            self.give_back(lease.queue, lease.works, failure)
        self.sessions.pop(member.session, None)
        self._lane(member.device.target).members.discard(member)
        member.session, member.absence = "", absence

    def expire(self) -> list[tuple[Member, str]]:
        """Dismisses the devices that have fallen silent or overrun a lease, and says which and why."""
        now, dismissed = self._clock(), []
        for member in list(self.sessions.values()):
            silent = now - member.seen > SILENCE_S
            if silent or (member.lease and now > member.lease.deadline):
                why = f"device {member.device.id} {'fell silent' if silent else 'did not finish its lease in time'}"
                self.dismiss(member, "offline" if silent else "unhealthy", why)
                dismissed.append((member, why))
        return dismissed

    def extend_deadlines(self, seconds: float) -> None:
        """Extends every deadline by a time in which the tracker itself was stalled."""
        for member in self.sessions.values():
            member.seen += seconds
            member.lease = member.lease and replace(member.lease, deadline=member.lease.deadline + seconds)

    def utilisation_of(self, member: Member) -> float:
        """Returns a device's utilisation: the fraction of its time in the fleet that it has spent on leases."""
        now = self._clock()
        return (member.busy_s + (now - member.lease.started if member.lease else 0)) / max(now - member.joined, 1e-3)

    def open(self, queue: Queue) -> None:
        if queue.checks:
            queue.checks.check = queue
        elif queue not in (queues := self._lane(queue.problem.target).queues):
            queues.append(queue)

    def add(self, queue: Queue, work: Work) -> None:
        if queue.withdrawn:
            self._drop(queue, work)
            return
        self.open(queue)
        queue.waiting.append(work)

    def withdraw(self, queue: Queue) -> None:
        queue.withdrawn = True
        while queue.waiting:
            self._drop(queue, queue.waiting.pop())
        lane = self._lane(queue.problem.target)
        lane.queues = [other for other in lane.queues if other is not queue]
        if queue.checks and queue.checks.check is queue:
            queue.checks.check = None

    def give_back(self, queue: Queue, works: Iterable[Work], failure: str = "") -> None:
        """Queues leased work again. It loses an attempt only if there was a failure."""
        for work in works:
            if failure:
                work.attempts, work.failure = work.attempts + 1, failure
            if work.attempts >= MAX_ATTEMPTS:
                self._drop(queue, work)
            else:
                self.add(queue, work)

    def eligible(self, queue: Queue) -> list[Member]:
        members = self._lane(queue.problem.target).members
        return [member for member in members if member.health.takes_work and queue.fits(member.device)]

    def fair_devices(self, queue: Queue) -> int:
        """Returns the queue's fair share of the devices, which is what its job should keep work ready for."""
        ours = queue.claim
        rivals = [
            one.claim for one in self._lane(queue.problem.target).queues if one.claim.precedence >= ours.precedence
        ]
        submitters = {claim.submitter for claim in rivals} | {ours.submitter}
        own = sum(claim.submitter == ours.submitter and claim.priority >= ours.priority for claim in rivals)
        return math.ceil(sum(not member.busy for member in self.eligible(queue)) / len(submitters) / max(1, own))

    def lease(self, member: Member) -> Lease | None:
        """Returns the next lease for a member that holds none."""
        lane, queue = self._lane(member.device.target), member.check
        if member.available and not (queue and queue.waiting):
            queue = lane.shares.choose(
                one for one in lane.queues if one.fits(member.device) and self._bring_forward(one, member)
            )
        if not (member.session and queue and queue.waiting):
            return None
        share = min(_MAX_IN_A_LEASE, math.ceil(len(queue.waiting) / len(lane.members)))
        works = [queue.waiting.popleft()]
        while len(works) < share and not (works[0].alone or queue.waiting[0].alone):
            works.append(queue.waiting.popleft())
        if not queue.checks:
            lane.queues.remove(queue)
            lane.queues.append(queue)
        lane.shares.take(queue.claim)
        now = self._clock()
        member.lease = Lease(secrets.token_hex(16), queue, tuple(works), now, now + _allowance_s(queue, works))
        return member.lease

    def blame(self, member: Member, works: Iterable[Work], failure: str) -> None:
        """Records a lease that the device gave back as failed. Another device then shows if the work is at fault."""
        member.failures, member.failure, member.failed = member.failures + 1, failure, self._clock()
        for work in works:
            work.failed_on.add(member.device.id)

    def end_lease(self, member: Member, end: str) -> Lease | None:
        lease, member.lease = member.lease, None
        if lease:
            member.busy_s += self._clock() - lease.started
            self._lane(member.device.target).shares.release(lease.queue.claim)
            metrics.count_lease(member.device.target, end, self._clock() - lease.started)
        return lease

    def _bring_forward(self, queue: Queue, member: Member) -> bool:
        """Puts first the work that the member may take. It may not take what another device has better odds with."""

        def avoids(one: Member, work: Work) -> bool:
            backing_off = one.failures >= MAX_FAILURES and self._clock() < one.failed + _BACKOFF_S
            return backing_off or one.device.id in work.failed_on

        if not queue.waiting or not avoids(member, queue.waiting[0]):
            return bool(queue.waiting)
        others = self.eligible(queue)
        for position, work in enumerate(queue.waiting):
            if not avoids(member, work) or all(avoids(other, work) for other in others):
                queue.waiting.rotate(-position)
                return True
        return False

    def _lane(self, target: Target) -> Lane:
        return self.lanes.get(target.name) or self.lanes.setdefault(target.name, Lane(Shares(self._clock)))


def _allowance_s(queue: Queue, works: list[Work]) -> float:
    """Returns a lease's time limit. It exceeds the sum of the agent's own, so only a stuck agent passes it."""
    once_s = setup_limit_s(queue.problem.workload) + 2 * queue.run_limit_s * sum(len(work.binaries) for work in works)
    return once_s * (2 if works[0].final else 1)
