"""What agents call, and the list of devices."""

import asyncio

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.trial import run_limit_s
from tunefarm.kernels.backends import SELF_TEST
from tunefarm.wire import messages, model_messages
from tunefarm_api.v1 import common_pb2, fleet_pb2
from tunefarm_tracker.access.roles import Access, caller
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet.dispatch import Report
from tunefarm_tracker.fleet.embedded_host import EmbeddedHost
from tunefarm_tracker.fleet.health_checker import HealthChecker
from tunefarm_tracker.fleet.leases import Lease, Member
from tunefarm_tracker.fleet.scheduler import HEARTBEAT_S, SILENCE_S
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.services import paging
from tunefarm_tracker.store.tables import artifacts, problems


class FleetService:
    def __init__(
        self,
        context: TrackerContext,
        health_checker: HealthChecker,
        jobs: Jobs,
        access: Access,
        embedded_host: EmbeddedHost | None,
    ) -> None:
        self._jobs, self._access = jobs, access
        self._database, self._fleet, self._health_checker, self._embedded_host = (
            context.database,
            context.fleet,
            health_checker,
            embedded_host,
        )

    async def GetSelfTest(self, request: fleet_pb2.GetSelfTestRequest) -> fleet_pb2.Lease:
        binary = await self._health_checker.known_kernel(SELF_TEST, messages.read_target(request.target_json))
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
            # A target that nothing can be built for is refused.
            await self._health_checker.known_kernel(SELF_TEST, device.target)
        return fleet_pb2.RegisterResponse(
            session=await self._fleet.register(device, caller.get().id, self._access.may_take), heartbeat_s=HEARTBEAT_S
        )

    async def Sync(self, request: fleet_pb2.SyncRequest) -> fleet_pb2.SyncResponse:
        report, wait_s = _read_report(request.report), paging.wait_s(request.wait_s, SILENCE_S / 2)
        member = self._fleet.member(request.session, caller.get().id)
        fault = request.report.fault if member.lease and member.lease.token == report.lease_token else ""
        try:
            recorded, lease = await self._fleet.sync(member, report, wait_s, request.leaving or bool(fault))
        finally:
            if fault:
                await asyncio.shield(self._health_checker.quarantine(member, messages.storable(fault[:300])))
        coming = not lease and member.available and self._jobs.wants(member.device.target)
        response = fleet_pb2.SyncResponse(recorded=recorded, work_coming=coming)
        if lease:
            _write_lease(lease, response.lease)
        return response

    async def Heartbeat(self, request: fleet_pb2.HeartbeatRequest) -> fleet_pb2.HeartbeatResponse:
        lease = self._fleet.member(request.session, caller.get().id).lease
        return fleet_pb2.HeartbeatResponse(wanted_lease=lease.token if lease and not lease.queue.withdrawn else "")

    async def GetChunk(self, request: fleet_pb2.GetChunkRequest) -> common_pb2.Chunk:
        lease = self._fleet.member(request.session, caller.get().id).lease
        workload = lease.queue.problem.workload if lease else None
        if not (isinstance(workload, CustomKernel) and request.sha256 in workload.digests):
            raise InputError("this device holds no lease that needs that data")
        if (content := await self._database.read_much(artifacts.load, request.sha256)) is None:
            raise TunefarmError("the job's stored data is damaged or gone; submit it again")
        return common_pb2.Chunk(sha256=request.sha256, content=content)

    async def ManageDevice(self, request: fleet_pb2.ManageDeviceRequest) -> fleet_pb2.Device:
        return fleet_pb2.Device(**vars(await self._health_checker.manage(request.id, request.action)))

    async def ListDevices(self, request: fleet_pb2.ListDevicesRequest) -> fleet_pb2.ListDevicesResponse:
        if self._embedded_host:
            await self._embedded_host.start(self._embedded_host.usual_devices)
        members = self._fleet.scheduler.members
        ids = sorted(name for name in members if name > request.page.token)[: paging.size(request.page)]
        describe = self._embedded_host.describe if self._embedded_host else Member.describe
        rows = [(name, describe(members[name])) for name in ids]
        return fleet_pb2.ListDevicesResponse(
            **paging.listing(rows, request.page, lambda one: fleet_pb2.Device(**vars(one)))
        )


def _read_report(report: fleet_pb2.Report) -> Report:
    return Report(
        report.lease_token,
        {key: messages.read_measurement(result) for key, result in report.results.items()},
        messages.storable(report.failure[:1000]),
        messages.read_measurement(report.peak_probe) if report.HasField("peak_probe") else None,
        messages.read_measurement(report.library) if report.HasField("library") else None,
        messages.storable(report.library_name),
        report.busy[:200],
        messages.read_measurement(report.memory_probe) if report.HasField("memory_probe") else None,
        report.contention if report.contention > 1 else 1.0,
    )


def _write_lease(lease: Lease, into: fleet_pb2.Lease) -> None:
    queue, first = lease.queue, lease.works[0]
    into.token, into.job, into.timing = lease.token, queue.claim.job, queue.problem.timing
    into.workload_json, into.run_limit_s = messages.write_workload(queue.problem.workload), queue.run_limit_s
    into.final_round, into.without_library = first.final, first.without_library
    if queue.best_ratio is not None:
        into.best_ratio = queue.best_ratio
    for sizes, best in queue.timed_sizes.items():
        into.timed_sizes.add(sizes=sizes, best_ratio=best)
    for work in lease.works:
        for key, binary in work.binaries.items():
            messages.write_binary(binary, into.candidates.add(id=key).kernel)
    others = {"yardstick": queue.baseline, "peak_probe": first.peak_probe, "memory_probe": first.memory_probe}
    for name, other in others.items():
        if other:
            messages.write_binary(other, getattr(into, name))
