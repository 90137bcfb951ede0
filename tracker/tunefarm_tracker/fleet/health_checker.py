"""Checks each device with a known kernel now and then, quarantines faulty ones, and drains devices on request."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Callable
from dataclasses import replace

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.logs import about
from tunefarm.core.reports import DeviceInfo
from tunefarm.core.schedule import Binary
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import run_limit_s
from tunefarm.core.workload import Workload
from tunefarm.kernels import backends
from tunefarm.kernels.backends import HEALTH_CHECK
from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker import metrics
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet.health import DeviceHealth, after_check
from tunefarm_tracker.fleet.leases import Member, Queue, Work
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.tables import devices

log = logging.getLogger(__name__)

_AGAIN_S = 10.0


class HealthChecker:
    def __init__(
        self,
        context: TrackerContext,
        restart_jobs: Callable[[Target], None],
        every_s: float,
        clock: Callable[[], float],
    ) -> None:
        self._context, self._scheduler, self._restart_jobs = context, context.fleet.scheduler, restart_jobs
        self._every_s, self._clock = every_s, clock
        self._due: weakref.WeakKeyDictionary[Member, float] = weakref.WeakKeyDictionary()
        self._kernels: dict[Problem, Binary] = {}
        self._building = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def known_kernel(self, workload: Workload, target: Target) -> Binary:
        problem = Problem(workload, target)
        async with contextlib.nullcontext() if problem in self._kernels else self._building:
            if problem not in self._kernels:
                self._kernels[problem] = await self._context.workers.run(backends.build_default, problem)
        return self._kernels[problem]

    async def keep_checking(self) -> None:
        """Checks each device as it joins, and at intervals after that."""
        try:
            while True:
                await asyncio.sleep(0.25)
                for member in self._scheduler.sessions.values() if self._every_s else ():
                    resting = member.health.drained or member.health.quarantine or member.device.target.recorded
                    if not resting and self._due.get(member, 0) <= self._clock():
                        self._due[member] = float("inf")
                        self._tasks.add(task := asyncio.create_task(self._check(member)))
                        task.add_done_callback(self._tasks.discard)
        finally:
            for task in self._tasks:
                task.cancel()

    async def quarantine(self, member: Member, why: str) -> None:
        """Stops the device's work at once, and sets its results aside, retrying until the store takes the write."""
        device, member.health = member.device, replace(member.health, quarantine=why)
        metrics.QUARANTINES.inc()
        with about(device=device.id):
            log.error("quarantined: %s; `tunefarm devices resume %s` puts it back", why, device.id)
        while True:
            with contextlib.suppress(StoreDownError):
                firsts = await self._context.database.write(devices.quarantine, device.id, member.health)
                break
            await asyncio.sleep(1)
        self._restart_jobs(device.target)
        for template, first in firsts.items():
            self._context.learner.retrain_without(template, first)

    async def manage(self, device: str, action: str) -> DeviceInfo:
        if action not in ("drain", "resume", "remove"):
            raise InputError(f"unknown action {action[:40]!r}; use drain, resume or remove")
        if (member := self._scheduler.members.get(device)) is None:
            raise InputError(f"there is no device {device[:80]!r}; `tunefarm devices` lists them")
        if action == "remove":
            await self._context.database.write(devices.remove, device)
            self._context.fleet.expel(filter(None, [self._scheduler.members.pop(device, None)]), removed=True)
            info = replace(member.describe(), state="removed")
        else:
            now = await self._context.database.write(stamp)
            member = self._scheduler.members.get(device, member)  # Its agent may have joined again meanwhile.
            afresh = action == "resume" and member.health.quarantine
            health = (
                DeviceHealth(member.health.token, sound_unix_s=now)
                if afresh
                else replace(member.health, drained=action == "drain")
            )
            member.health = health
            await self._context.database.write(devices.save_health, device, health)
            if afresh:
                self._due.pop(member, None)
            info = self._scheduler.members.get(device, member).describe()
        with about(device=device):
            log.info("is now %s", info.state)
        return info

    async def _check(self, member: Member) -> None:
        device, wait_s = member.device, min(self._every_s, _AGAIN_S)
        queue = Queue(Problem(HEALTH_CHECK, device.target), run_limit_s(HEALTH_CHECK), checks=member)
        try:
            binary = await self.known_kernel(HEALTH_CHECK, device.target)
            finished = await self._context.fleet.run(queue, Work({0: binary})) if member.session else None
            if finished:
                result, setting = finished.report.results[0], f"{device.driver}/{binary.digest[:16]}"
                now = await self._context.database.write(stamp) if result.samples_us else 0.0
                member = self._scheduler.members.get(device.id, member)
                health = after_check(
                    member.health, result, setting, device.target.kind, now, finished.report.contention
                )
                if health.quarantine:
                    await self.quarantine(member, health.quarantine)
                    return
                member.health, wait_s = health, wait_s if health.strikes else self._every_s
                await self._context.database.write(devices.save_health, device.id, health)
        except TunefarmError as error:
            with about(device=device.id):
                log.warning("could not be checked: %s", error)
        finally:
            self._scheduler.withdraw(queue)
            self._due[member] = self._clock() + wait_s
