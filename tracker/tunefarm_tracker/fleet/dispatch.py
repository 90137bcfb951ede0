"""Joins the scheduler to the store and to the event loop: jobs await results, and agents await work."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tunefarm.core.errors import AccessDeniedError, InputError, TunefarmError
from tunefarm.core.host.logs import about
from tunefarm.core.target import Device, Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.wire.channel import SessionOverError, StoreDownError
from tunefarm_tracker import metrics
from tunefarm_tracker.fleet.health import DeviceHealth
from tunefarm_tracker.fleet.leases import Lease, Member, Queue, Work
from tunefarm_tracker.fleet.scheduler import MAX_ATTEMPTS, Scheduler
from tunefarm_tracker.store.batching import Batcher
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.tables import devices, trials

log = logging.getLogger(__name__)

_REST_S = 1.0
_WATCH_S = 0.25
_TURNS_TO_MARK_SEEN = 1200  # Five minutes.
_STALL_S = 2.0
_CROWD, _LINGER_S = 100, 0.02
_JOIN_WAIT_S = 2.0
_REFUSED = f"{StoreDownError.PREFIX}has lost track of a lease"


@dataclass(frozen=True)
class Report:
    """What a device found."""

    lease_token: str = ""
    results: Mapping[int, Measurement] = field(default_factory=dict)
    failure: str = ""
    peak_probe: Measurement | None = None
    library: Measurement | None = None
    library_name: str = ""
    busy: str = ""
    memory_probe: Measurement | None = None
    contention: float = 1.0


@dataclass(frozen=True)
class Finished:
    device: str
    report: Report


class Fleet:
    def __init__(
        self,
        database: Database,
        known: Mapping[Device, DeviceHealth],
        targets: Iterable[Target],
        clock: Callable[[], float],
    ) -> None:
        self._database, self.scheduler = database, Scheduler(known, clock, self._drop)
        self._recorder = Batcher(database, trials.record)
        self._awaited: dict[Work, asyncio.Future[Finished | None]] = {}
        self._idle: defaultdict[str, dict[Member, asyncio.Future[None]]] = defaultdict(dict)
        self.real_targets = {target for target in targets if not target.recorded}
        """These are the targets of every device that has ever joined, kept here since every query needs them."""
        self._removed: set[str] = set()
        self._device_joined = asyncio.Event()

    async def run(self, queue: Queue, work: Work) -> Finished | None:
        """Queues work, and returns its result once that is stored, or None if the queue was withdrawn first."""
        self._awaited[work] = asyncio.get_running_loop().create_future()
        self.scheduler.add(queue, work)
        self._wake(queue, 1)
        try:
            return await self._awaited[work]
        finally:
            del self._awaited[work]

    async def register(self, device: Device, token: str, may_take: Callable[[str], bool]) -> str:
        """A device stays with the token that registered it. `may_take` says if this one may take another's."""
        saved = await self._database.write(devices.save, device, self._health_for(device, token, may_take))
        health, earlier = self._health_for(device, token, may_take), self.scheduler.members.get(device.id)
        health = replace(health, sound_unix_s=health.sound_unix_s or saved.sound_unix_s)
        with about(device=device.id):
            if earlier and earlier.session:
                log.warning("joined again while in the fleet; if that goes on, two agents share it, or one keeps dying")
            log.info("joined from %r as %s", device.host, device.target.name)
        session = self.scheduler.register(device, health).session
        if not device.target.recorded:
            self.real_targets.add(device.target)
        self._device_joined.set()
        self._device_joined = asyncio.Event()
        return session

    async def await_new_device(self) -> None:
        """Waits for a device to join, or for a short while, in which one may have been put back to work."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_JOIN_WAIT_S):
                await self._device_joined.wait()

    def member(self, session: str, token: str) -> Member:
        if session in self._removed:
            raise AccessDeniedError("an admin has removed this device from the fleet; start the agent again to rejoin")
        return self.scheduler.hear(session, token)

    async def sync(
        self, member: Member, report: Report, wait_s: float, leaving: bool
    ) -> tuple[list[int], Lease | None]:
        """Takes an agent's report, and returns the trials that were recorded and its next lease."""
        session, recorded = member.session, []
        storing = self._close_lease(member, report)
        if leaving:
            self.scheduler.dismiss(member, "offline")
            with about(device=member.device.id):
                log.info("left")
        lease = None if report.busy else self._lease(member)
        if member.storing:  # Also when this call repeats one that is still waiting for its commit.
            try:
                recorded = await asyncio.shield(member.storing)
            except TunefarmError:
                self.scheduler.dismiss(member, "offline")
                raise SessionOverError("the results could not be stored, and will be measured again") from None
        if lease is None and not leaving:
            if report.busy:  # It rests, so that its work goes to another device if there is one.
                await asyncio.sleep(min(wait_s, _REST_S))
            lease = self._lease(member) or await self._await_lease(member, wait_s)
            self.member(session, member.token)
        return recorded if storing else [], lease

    def holds(self, queue: Queue) -> bool:
        return any(member.lease and member.lease.queue is queue for member in self.scheduler.sessions.values())

    def expel(self, members: Iterable[Member], removed: bool = False) -> None:
        """Ends the devices' sessions. Their leases go back with no attempt counted."""
        for member in list(members):
            self._removed.update([member.session] if removed and member.session else ())
            self.scheduler.dismiss(member, "offline")
            self._wake_member(member)

    async def expire_leases(self) -> None:
        for turn in itertools.count(1):
            if turn % _TURNS_TO_MARK_SEEN == 0 and (online := self.scheduler.sessions.values()):
                self._database.write(devices.mark_seen, [member.device.id for member in online])
            before = time.monotonic()
            await asyncio.sleep(_WATCH_S)
            if (stalled_s := time.monotonic() - before) > _STALL_S:
                self.scheduler.extend_deadlines(stalled_s)
            for member in self.scheduler.sessions.values():
                if member.storing and not member.storing.done():  # It is the one who waits for us.
                    self.scheduler.hear(member.session, member.token)
            for member, why in self.scheduler.expire():
                with about(device=member.device.id):
                    log.warning("%s", why)
            for lane in self.scheduler.lanes.values():  # Work that came back from a lease has woken nobody.
                for queue in lane.queues:
                    self._wake(queue, len(queue.waiting))

    def _health_for(self, device: Device, token: str, may_take: Callable[[str], bool]) -> DeviceHealth:
        earlier = self.scheduler.members.get(device.id)
        health = earlier.health if earlier else DeviceHealth()
        if health.token not in ("", token) and not may_take(health.token):
            raise AccessDeniedError(
                f"the device {device.id} is known under another token; use that one, or have an admin revoke it "
                "or run `tunefarm devices remove`"
            )
        return replace(health, token=token)

    def _lease(self, member: Member) -> Lease | None:
        lease = None if member.lease else self.scheduler.lease(member)
        if lease and lease.holds_trials:  # Writes keep their order, so this is made before any result can be.
            self._record(trials.Leased(lease.token, [trial for work in lease.works for trial in work.binaries]))
        return lease

    def _close_lease(self, member: Member, report: Report) -> bool:
        """Ends the device's lease, and says whether there are results to store."""
        lease, device = member.lease, member.device
        if lease is None:
            return False
        if report.lease_token != lease.token:
            report = Report()  # The agent never saw this lease, and is repeating its last call.
        done = [work for work in lease.works if work.binaries.keys() <= report.results.keys()]
        if lease.works[0].peak_probe and done and not (report.peak_probe and report.peak_probe.latency_us):
            raise InputError("a final round's report needs the peak probe's time")
        member.busy, finished = report.busy, Finished(device.id, report)
        self.scheduler.end_lease(
            member, "finished" if len(done) == len(lease.works) else "lost" if report.failure else "returned"
        )
        self.scheduler.give_back(lease.queue, [work for work in lease.works if work not in done], report.failure)
        if report.failure:
            self.scheduler.blame(member, set(lease.works) - set(done), report.failure)
            with about(job=lease.queue.claim.job, device=device.id):
                log.warning("a lease failed: %s", report.failure)
        elif done:
            member.failures = 0
        if not (done and lease.holds_trials):
            self._resolve(done, finished)
            return False
        results = {trial: report.results[trial] for work in done for trial in work.binaries}
        member.storing = self._store(lease.queue, done, lease.token, results, finished)
        return True

    def _store(
        self, queue: Queue, works: list[Work], token: str | None, results: Mapping[int, Measurement], finished: Finished
    ) -> asyncio.Future[list[int]]:
        def stored(write: asyncio.Future[list[int]]) -> None:
            # A result is refused if the write that gave its trial the token has failed.
            refused = not write.exception() and len(write.result()) < len(results)
            self._resolve(works, write.exception() or (StoreDownError(_REFUSED) if refused else finished))
            if not write.exception():
                metrics.count_trials(queue.problem.target, (results[trial].outcome for trial in write.result()))
                if log.isEnabledFor(logging.DEBUG):
                    with about(job=queue.claim.job, device=finished.device, trials=write.result()):
                        log.debug("recorded")

        write = self._record(trials.Results(token, finished.device or None, results))
        write.add_done_callback(stored)
        return write

    def _record(self, event: trials.Leased | trials.Results) -> asyncio.Future[list[int]]:
        """A commit costs more than its rows, so in a crowd it waits a moment for other devices' reports."""
        return self._recorder.add(event, _LINGER_S if len(self.scheduler.sessions) >= _CROWD else 0.0)

    def _drop(self, queue: Queue, work: Work) -> None:
        message = f"no result after {MAX_ATTEMPTS} attempts; the last time, {work.failure}"
        lost = dict.fromkeys(work.binaries, Measurement(Outcome.LOST, message=message))
        if queue.withdrawn or queue.checks:
            self._resolve([work], None if queue.withdrawn else Finished("", Report(results=lost)))
        elif work.final:
            self._resolve([work], TunefarmError(f"the final round gave {message}"))
        else:
            self._store(queue, [work], None, lost, Finished("", Report(results=lost)))

    def _resolve(self, works: Iterable[Work], result: Finished | BaseException | None) -> None:
        for future in (self._awaited[work] for work in works if work in self._awaited):
            if future.done():
                continue
            if isinstance(result, BaseException):
                future.set_exception(result)
                future.exception()  # Its job may be ending already.
            else:
                future.set_result(result)

    async def _await_lease(self, member: Member, wait_s: float) -> Lease | None:
        member.busy, idle = "", self._idle[member.device.target.name]
        self._wake_member(member)
        woken = idle[member] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([woken], timeout=wait_s)
        finally:
            if idle.get(member) is woken:
                del idle[member]
        return self._lease(member)

    def _wake(self, queue: Queue, limit: int) -> None:
        idle = self._idle[queue.problem.target.name]
        able = (member for member in idle if member.available and queue.fits(member.device))
        for member in [queue.checks] if queue.checks else list(itertools.islice(able, limit)):
            self._wake_member(member)

    def _wake_member(self, member: Member) -> None:
        if woken := self._idle[member.device.target.name].pop(member, None):
            woken.set_result(None)
