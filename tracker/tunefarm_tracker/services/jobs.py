"""Submitting, following and cancelling jobs."""

import asyncio

from tunefarm.core.budget import Budget
from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_bytes
from tunefarm.wire import messages
from tunefarm_api.v1 import common_pb2, jobs_pb2
from tunefarm_tracker.access.roles import caller, require_author
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs, Request
from tunefarm_tracker.services import paging
from tunefarm_tracker.store.tables import artifacts, jobs, trials

_MAX_WAIT_S = 60.0
MAX_AT_ONCE = 5000


class JobsService:
    def __init__(self, context: TrackerContext, running: Jobs) -> None:
        self._database, self._jobs = context.database, running

    async def SubmitJob(self, request: jobs_pb2.SubmitJobRequest) -> jobs_pb2.Job:
        (info,) = await self._jobs.submit({request.request_id: _read_request(request)}, caller.get())
        return messages.write_job(info)

    async def SubmitJobs(self, request: jobs_pb2.SubmitJobsRequest) -> jobs_pb2.SubmitJobsResponse:
        if len(request.jobs) > MAX_AT_ONCE:
            raise InputError(f"at most {MAX_AT_ONCE:,} workloads can be submitted at once; `tunefarm tune` takes more")
        requests = {}
        for one in request.jobs:
            requests[one.request_id] = _read_request(one)
            await asyncio.sleep(0)
        if len(requests) < len(request.jobs):
            raise InputError("each job needs a request id of its own")
        found = await self._jobs.submit(requests, caller.get())
        return jobs_pb2.SubmitJobsResponse(items=map(messages.write_job, found))

    async def PutChunk(self, request: common_pb2.Chunk) -> jobs_pb2.PutChunkResponse:
        if request.content:
            if digest_bytes(request.content) != request.sha256:
                raise InputError("a chunk of data was damaged on its way here; try again")
            await self._database.write(artifacts.save, request.content)
            return jobs_pb2.PutChunkResponse(stored=True)
        stored = await self._database.read_much(artifacts.load, messages.storable(request.sha256))
        return jobs_pb2.PutChunkResponse(stored=bool(stored))

    async def GetJob(self, request: jobs_pb2.GetJobRequest) -> jobs_pb2.Job:
        wait_s = paging.wait_s(request.wait_s, _MAX_WAIT_S)
        return messages.write_job(await self._jobs.describe(request.id, wait_s, resume=wait_s > 0))

    async def CancelJob(self, request: jobs_pb2.CancelJobRequest) -> jobs_pb2.Job:
        return messages.write_job(await self._jobs.cancel(request.id, caller.get()))

    async def CancelJobs(self, request: jobs_pb2.CancelJobsRequest) -> jobs_pb2.CancelJobsResponse:
        return jobs_pb2.CancelJobsResponse(ids=await self._jobs.cancel_all(caller.get(), request.everyone))

    async def ListJobs(self, request: jobs_pb2.ListJobsRequest) -> jobs_pb2.ListJobsResponse:
        rows = await self._database.read(jobs.page, paging.number(request.page), paging.size(request.page))
        listing = paging.listing(rows, request.page, lambda info: messages.write_job(self._jobs.annotate(info)))
        return jobs_pb2.ListJobsResponse(**listing)

    async def ListTrials(self, request: jobs_pb2.ListTrialsRequest) -> jobs_pb2.ListTrialsResponse:
        rows = await self._database.read(
            trials.page, request.job, paging.number(request.page), paging.size(request.page)
        )
        return jobs_pb2.ListTrialsResponse(**paging.listing(rows, request.page, messages.write_trial))


def _read_request(request: jobs_pb2.SubmitJobRequest) -> Request:
    if not (0 < len(request.request_id) <= 128 and request.request_id.isprintable()):
        raise InputError("a job needs a request id of 1 to 128 characters")
    names = ("trials", "seconds", "seed", "run_timeout_s", "priority", "remeasure", "stops_early")
    budget = Budget(**{field.name: value for field, value in request.ListFields() if field.name in names})
    workload = messages.read_workload(request.workload_json)
    require_author(workload)
    return Request(workload, messages.plain("the target", request.target), budget)
