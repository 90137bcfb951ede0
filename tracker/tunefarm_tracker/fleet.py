"""Joins the scheduler to the store and to the event loop: jobs await results, and agents await work."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.target import Device
from tunefarm.core.trial import Measurement, Outcome
from tunefarm_tracker.scheduler import MOST_ATTEMPTS, Lease, Member, Queue, Scheduler, Work
from tunefarm_tracker.store import problems, trials
from tunefarm_tracker.store.database import Database

log = logging.getLogger(__name__)

_REST_S = 1.0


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


@dataclass(frozen=True)
class Finished:
    device: str
    report: Report


class Fleet:
    def __init__(self, database: Database, known: Iterable[Device], clock: Callable[[], float]) -> None:
        self._database, self.scheduler = database, Scheduler(known, clock, self._drop)
        self._awaited: dict[Work, asyncio.Future[Finished | None]] = {}
        self._tokens: dict[Work, str] = {}
        self._idle: dict[Member, asyncio.Event] = {}

    async def run(self, queue: Queue, work: Work) -> Finished | None:
        """The result once it is stored, or None if the queue was withdrawn first."""
        self._awaited[work] = asyncio.get_running_loop().create_future()
        self.scheduler.add(queue, work)
        self._wake(queue)
        try:
            return await self._awaited[work]
        finally:
            del self._awaited[work]
            self._tokens.pop(work, None)

    async def register(self, device: Device) -> str:
        await self._database.write(problems.save_device, device)
        log.info("device %r joined from %r as %s", device.id, device.host, device.target.name)
        return self.scheduler.register(device).session

    async def sync(self, session: str, report: Report, wait_s: float, leaving: bool) -> Lease | None:
        member = self.scheduler.hear(session)
        writes = self._close_lease(member, report)
        if leaving:
            self.scheduler.dismiss(member, "offline")
            log.info("device %r left", member.device.id)
        if report.busy and not leaving:  # It rests, so that its work goes to another device if there is one.
            await asyncio.sleep(min(wait_s, _REST_S))
        lease = None if member.lease else self.scheduler.lease(member)
        if lease is None and not leaving:
            member.busy = ""
            await self._await_work(member, wait_s)
            lease = None if member.lease else self.scheduler.lease(member)
        if lease and not lease.works[0].final:
            self._tokens.update((work, lease.token) for work in lease.works if work in self._awaited)
            ids = [trial for work in lease.works for trial in work.binaries]
            writes.append(self._database.write(trials.lease, lease.token, ids))
        await asyncio.shield(asyncio.gather(*writes))
        return lease

    def wanted_lease(self, session: str) -> str:
        lease = self.scheduler.hear(session).lease
        return lease.token if lease and not lease.queue.withdrawn else ""

    def holds(self, queue: Queue) -> bool:
        return any(member.lease and member.lease.queue is queue for member in self.scheduler.members.values())

    async def keep_watch(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self.scheduler.expire()
            for queue in self.scheduler.queues:  # Work that came back from a lease has woken nobody.
                self._wake(queue)

    def _close_lease(self, member: Member, report: Report) -> list[asyncio.Future[Any]]:
        lease, device = member.lease, member.device.id
        if lease is None:
            return []
        if report.lease_token != lease.token:
            report = Report()  # The agent never saw this lease, and is repeating its last call.
        done = [work for work in lease.works if work.binaries.keys() <= report.results.keys()]
        final = lease.works[0].final
        if lease.works[0].peak_probe and done and not (report.peak_probe and report.peak_probe.latency_us):
            raise InputError("a final round's report needs the peak probe's time")
        member.lease, member.busy = None, report.busy
        self.scheduler.give_back(lease.queue, [work for work in lease.works if work not in done], report.failure)
        results = {} if final else {trial: report.results[trial] for work in done for trial in work.binaries}
        return [self._store(done, lease.token, results, Finished(device, report))] if done else []

    def _store(
        self, works: list[Work], token: str | None, results: Mapping[int, Measurement], finished: Finished
    ) -> asyncio.Future[int]:
        write = self._database.write(trials.record, token, finished.device or None, results)
        write.add_done_callback(lambda _: self._resolve(works, write.exception() or finished))
        return write

    def _drop(self, queue: Queue, work: Work) -> None:
        message = f"no result after {MOST_ATTEMPTS} attempts; the last time, {work.failure}"
        if queue.withdrawn:
            self._resolve([work], None)
        elif work.final:
            self._resolve([work], TunefarmError(f"the final round gave {message}"))
        else:
            lost = dict.fromkeys(work.binaries, Measurement(Outcome.LOST, message=message))
            self._store([work], self._tokens.get(work), lost, Finished("", Report(results=lost)))

    def _resolve(self, works: Iterable[Work], result: Finished | BaseException | None) -> None:
        for future in (self._awaited[work] for work in works if work in self._awaited):
            if future.done():
                continue
            if isinstance(result, BaseException):
                future.set_exception(result)
            else:
                future.set_result(result)

    async def _await_work(self, member: Member, wait_s: float) -> None:
        woken = self._idle[member] = asyncio.Event()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), wait_s)
        finally:
            if self._idle.get(member) is woken:
                del self._idle[member]

    def _wake(self, queue: Queue) -> None:
        """Wakes no more devices than there is work for."""
        for member in [member for member in self._idle if member.takes(queue.problem)][: len(queue.waiting)]:
            self._idle.pop(member).set()
