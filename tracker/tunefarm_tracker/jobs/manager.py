"""Accepts jobs, keeps every unfinished one running, and describes and cancels them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tunefarm.core.backends import backend_named
from tunefarm.core.budget import Budget
from tunefarm.core.errors import AccessDeniedError, InputError, TunefarmError
from tunefarm.core.gpus import catalogued
from tunefarm.core.reports import ENDED_STATES, JobInfo, TokenInfo
from tunefarm.core.target import Device, Problem, Target
from tunefarm.core.workload import Workload
from tunefarm.kernels.backends import check_toolchain
from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker import metrics
from tunefarm_tracker.cache.queries import check_space
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet import targets
from tunefarm_tracker.fleet.embedded_host import EmbeddedHost
from tunefarm_tracker.jobs.run import Gates, JobRun
from tunefarm_tracker.jobs.slots import Slots
from tunefarm_tracker.jobs.turns import Turns
from tunefarm_tracker.store.tables import entries, imported_schedules, jobs, problems
from tunefarm_tracker.store.tables.jobs import JobSpec

_SWEEP_S = 5.0
_MANY = 20


class Request(NamedTuple):
    workload: Workload
    target: str
    budget: Budget


class Jobs:
    def __init__(self, context: TrackerContext, embedded_host: EmbeddedHost | None) -> None:
        self._context, self._database, self.embedded_host = context, context.database, embedded_host
        self.running: dict[str, JobRun] = {}
        lanes = context.fleet.scheduler.lanes
        self._gates = Gates(asyncio.Semaphore(2), Turns(), Slots(lambda target: len(lanes[target].members)))
        self.resumed, self._starting = False, asyncio.Lock()
        self._paused: dict[str, str] = {}
        self._closed = self.lacks_compiler = False

    async def known_targets(self, workload: Workload, asked: str, own: str = "") -> list[Target]:
        """Returns the targets that the name allows, with the caller's own or the embedded farm's first."""
        if workload.recorded:
            stored = await self._database.read(problems.all_targets)
            return targets.recordings(asked, [target for target in stored if target.suits(workload)])
        known, first = self._context.fleet.real_targets, {own}
        self._check_backend(workload, asked)
        if self.embedded_host:
            known, asked = (
                known | set(self.embedded_host.targets),
                asked or self.embedded_host.default_target(workload),
            )
            first = {target.name for target in self.embedded_host.targets}
        return sorted(
            targets.matching(asked, [one for one in known if one.suits(workload)]),
            key=lambda target: target.name not in first,
        )

    def _check_backend(self, workload: Workload, asked: str) -> None:
        if asked and workload.backend:
            own, embedded = backend_named(workload.backend), self.embedded_host
            known = [*self._context.fleet.real_targets, *(embedded.targets if embedded else ())]
            named = targets.matching(asked, known) or filter(None, [catalogued(asked)])
            if asked.lower() not in own.device_classes and all(one.kind is not own for one in named):
                raise InputError(f"this kernel's source is for a {own.device_word}; choose another --target")

    async def submit(self, requests: Mapping[str, Request], by: TokenInfo) -> list[JobInfo]:
        """Takes jobs by their request ids, all or none. One that the cache answers makes no job."""
        ids, hits, specs = await self._database.read(jobs.find_requests, requests), {}, {}
        for request_id, (workload, asked, budget) in requests.items():
            if request_id in ids:
                continue
            try:
                allowed = await self.known_targets(workload, asked)
                if budget.takes_cached and (entry := await self._cached(workload, allowed)):
                    hits[request_id] = _cache_hit(entry, workload)
                    continue
                await self._check(workload, asked, allowed)
            except InputError as error:
                if len(requests) > 1:
                    raise InputError(f"no job was submitted, because of {workload}: {error}") from None
                raise
            target_name = asked or (allowed[0].device_class if allowed else "")
            precedence = max(0, budget.priority) if by.role == "admin" else 0
            specs[request_id] = JobSpec(secrets.token_hex(6), workload, target_name, budget, by.name, precedence)
        if specs:
            await self.resume()
            # Shielded, so that a job that is stored also starts if its caller has hung up.
            ids |= await asyncio.shield(self._accept(specs))
        read = self._database.read if len(ids) < _MANY else self._database.read_much
        found = await read(jobs.describe_all, ids.values()) if ids else {}
        if any(info.state not in ENDED_STATES for info in found.values()):
            await self.resume()
        return [hits.get(one) or self.annotate(found[ids[one]]) for one in requests]

    def start(self, spec: JobSpec) -> JobRun | None:
        """Runs a job that is stored, unless the tracker is stopping."""
        if spec.id not in self.running and not self._closed:
            run = self.running[spec.id] = JobRun(self._context, spec, self._gates, self._prepare)
            run.task.add_done_callback(lambda _: self.running.pop(spec.id))
        return self.running.get(spec.id)

    def devices(self) -> dict[str, list[Device]]:
        """Returns each target's devices that can take work, with those that an embedded farm would start."""
        found = [one.device for one in self._context.fleet.scheduler.sessions.values() if one.available]
        by_target: dict[str, list[Device]] = {}
        for device in self.embedded_host.agents if self.embedded_host else found:
            by_target.setdefault(device.target.name, []).append(device)
        return by_target

    async def _accept(self, specs: Mapping[str, JobSpec]) -> dict[str, str]:
        ids = await self._database.write(jobs.create, specs)
        for request_id, spec in specs.items():
            if ids[request_id] == spec.id:
                self.start(spec)
                await asyncio.sleep(0)
        return ids

    async def _cached(self, workload: Workload, allowed: list[Target]) -> entries.Entry | None:
        for target in allowed:
            if entry := await self._database.read(entries.find, Problem(workload, target)):
                metrics.QUERIES.labels("exact").inc()
                return entry
        return None

    async def resume(self) -> None:
        if not self.resumed:
            await self._start_unfinished()

    async def restart_stalled(self) -> None:
        """Starts stored jobs that are not running, as happens if the store fails while one is accepted or ends."""
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._gates.slots.admit_more()
            with contextlib.suppress(StoreDownError):
                if self.resumed and not self._closed:
                    await self._start_unfinished()

    def restart_on(self, target: Target) -> None:
        """Makes the target's jobs forget what is no longer in the store."""
        for run in self.running.values():
            if run.problem and run.problem.target == target:
                run.restart()

    def waiting_for_devices(self) -> int:
        return sum(not run.problem or (not run.in_line and bool(run.wait_reason())) for run in self.running.values())

    def wants(self, target: Target) -> bool:
        return any(run.problem and run.problem.target.name == target.name for run in self.running.values())

    async def describe(self, job: str, wait_s: float = 0.0, resume: bool = False) -> JobInfo:
        if resume and not self.resumed and (await self._database.read(jobs.describe, job)).state not in ENDED_STATES:
            await self.resume()
        if resume and job in self._paused:
            raise TunefarmError(f"job {job} stays paused: {self._paused[job]}")
        if wait_s > 0 and job in self.running:
            await asyncio.wait([self.running[job].task], timeout=wait_s)
        return self.annotate(await self._database.read(jobs.describe, job))

    def annotate(self, info: JobInfo) -> JobInfo:
        """Adds what a job is doing or waiting for, which is not stored."""
        if info.job in self._paused:
            return replace(info, message=f"paused: {self._paused[info.job]}")
        if info.state in ENDED_STATES or (self.resumed and info.job not in self.running):
            return info
        if info.job not in self.running:
            return replace(info, message=f"paused; `tunefarm watch {info.job}` resumes it")
        run = self.running[info.job]
        if self.embedded_host and not run.problem:
            return replace(info, message="starting the agent")
        wait_reason = "" if self._database.trouble else run.wait_reason()
        return replace(info, message=f"waiting for a device: {wait_reason}" if wait_reason else run.doing)

    async def cancel(self, job: str, by: TokenInfo) -> JobInfo:
        submitter = (await self._database.read(jobs.require, job)).submitter
        if by.role != "admin" and submitter != by.name:
            raise AccessDeniedError(f"job {job} was submitted by {submitter}; only they or an admin can cancel it")
        await asyncio.shield(self._cancel([job], None))
        return await self.describe(job)

    async def cancel_all(self, by: TokenInfo, everyone: bool) -> list[str]:
        if everyone and by.role != "admin":
            raise AccessDeniedError("only an admin can cancel everyone's jobs")
        submitter = None if everyone else by.name
        await self._database.write(imported_schedules.cancel_waiting, submitter)
        return await asyncio.shield(self._cancel(None, submitter))

    async def close(self) -> None:
        """Stops the jobs and leaves them unfinished, for the next tracker to resume."""
        self._closed, running = True, [run.task for run in self.running.values()]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _cancel(self, ids: list[str] | None, submitter: str | None) -> list[str]:
        async with self._starting:
            cancelled = await self._database.write(jobs.cancel, ids, submitter)
            metrics.JOBS_ENDED.labels("cancelled").inc(len(cancelled))
            for job in cancelled:
                self._paused.pop(job, None)
            stopping = [self.running[job].task for job in ids or cancelled if job in self.running]
        for task in reversed(stopping):  # The latest first, so that none takes the place of one that ends.
            if not task.cancelling():
                task.cancel()
            await asyncio.sleep(0)
        if stopping:
            await asyncio.wait(stopping)
        return cancelled

    async def _start_unfinished(self) -> None:
        async with self._starting:
            for job in await self._database.read(jobs.unfinished):
                if (
                    job in self.running
                    or job in self._paused
                    or not (spec := await self._database.read(jobs.spec_of, job))
                ):
                    continue
                try:
                    if self.embedded_host:  # A job that this farm cannot run is left for one that can.
                        await self._able_devices(spec)
                    self.start(spec)
                except TunefarmError as error:
                    self._paused[job] = str(error)
            self.resumed = True

    async def _check(self, workload: Workload, asked: str, allowed: list[Target]) -> list[Device]:
        """Returns the known devices that can take the job. Raises if it is plain already that none ever will."""
        devices = [member.device for member in self._context.fleet.scheduler.sessions.values()]
        if self.embedded_host and workload.recorded:
            raise TunefarmError(
                "an embedded farm has no replay device; run `tunefarm replay FILE`, or start `tunefarm tracker` and "
                "`tunefarm agent --device replay:FILE`"
            )
        if self.embedded_host:
            devices = self.embedded_host.devices(asked, allowed)
        devices = [device for device in devices if device.target in allowed]
        able = [device for device in devices if not device.refusal(workload)]
        if devices and not able:
            raise InputError(devices[0].refusal(workload))
        try:
            if able:
                await asyncio.to_thread(check_toolchain, able[0].target)
        except InputError:
            self.lacks_compiler = True
            raise
        if able:
            await check_space(self._context.workers, Problem(workload, able[0].target))
        return able

    async def _prepare(self, spec: JobSpec) -> None:
        if self.embedded_host:
            await self.embedded_host.start(await self._able_devices(spec))

    async def _able_devices(self, spec: JobSpec) -> list[Device]:
        return await self._check(spec.workload, spec.target, await self.known_targets(spec.workload, spec.target))


def _cache_hit(entry: entries.Entry, workload: Workload) -> JobInfo:
    return JobInfo(
        job=None,
        state="done",
        outcomes={},
        best=entry.describe(workload),
        message="answered from the cache; --trials or --seconds tunes further",
        workload=str(workload),
        target=entry.problem.target.name,
        trials=None,
        seconds=None,
        spent_s=0.0,
        created_unix_s=time.time(),
    )
