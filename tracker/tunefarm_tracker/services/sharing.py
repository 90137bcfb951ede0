"""Exporting the cache's schedules, and importing another farm's."""

from collections.abc import Sequence
from dataclasses import replace

from tunefarm.core.errors import InputError
from tunefarm.core.sharing import MAX_LINES_AT_ONCE, ImportState, SharedSchedule
from tunefarm.core.target import Problem
from tunefarm.core.wording import knobs
from tunefarm.kernels.backends import space_for
from tunefarm.wire import messages
from tunefarm.wire.shared_schedules import read_line
from tunefarm_api.v1 import sharing_pb2
from tunefarm_tracker.access.roles import caller
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.jobs.verifier import Verifier, any_can_take
from tunefarm_tracker.services import paging
from tunefarm_tracker.store.tables import imported_schedules
from tunefarm_tracker.store.tables.imported_schedules import key_of

_WRITTEN_AT_ONCE = 10


class SharingService:
    def __init__(self, context: TrackerContext, jobs: Jobs, verifier: Verifier) -> None:
        self._database, self._workers, self._jobs, self._verifier = context.database, context.workers, jobs, verifier

    async def ExportSchedules(self, request: sharing_pb2.ExportSchedulesRequest) -> sharing_pb2.ExportSchedulesResponse:
        after, size = messages.storable(request.page.token), paging.size(request.page)
        lines, token = await self._database.read_much(imported_schedules.export, after, size)
        return sharing_pb2.ExportSchedulesResponse(items=lines, next_page_token=token)

    async def ImportSchedules(self, request: sharing_pb2.ImportSchedulesRequest) -> sharing_pb2.ImportSchedulesResponse:
        if len(request.lines) > MAX_LINES_AT_ONCE:
            raise InputError(f"a call takes at most {MAX_LINES_AT_ONCE} lines; send them in several")
        checked = await self._workers.run_for_caller(_check, [(one.number, one.text) for one in request.lines])
        current, added = list(filter(None, checked)), 0
        if not request.check_only:
            for start in range(0, len(current), _WRITTEN_AT_ONCE):
                some = current[start : start + _WRITTEN_AT_ONCE]
                added += await self._database.write(imported_schedules.add, some, caller.get().name)
        if current and not request.check_only:
            await self._jobs.resume()
            await self._verifier.start_more()
        return sharing_pb2.ImportSchedulesResponse(added=added, items=await self._states(checked))

    async def _states(self, schedules: Sequence[SharedSchedule | None]) -> list[sharing_pb2.ImportedLine]:
        stored = await self._database.read(imported_schedules.states, [key_of(one) for one in schedules if one])
        devices, found = self._jobs.devices(), []
        for one in schedules:
            state, message = stored.get(key_of(one), (ImportState.WAITING, "")) if one else (ImportState.OUTDATED, "")
            if one and state in (ImportState.WAITING, ImportState.VERIFYING):
                able = any_can_take(online := devices.get(one.target.name, []), one.workload)
                state = ImportState.VERIFYING if able else ImportState.WAITING
                message = online[0].refusal(one.workload) or "" if online and not able else ""
            found.append(sharing_pb2.ImportedLine(state=state, message=message))
        return found


def _check(lines: Sequence[tuple[int, str]]) -> list[SharedSchedule | None]:
    checked = []
    for number, text in lines:
        try:
            checked.append(_current(read_line(text)))
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    return checked


def _current(schedule: SharedSchedule) -> SharedSchedule | None:
    """Returns the schedule with its values spelt as the template's are, or None if the template is not that version."""
    workload = schedule.workload
    space = space_for(Problem(workload, schedule.target))
    if (space.template, space.version) != (schedule.template, schedule.version):
        return None
    variants = tuple(map(space.adapt, schedule.variants))
    for given, legal in zip(schedule.variants, variants, strict=True):
        if given != legal:
            wrong = {
                name: given.get(name, "missing") for name in {**given, **legal} if given.get(name) != legal.get(name)
            }
            raise InputError(f"{workload} has no schedule with {knobs(wrong)[:300]}; mend or delete it")
    return replace(schedule, variants=variants)
