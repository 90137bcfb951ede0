"""Queries, and the list of entries."""

from dataclasses import replace

from tunefarm.core.errors import CacheMissError, InputError
from tunefarm.core.gpus import catalogued
from tunefarm.core.ranges import RangeUse
from tunefarm.core.target import Problem, Target
from tunefarm.core.workload import Workload
from tunefarm.wire import messages
from tunefarm_api.v1 import cache_pb2, common_pb2
from tunefarm_tracker import metrics
from tunefarm_tracker.access.roles import may_author, require_author
from tunefarm_tracker.cache.explainer import explain
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.services import paging
from tunefarm_tracker.store.tables import entries


class CacheService:
    def __init__(self, context: TrackerContext, running: Jobs) -> None:
        self._context, self._jobs = context, running

    async def _asked(self, request: cache_pb2.QueryRequest) -> tuple[Workload, list[Target]]:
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
        return workload, targets

    async def Query(self, request: cache_pb2.QueryRequest) -> cache_pb2.QueryResponse:
        workload, targets = await self._asked(request)
        if request.with_kernel and not request.exact and not may_author(workload):
            found = [await self._context.database.read(entries.find, Problem(workload, one)) for one in targets]
            request.exact = True
            if not any(found):
                require_author(workload)
        warnings: list[str] = []
        try:
            answer = await self._context.cache.query(
                workload, targets, request.exact, request.with_kernel, warnings, _range_use(request)
            )
        except CacheMissError:
            metrics.QUERIES.labels("miss").inc()
            raise
        metrics.QUERIES.labels(answer.schedule.match).inc()
        response = cache_pb2.QueryResponse(schedule=messages.write_schedule(answer.schedule), warnings=warnings)
        if answer.build:
            response.kernel.CopyFrom(messages.write_binary(answer.build.binary))
            response.source, response.compiler = answer.build.source, answer.build.compiler
        return response

    async def Explain(self, request: cache_pb2.QueryRequest) -> cache_pb2.Explanation:
        workload, targets = await self._asked(request)
        answer = await self._context.cache.query(workload, targets, request.exact, False, [], _range_use(request))
        info, entry = answer.schedule, answer.entry
        problem = Problem(workload, next(target for target in targets if target.name == info.target))
        problem = entry.problem if entry and info.match == "exact" else problem
        facts = await explain(self._context, problem, info, entry, may_compile=may_author(workload))
        return messages.write_explanation(facts if request.with_kernel else replace(facts, source=None))

    async def ListEntries(self, request: cache_pb2.ListEntriesRequest) -> cache_pb2.ListEntriesResponse:
        rows = await self._context.database.read(
            entries.page, messages.storable(request.page.token), paging.size(request.page)
        )
        return cache_pb2.ListEntriesResponse(**paging.listing(rows, request.page, messages.write_schedule))

    async def ListRelatives(self, request: cache_pb2.ListRelativesRequest) -> cache_pb2.ListRelativesResponse:
        workload, targets = await self._asked(request.query)
        after, size = messages.storable(request.page.token), paging.size(request.page)
        rows = await self._context.database.read(entries.page_of_relatives, workload, targets, after, size)
        listing = paging.listing(rows, request.page, lambda one: one)
        items = [
            messages.write_workload(one) for one in listing["items"] if one.range_variant == workload.range_variant
        ]
        return cache_pb2.ListRelativesResponse(items=items, next_page_token=listing["next_page_token"])

    async def RemoveEntry(self, request: cache_pb2.RemoveEntryRequest) -> common_pb2.Schedule:
        workload = messages.read_workload(request.workload_json)
        return messages.write_schedule(
            await self._context.cache.remove(workload, await self._jobs.known_targets(workload, request.target))
        )


def _range_use(request: cache_pb2.QueryRequest) -> RangeUse:
    if request.ranges not in tuple(RangeUse):
        raise InputError(f"ranges is {request.ranges[:40]!r}; give allowed or only, or leave it empty")
    return RangeUse(request.ranges)
