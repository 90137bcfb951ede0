"""Starts the jobs that verify imported schedules, a few at a time, for the targets whose devices can take them."""

import asyncio
import contextlib
import secrets

from tunefarm.core.budget import Budget
from tunefarm.core.errors import DiskFullError
from tunefarm.core.target import Device
from tunefarm.core.workload import Workload
from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.store.tables import imported_schedules
from tunefarm_tracker.store.tables.imported_schedules import Key
from tunefarm_tracker.store.tables.jobs import JobSpec

_MIN_JOBS = 4
_PAGE = 64
_SWEEP_S = 5.0


class Verifier:
    def __init__(self, context: TrackerContext, jobs: Jobs) -> None:
        self._database, self._jobs = context.database, jobs
        self._due, self._starting = asyncio.Event(), asyncio.Lock()

    async def keep_verifying(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_S):  # In Python 3.11, `wait_for` can swallow a cancellation.
                    await self._due.wait()
            self._due.clear()
            with contextlib.suppress(StoreDownError, DiskFullError):
                if self._jobs.resumed:
                    await self.start_more()

    async def start_more(self) -> None:
        async with self._starting:
            for target, devices in self._jobs.devices().items():
                begun = sum(run.spec.verifies and run.spec.target == target for run in self._jobs.running.values())
                if specs := await self._choose(target, devices, max(_MIN_JOBS, 2 * len(devices)) - begun):
                    specs = await self._database.write(imported_schedules.begin_verifying, specs)
                for spec in specs.values():
                    if run := self._jobs.start(spec):
                        run.task.add_done_callback(lambda _: self._due.set())

    async def _choose(self, target: str, devices: list[Device], room: int) -> dict[Key, JobSpec]:
        specs, after = dict[Key, JobSpec](), ""
        while len(specs) < room and (
            page := await self._database.read(imported_schedules.waiting, target, after, _PAGE)
        ):
            after = page[-1].key.problem
            for key, problem, submitter in page:
                if len(specs) < room and any_can_take(devices, problem.workload):
                    job = secrets.token_hex(6)
                    specs[key] = JobSpec(job, problem.workload, target, Budget(), submitter, verifies=True)
        return specs


def any_can_take(devices: list[Device], workload: Workload) -> bool:
    kinds = {device.abilities: device for device in devices}
    return any(not device.refusal(workload) for device in kinds.values())
