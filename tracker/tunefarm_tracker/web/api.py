"""JSON over HTTP, as openapi.json describes it. Each route makes the calls that a gRPC client would.

Only a bearer token lets a request in. A browser sends its cookie whichever site asks it to, so here that is ignored.
"""

import asyncio
import json
import logging
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tunefarm.core.budget import Budget
from tunefarm.core.errors import CacheMissError, InputError, TunefarmError
from tunefarm.core.keys import digest_json
from tunefarm.core.ranges import RangeUse
from tunefarm.core.reports import TokenInfo
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.writing import ExportedKernel
from tunefarm.formats.workload_words import read_remote_line
from tunefarm.runtime.sizing import built_for
from tunefarm.wire import messages
from tunefarm.wire.channel import UnknownTokenError
from tunefarm_api.v1 import cache_pb2, common_pb2, fleet_pb2, jobs_pb2, sharing_pb2
from tunefarm_tracker.access.guard import Calls
from tunefarm_tracker.web import downloads
from tunefarm_tracker.web.answers import error_answer, json_answer, status_of
from tunefarm_tracker.web.inputs import Fields, body_fields, url_fields

log = logging.getLogger(__name__)

PREFIX = "/api/v1"
DESCRIPTION = Path(__file__).with_name("openapi.json")
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_MAX_WAIT_S, _MAX_PAGE = 60, 200

_WORKLOAD: Fields = {"workload": str, "target": str}
_EXPORT: Fields = {**_WORKLOAD, "allow_unverified": bool}
_PAGE: Fields = {"page_size": int, "page_token": str}
_BUDGET = {"trials": int, "seconds": float, "seed": int, "run_timeout": float, "priority": int, "remeasure": bool}


class _Caller:
    """One request's holder of a token."""

    def __init__(self, calls: Calls, request: Request, rpc: str) -> None:
        self._calls, self._authorization = calls, request.headers.get("authorization", "")
        self.token: TokenInfo = calls.access.admit(self._authorization, rpc)
        self.request, self.warnings = request, list[str]()

    async def call(self, rpc: str, message: Message) -> Any:
        return await self._calls.call(rpc, message, self._authorization)


@dataclass(frozen=True)
class Operation:
    handle: Callable[..., Awaitable[Response]]
    rpc: str
    """A token that may not make this call is refused before anything else is read."""
    fields: Fields
    in_body: bool = False


class Api:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._exporting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.operations: Mapping[str, Mapping[str, Operation]] = {
            "/query": {"GET": Operation(_query, "Query", {**_WORKLOAD, "exact": bool})},
            "/jobs": {
                "GET": Operation(_list_jobs, "ListJobs", _PAGE),
                "POST": Operation(_submit, "SubmitJob", {**_WORKLOAD, **_BUDGET, "request_id": str}, in_body=True),
            },
            "/jobs/{job}": {"GET": Operation(_get_job, "GetJob", {"wait": float})},
            "/jobs/{job}/cancel": {"POST": Operation(_cancel, "CancelJob", {})},
            "/devices": {"GET": Operation(_list_devices, "ListDevices", _PAGE)},
            "/export": {"GET": Operation(_export, "Query", _EXPORT)},
            "/export/{file}": {"GET": Operation(_export_file, "Query", _EXPORT)},
            "/cache": {"GET": Operation(_list_entries, "ListEntries", _PAGE)},
            "/cache/export": {"GET": Operation(self._export_cache, "ExportSchedules", {})},
            "/openapi.json": {"GET": Operation(_describe, "ServerReflectionInfo", {})},
        }

    def routes(self) -> list[Route]:
        return [Route(PREFIX + path, self._endpoint(own), methods=list(own)) for path, own in self.operations.items()]

    def _endpoint(self, operations: Mapping[str, Operation]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            try:
                response = await self._run(operations["GET" if request.method == "HEAD" else request.method], request)
            except UnknownTokenError as error:
                response = error_answer(401, f"{error}; send Authorization: Bearer TOKEN")
            except TunefarmError as error:
                response = error_answer(status_of(error), str(error))
            except HTTPException as error:
                response = error_answer(error.status_code, error.detail)
            except Exception as error:
                log.exception("%s %r failed", request.method, request.url.path[:200])
                response = error_answer(500, f"the tracker failed ({type(error).__name__}); see its log")
            response.headers.update(_HEADERS)
            return response

        return answer

    async def _run(self, operation: Operation, request: Request) -> Response:
        caller, fields = _Caller(self._calls, request, operation.rpc), operation.fields
        given = await body_fields(request, fields) if operation.in_body else url_fields(request, fields)
        response = await operation.handle(caller, **request.path_params, **given)
        for warning in caller.warnings:
            response.headers.append("Tunefarm-Warning", json.dumps(warning[:1000]))
        return response

    async def _export_cache(self, caller: _Caller) -> Response:
        """Sorting needs all the lines in memory, so one token's exports take turns."""
        await (turn := self._exporting[caller.token.id]).acquire()
        try:
            request, pages = sharing_pb2.ExportSchedulesRequest(), list[list[str]]()
            while not pages or request.page.token:
                if await caller.request.is_disconnected():
                    raise HTTPException(408, "the caller has gone")
                response = await caller.call("ExportSchedules", request)
                pages.append(sorted(response.items))
                request.page.token = response.next_page_token
            return downloads.SortedLines(pages, turn.release)
        except BaseException:
            turn.release()
            raise


async def _describe(_: _Caller) -> Response:
    return Response(DESCRIPTION.read_bytes(), media_type="application/json")


async def _query(caller: _Caller, workload: str = "", target: str = "", exact: bool = False) -> Response:
    ranges = RangeUse.NEVER if exact else RangeUse.ALLOWED
    response = await _ask(caller, read_remote_line(workload), target, exact=exact, ranges=ranges)
    return json_answer(asdict(messages.read_schedule(response.schedule)))


async def _ask(caller: _Caller, workload: Workload, target: str, **options: Any) -> cache_pb2.QueryResponse:
    request = cache_pb2.QueryRequest(
        workload_json=messages.write_workload(workload), target=messages.plain("the target", target), **options
    )
    response: cache_pb2.QueryResponse = await caller.call("Query", request)
    caller.warnings += response.warnings
    return response


async def _submit(
    caller: _Caller,
    workload: str = "",
    target: str = "",
    request_id: str = "",
    run_timeout: float | None = None,
    **budget: Any,
) -> Response:
    asked = {
        "workload_json": messages.write_workload(read_remote_line(workload)),
        "target": messages.plain("the target", target),
        **vars(Budget(run_timeout_s=run_timeout, **budget)),
    }
    # People choose ids such as build-42, which must never give them another's job, or another workload's.
    unique = digest_json([caller.token.name, json.dumps(request_id or secrets.token_hex(16)), asked])
    info = messages.read_job(await caller.call("SubmitJob", jobs_pb2.SubmitJobRequest(request_id=unique, **asked)))
    if info.job is None:
        return json_answer(asdict(info))
    return json_answer(asdict(info), 201, {"Location": f"{PREFIX}/jobs/{info.job}"})


async def _get_job(caller: _Caller, job: str, wait: float = 0) -> Response:
    if not 0 <= wait <= _MAX_WAIT_S:
        raise InputError(f"wait is {wait}; give 0 to {_MAX_WAIT_S} seconds, and ask again if the job has not ended")
    return await _about_job(caller, "GetJob", jobs_pb2.GetJobRequest(id=job, wait_s=wait))


async def _cancel(caller: _Caller, job: str) -> Response:
    return await _about_job(caller, "CancelJob", jobs_pb2.CancelJobRequest(id=job))


async def _about_job(caller: _Caller, rpc: str, request: Message) -> Response:
    try:
        return json_answer(asdict(messages.read_job(await caller.call(rpc, request))))
    except InputError as error:  # All but the id has been checked.
        raise HTTPException(404, str(error)) from None


async def _list_jobs(caller: _Caller, **page: Any) -> Response:
    return await _listing(
        await caller.call("ListJobs", jobs_pb2.ListJobsRequest(page=_page(**page))), messages.read_job
    )


async def _list_devices(caller: _Caller, **page: Any) -> Response:
    request = fleet_pb2.ListDevicesRequest(page=_page(**page))
    return await _listing(await caller.call("ListDevices", request), messages.read_device)


async def _list_entries(caller: _Caller, **page: Any) -> Response:
    request = cache_pb2.ListEntriesRequest(page=_page(**page))
    return await _listing(await caller.call("ListEntries", request), messages.read_schedule)


def _page(page_size: int = _MAX_PAGE, page_token: str = "") -> common_pb2.Page:
    if page_size < 1:
        raise InputError(f"page_size is {page_size}; give 1 to {_MAX_PAGE}")
    return common_pb2.Page(size=min(page_size, _MAX_PAGE), token=page_token)


async def _listing(response: Any, read: Callable[[Any], Any]) -> Response:
    def answer() -> Response:
        items = [asdict(read(one)) for one in response.items]
        return json_answer({"items": items, "next_page_token": response.next_page_token or None})

    return await asyncio.to_thread(answer)


async def _export(caller: _Caller, **asked: Any) -> Response:
    return await downloads.zip_answer(await _kernel(caller, **asked))


async def _export_file(caller: _Caller, file: str, **asked: Any) -> Response:
    files = await asyncio.to_thread(downloads.files_of, await _kernel(caller, **asked))
    if file not in files:
        raise HTTPException(404, f"the export has no file {file[:80]!r}; it has {', '.join(files)}")
    return downloads.attachment(file, files[file], "application/octet-stream")


async def _kernel(
    caller: _Caller, workload: str = "", target: str = "", allow_unverified: bool = False
) -> ExportedKernel:
    asked, exact = read_remote_line(workload), not allow_unverified
    try:
        response = await _ask(caller, asked, target, exact=exact, with_kernel=True, ranges=RangeUse.ALLOWED)
    except CacheMissError as error:
        raise CacheMissError(f"{error}{', or add allow_unverified=true' if exact else ''}") from None
    binary, schedule = messages.read_binary(response.kernel), messages.read_schedule(response.schedule)
    built = built_for(asked, binary)
    if schedule.match == "range":  # The whole range is exported.
        schedule = messages.read_schedule((await _ask(caller, built, schedule.target, exact=True)).schedule)
    if not schedule.verified:
        caller.warnings.append(f"{asked} for {schedule.target} is {schedule.match}: neither measured nor verified")
    return ExportedKernel(built, schedule, binary, response.source, response.compiler)
