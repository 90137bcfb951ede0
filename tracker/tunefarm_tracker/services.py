"""The gRPC services. They check and convert, and leave the decisions to the tracker's parts."""

import asyncio

from tunefarm.core.budget import Budget
from tunefarm.core.errors import CacheMissError, InputError
from tunefarm.core.gpus import catalogued
from tunefarm.core.schedule import Binary
from tunefarm.core.target import Target
from tunefarm.core.trial import run_limit_s
from tunefarm.kernels.backends import SELF_TEST
from tunefarm.wire import messages, model_messages
from tunefarm_api.v1 import cache_pb2, fleet_pb2, jobs_pb2
from tunefarm_tracker import paging, tasks
from tunefarm_tracker.embedding import Embedding
from tunefarm_tracker.fleet import Report
from tunefarm_tracker.jobs import Jobs
from tunefarm_tracker.parts import Parts
from tunefarm_tracker.scheduler import HEARTBEAT_S, SILENCE_S, Lease
from tunefarm_tracker.store import entries, jobs, problems, trials

_MOST_WAIT_S = 60.0


class JobsService:
    def __init__(self, parts: Parts, running: Jobs) -> None:
        self._database, self._jobs = parts.database, running

    async def SubmitJob(self, request: jobs_pb2.SubmitJobRequest) -> jobs_pb2.Job:
        if not 0 < len(request.request_id) <= 128:
            raise InputError("a job needs a request id of 1 to 128 characters")
        names = ("trials", "seconds", "seed", "run_timeout_s")
        budget = Budget(**{field.name: value for field, value in request.ListFields() if field.name in names})
        workload = messages.read_workload(request.workload_json)
        return messages.write_job(await self._jobs.submit(request.request_id, workload, request.target, budget))

    async def GetJob(self, request: jobs_pb2.GetJobRequest) -> jobs_pb2.Job:
        wait_s = _bounded(request.wait_s, _MOST_WAIT_S)
        return messages.write_job(await self._jobs.describe(request.id, wait_s, resume=wait_s > 0))

    async def CancelJob(self, request: jobs_pb2.CancelJobRequest) -> jobs_pb2.Job:
        return messages.write_job(await self._jobs.cancel(request.id))

    async def ListJobs(self, request: jobs_pb2.ListJobsRequest) -> jobs_pb2.ListJobsResponse:
        rows = await self._database.read(jobs.page, paging.number(request.page), paging.size(request.page))
        listing = paging.listing(rows, request.page, lambda info: messages.write_job(self._jobs.annotate(info)))
        return jobs_pb2.ListJobsResponse(**listing)

    async def ListTrials(self, request: jobs_pb2.ListTrialsRequest) -> jobs_pb2.ListTrialsResponse:
        rows = await self._database.read(
            trials.page, request.job, paging.number(request.page), paging.size(request.page)
        )
        return jobs_pb2.ListTrialsResponse(**paging.listing(rows, request.page, messages.write_trial))


class CacheService:
    def __init__(self, parts: Parts, running: Jobs) -> None:
        self._parts, self._jobs = parts, running

    async def Query(self, request: cache_pb2.QueryRequest) -> cache_pb2.QueryResponse:
        workload = messages.read_workload(request.workload_json)
        targets = await self._jobs.known_targets(workload, request.target, request.own_target)
        if workload.recorded and request.with_kernel:
            raise InputError(f"{workload} has no code to load or export; `tunefarm query` gives its best config")
        if workload.recorded and not targets:
            raise CacheMissError(f"this farm has no such recording as {workload}; `tunefarm import FILE` adds one")
        if not targets and (typical := catalogued(request.target)):
            targets = [typical]
        if not targets:
            kind = f"{request.target} " if request.target else ""
            raise CacheMissError(f"no {kind}device has ever joined this farm; run `tunefarm agent` on one")
        warnings: list[str] = []
        answer = await self._parts.cache.query(workload, targets, request.exact, request.with_kernel, warnings)
        response = cache_pb2.QueryResponse(schedule=messages.write_schedule(answer.schedule), warnings=warnings)
        if answer.build:
            response.kernel.CopyFrom(messages.write_binary(answer.build.binary))
            response.source, response.compiler = answer.build.source, answer.build.compiler
        return response

    async def ListEntries(self, request: cache_pb2.ListEntriesRequest) -> cache_pb2.ListEntriesResponse:
        rows = await self._parts.database.read(entries.page, request.page.token, paging.size(request.page))
        return cache_pb2.ListEntriesResponse(**paging.listing(rows, request.page, messages.write_schedule))


class FleetService:
    def __init__(self, parts: Parts, embedding: Embedding | None) -> None:
        self._workers, self._fleet, self._embedding = parts.workers, parts.fleet, embedding
        self._database = parts.database
        self._self_tests: dict[Target, Binary] = {}
        self._building = asyncio.Lock()

    async def GetSelfTest(self, request: fleet_pb2.GetSelfTestRequest) -> fleet_pb2.Lease:
        binary = await self._self_test(messages.read_target(request.target_json))
        return fleet_pb2.Lease(
            workload_json=messages.write_workload(SELF_TEST),
            candidates=[fleet_pb2.Candidate(kernel=messages.write_binary(binary))],
            run_limit_s=run_limit_s(SELF_TEST),
        )

    async def Register(self, request: fleet_pb2.RegisterRequest) -> fleet_pb2.RegisterResponse:
        device = messages.read_registration(request)
        if device.target.recorded:
            problem = await asyncio.to_thread(model_messages.read_replayed, device.target, request.choices)
            await self._database.write(problems.save_problem, problem, None)
        else:
            await self._self_test(device.target)  # A target that nothing can be built for is refused.
        return fleet_pb2.RegisterResponse(session=await self._fleet.register(device), heartbeat_s=HEARTBEAT_S)

    async def Sync(self, request: fleet_pb2.SyncRequest) -> fleet_pb2.SyncResponse:
        report, wait_s = _read_report(request.report), _bounded(request.wait_s, SILENCE_S / 2)
        lease = await self._fleet.sync(request.session, report, wait_s, request.leaving)
        return fleet_pb2.SyncResponse(lease=_write_lease(lease) if lease else None)

    async def Heartbeat(self, request: fleet_pb2.HeartbeatRequest) -> fleet_pb2.HeartbeatResponse:
        return fleet_pb2.HeartbeatResponse(wanted_lease=self._fleet.wanted_lease(request.session))

    async def ListDevices(self, request: fleet_pb2.ListDevicesRequest) -> fleet_pb2.ListDevicesResponse:
        if self._embedding:
            await self._embedding.start(self._embedding.agents)
        members = self._fleet.scheduler.members
        ids = sorted(name for name in members if name > request.page.token)[: paging.size(request.page)]

        def describe(name: str) -> fleet_pb2.Device:
            device = members[name].device
            sizes = {"cores": device.cores, "memory_bytes": device.memory_bytes}
            return fleet_pb2.Device(
                id=device.id, target=device.target.name, state=members[name].state, host=device.host, **sizes
            )

        return fleet_pb2.ListDevicesResponse(**paging.listing([(name, name) for name in ids], request.page, describe))

    async def _self_test(self, target: Target) -> Binary:
        async with self._building:
            if target not in self._self_tests:
                self._self_tests[target] = await self._workers.run(tasks.build_self_test, target)
        return self._self_tests[target]


def _read_report(report: fleet_pb2.Report) -> Report:
    return Report(
        report.lease_token,
        {key: messages.read_measurement(result) for key, result in report.results.items()},
        report.failure[:1000],
        messages.read_measurement(report.peak_probe) if report.HasField("peak_probe") else None,
        messages.read_measurement(report.library) if report.HasField("library") else None,
        report.library_name,
        report.busy[:200],
    )


def _write_lease(lease: Lease) -> fleet_pb2.Lease:
    probe = lease.works[0].peak_probe
    return fleet_pb2.Lease(
        token=lease.token,
        workload_json=messages.write_workload(lease.queue.problem.workload),
        candidates=[
            fleet_pb2.Candidate(id=key, kernel=messages.write_binary(binary))
            for work in lease.works
            for key, binary in work.binaries.items()
        ],
        run_limit_s=lease.queue.run_limit_s,
        best_ratio=lease.queue.best_ratio,
        yardstick=messages.write_binary(lease.queue.yardstick) if lease.queue.yardstick else None,
        peak_probe=messages.write_binary(probe) if probe else None,
        final_round=lease.works[0].final,
    )


def _bounded(seconds: float, most: float) -> float:
    return min(seconds, most) if seconds > 0 else 0.0
