"""The life of a job: accepted, given a target, run after any equal job, and ended."""

import asyncio
import contextlib
import logging
import secrets
import time
import weakref
from dataclasses import dataclass, replace

from tunefarm.core.budget import Budget
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.reports import ENDED_STATES, JobInfo
from tunefarm.core.target import Device, Problem, Target
from tunefarm.core.trial import steadied
from tunefarm.core.workload import Workload
from tunefarm.kernels.backends import check_toolchain
from tunefarm_tracker import targets, tasks
from tunefarm_tracker.embedding import Embedding
from tunefarm_tracker.final_round import run_final_round
from tunefarm_tracker.parts import Parts
from tunefarm_tracker.pipeline import Pipeline
from tunefarm_tracker.store import entries, jobs, problems, trials
from tunefarm_tracker.store.jobs import Order

log = logging.getLogger(__name__)


@dataclass
class _Run:
    order: Order
    problem: Problem | None = None
    doing: str = ""


class Jobs:
    def __init__(self, parts: Parts, embedding: Embedding | None) -> None:
        self._parts, self._database, self._embedding = parts, parts.database, embedding
        self.running: dict[str, tuple[_Run, asyncio.Task[None]]] = {}
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._resumed, self._starting = False, asyncio.Lock()
        self._paused: dict[str, str] = {}
        self.lacks_compiler = False

    async def known_targets(self, workload: Workload, asked: str, own: str = "") -> list[Target]:
        """Those that the name allows, with the caller's own or the embedded farm's first."""
        known = {target for target in await self._database.read(problems.all_targets) if target.suits(workload)}
        first = {own}
        if workload.recorded:
            return targets.recordings(asked, known)
        if self._embedding:
            known, asked = known | set(self._embedding.targets), asked or self._embedding.default_target()
            first = {target.name for target in self._embedding.targets}
        return sorted(targets.matching(asked, known), key=lambda target: target.name not in first)

    async def submit(self, request_id: str, workload: Workload, asked: str, budget: Budget) -> JobInfo:
        if earlier := await self._database.read(jobs.find_request, request_id):
            return await self.describe(earlier, resume=True)
        allowed = await self.known_targets(workload, asked)
        for target in [] if budget.given else allowed:
            if entry := await self._database.read(entries.find, Problem(workload, target)):
                return _cache_hit(entry, workload)
        await self._check(workload, asked, allowed)
        await self.resume()
        order = Order(secrets.token_hex(4), workload, asked or (allowed[0].family if allowed else ""), budget)
        # Shielded, so that a job that is stored also starts if its caller has hung up.
        return await self.describe(await asyncio.shield(self._accept(request_id, order)))

    async def resume(self) -> None:
        async with self._starting:
            if not self._resumed:
                for order in await self._database.read(jobs.unfinished):
                    try:
                        if self._embedding:  # A job that this farm cannot run is left for one that can.
                            await self._check(
                                order.workload, order.target, await self.known_targets(order.workload, order.target)
                            )
                        self._start(order)
                    except TunefarmError as error:
                        self._paused[order.id] = str(error)
                self._resumed = True

    async def describe(self, job: str, wait_s: float = 0.0, resume: bool = False) -> JobInfo:
        if resume and not self._resumed and (await self._database.read(jobs.describe, job)).state not in ENDED_STATES:
            await self.resume()
        if resume and job in self._paused:
            raise TunefarmError(f"job {job} stays paused: {self._paused[job]}")
        if wait_s > 0 and job in self.running:
            await asyncio.wait([self.running[job][1]], timeout=wait_s)
        return self.annotate(await self._database.read(jobs.describe, job))

    def annotate(self, info: JobInfo) -> JobInfo:
        """Adds what a job is doing or waiting for, which is not stored."""
        if info.job in self._paused:
            return replace(info, message=f"paused: {self._paused[info.job]}")
        if info.state in ENDED_STATES or (self._resumed and info.job not in self.running):
            return info
        if info.job not in self.running:
            return replace(info, message=f"paused; `tunefarm watch {info.job}` resumes it")
        run = self.running[info.job][0]
        if run.problem and self._parts.fleet.scheduler.takers(run.problem):
            return replace(info, message=run.doing)
        if run.problem and (busy := self._parts.fleet.scheduler.hindrance(run.problem)):
            return replace(info, message=f"waiting for a device: {busy}")
        if self._embedding:
            return replace(info, message="starting the agent")
        return replace(info, message=f"waiting for a device: {self._lack(run)}")

    async def cancel(self, job: str) -> JobInfo:
        async with self._starting:
            self._paused.pop(job, None)
            task = self.running[job][1] if job in self.running else None
            if task and not task.cancelling():
                task.cancel()
            ended = self._database.write(jobs.update, job, state="cancelled", message="its finished trials are kept")
        await ended
        if task:
            await asyncio.wait([task])
        return await self.describe(job)

    async def close(self) -> None:
        """Stops the jobs and leaves them unfinished, for the next tracker to resume."""
        running = [task for _, task in self.running.values()]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _check(self, workload: Workload, asked: str, allowed: list[Target]) -> list[Device]:
        """The known devices that can take the job. Raises if it is plain already that none ever will."""
        devices = self._online()
        if self._embedding and workload.recorded:
            raise TunefarmError(
                "an embedded farm has no replay device; run `tunefarm replay FILE`, or start `tunefarm tracker` and "
                "`tunefarm agent --device replay:FILE`"
            )
        if self._embedding:
            devices = self._embedding.devices(asked, allowed)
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
        return able

    async def _accept(self, request_id: str, order: Order) -> str:
        job = await self._database.write(jobs.create, request_id, order)
        if job == order.id:
            self._start(order)
        return job

    def _start(self, order: Order) -> None:
        run = _Run(order)
        task = asyncio.create_task(self._run(run))
        task.add_done_callback(lambda _: self.running.pop(order.id))
        self.running[order.id] = run, task

    async def _run(self, run: _Run) -> None:
        job = run.order.id
        log.info("job %s: tuning %s", job, run.order.workload)
        try:
            await self._tune(run)
            log.info("job %s: done", job)
            return
        except TunefarmError as error:
            message = str(error)
            log.warning("job %s: failed: %s", job, message)
        except Exception as error:
            message = f"the tracker met a bug ({type(error).__name__}); please report it, with the tracker's log"
            log.exception("job %s: failed", job)
        with contextlib.suppress(TunefarmError):
            await self._database.write(jobs.update, job, state="failed", message=message)

    async def _tune(self, run: _Run) -> None:
        order, parts = run.order, self._parts
        if self._embedding:
            await self._embedding.start(
                await self._check(order.workload, order.target, await self.known_targets(order.workload, order.target))
            )
        problem = run.problem = await self._database.read(problems.with_choices, await self._await_device(order))
        await self._database.write(jobs.settle_on, order.id, problem, tasks.family_of(problem)[0])
        turn = self._turns.setdefault(problem.key, asyncio.Lock())
        run.doing = "waiting for an equal job, whose trials it will build on" if turn.locked() else ""
        async with turn:
            past = await self._database.write(trials.reopen, order.id, problem)
            entry = await self._database.read(entries.find, problem)
            if entry and not order.budget.given:
                await self._database.write(jobs.finish, order.id, entry.describe(order.workload), "an equal job did it")
                return
            run.doing = "starting Ray"
            await self._database.write(jobs.update, order.id, state="running")
            await parts.workers.start()
            run.doing = ""
            pipeline = Pipeline(parts, order, problem, past)
            try:
                await pipeline.run()
                run.doing = "timing the finalists again"
                await run_final_round(parts, order, problem, steadied(pipeline.history), pipeline.notes)
            finally:
                parts.learner.catch_up(tasks.family_of(problem))

    async def _await_device(self, order: Order) -> Problem:
        """The problem on the allowed target that has the most devices able to take it."""
        while True:
            online = self._online(order.target)
            able = [device.target for device in online if not device.refusal(order.workload)]
            if able:
                return Problem(order.workload, max(able, key=able.count))
            await asyncio.sleep(0.2)

    def _online(self, asked: str = "") -> list[Device]:
        devices = (member.device for member in self._parts.fleet.scheduler.members.values() if member.session)
        return [device for device in devices if not asked or device.target.answers_to(asked)]

    def _lack(self, run: _Run) -> str:
        asked = run.problem.target.name if run.problem else run.order.target
        workload = run.order.workload
        refusals = (device.refusal(workload) for device in self._online(asked) if device.target.suits(workload))
        command = "tunefarm agent" + " --device replay:FILE" * workload.recorded
        return next(filter(None, refusals), f"{targets.absence(asked, self._online())}; `{command}` adds one")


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
