"""The HTTP routes. All but the health check need a reader's token."""

from collections.abc import Awaitable, Callable

from prometheus_client import disable_created_metrics, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tunefarm.core.errors import AccessDeniedError
from tunefarm.wire.channel import UnknownTokenError
from tunefarm_tracker import metrics
from tunefarm_tracker.access import Access
from tunefarm_tracker.jobs import Jobs
from tunefarm_tracker.parts import Parts

Handler = Callable[[Request], Awaitable[Response]]

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def make_app(parts: Parts, jobs: Jobs, access: Access) -> Starlette:
    async def health(_: Request) -> Response:
        return PlainTextResponse("the store is down\n", 503) if parts.database.trouble else PlainTextResponse("ok\n")

    async def scrape(_: Request) -> Response:
        _read_gauges(parts, jobs)
        return Response(generate_latest(metrics.REGISTRY), media_type=_METRICS_TYPE)

    def guarded(path: str, handler: Handler) -> Route:
        async def handle(request: Request) -> Response:
            try:
                access.admit(request.headers.get("authorization", ""), path)
            except UnknownTokenError as error:
                return PlainTextResponse(
                    f"{error}; send Authorization: Bearer TOKEN\n", 401, {"WWW-Authenticate": "Bearer"}
                )
            except AccessDeniedError as error:
                return PlainTextResponse(f"{error}\n", 403)
            return await handler(request)

        return Route(path, handle)

    disable_created_metrics()  # type: ignore[no-untyped-call]
    return Starlette(routes=[Route("/healthz", health), guarded("/metrics", scrape)])


def _read_gauges(parts: Parts, jobs: Jobs) -> None:
    for gauge in (metrics.DEVICES, metrics.LEASES, metrics.QUEUED):
        gauge.clear()
    scheduler = parts.fleet.scheduler
    for member in scheduler.members.values():
        family = metrics.family(member.device.target)
        metrics.DEVICES.labels(family, member.state).inc()
        metrics.LEASES.labels(family).inc(bool(member.lease))
        metrics.QUEUED.labels(family)
    for queue in (queue for lane in scheduler.lanes.values() for queue in lane.queues):
        metrics.QUEUED.labels(metrics.family(queue.problem.target)).inc(len(queue.waiting))
    waiting = jobs.waiting_for_devices()
    metrics.JOBS.labels("waiting").set(waiting)
    metrics.JOBS.labels("running").set(len(jobs.running) - waiting)
    metrics.STORE_UP.set(not parts.database.trouble)
