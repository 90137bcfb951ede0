"""The HTTP routes. All but the health check, the sign-in page and its styles need a token."""

import re
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qs, quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from tunefarm.core.errors import AccessDeniedError, TunefarmError, UnreachableError
from tunefarm.core.reports import TokenInfo
from tunefarm.wire.channel import UnknownTokenError
from tunefarm_tracker.access.guard import Calls
from tunefarm_tracker.access.roles import PAGES, Access
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.web import prometheus
from tunefarm_tracker.web.answers import error_answer
from tunefarm_tracker.web.api import PREFIX, Api
from tunefarm_tracker.web.inputs import read_body
from tunefarm_tracker.web.pages.cache import CachePages
from tunefarm_tracker.web.pages.fleet import FleetPage
from tunefarm_tracker.web.pages.jobs import JobPages
from tunefarm_tracker.web.pages.model import ModelPage
from tunefarm_tracker.web.pages.roofline import RooflinePage
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import compile_templates, render, static_routes
from tunefarm_tracker.web.sessions import SESSION_S, BrowserSessions

Handler = Callable[[Request], Awaitable[Response]]


def make_app(context: TrackerContext, jobs: Jobs, calls: Calls, sessions: BrowserSessions) -> Starlette:
    compile_templates()
    access, read = calls.access, PageReader(context.database)
    job_pages, cache = JobPages(context, jobs, read), CachePages(context, read)
    auth, monitoring = _Authentication(access, sessions), _Monitoring(context, jobs, access)
    pages = {
        "/": FleetPage(context, jobs, read).show,
        "/jobs": job_pages.listing,
        "/jobs/{job}": job_pages.job,
        "/model": ModelPage(context, read).show,
        "/cache": cache.listing,
        "/cache/{key}": cache.entry,
        "/cache/{key}/export.zip": cache.download,
        "/roofline": RooflinePage(read).show,
    }
    routes = [Route(path, auth.guarded(page)) for path, page in pages.items()]
    routes += [Route("/healthz", monitoring.health), Route("/metrics", monitoring.metrics)]
    routes += [
        Route("/login", auth.sign_in, methods=["GET", "POST"]),
        Route("/logout", auth.sign_out, methods=["POST"]),
    ]
    routes += static_routes()
    return Starlette(routes=[*routes, *Api(calls).routes()], exception_handlers={404: _not_found, 405: _not_allowed})


async def _not_found(request: Request, _: Exception) -> Response:
    if _for_the_api(request):
        return error_answer(404, f"there is no such route; {PREFIX}/openapi.json lists them")
    return render("error.html", 404, message="There is no such page.")


async def _not_allowed(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException) and error.headers
    message = f"this route does not take {request.method}; use {error.headers['Allow']}"
    if _for_the_api(request):
        return error_answer(405, message, error.headers)
    return PlainTextResponse(f"{message}\n", 405, error.headers)


def _for_the_api(request: Request) -> bool:
    return request.url.path.split("/")[1:2] == PREFIX.split("/")[1:2]


class _Monitoring:
    def __init__(self, context: TrackerContext, jobs: Jobs, access: Access) -> None:
        self._context, self._jobs, self._access = context, jobs, access

    async def health(self, _: Request) -> Response:
        trouble = self._context.database.trouble
        return PlainTextResponse("the store is down\n", 503) if trouble else PlainTextResponse("ok\n")

    async def metrics(self, request: Request) -> Response:
        try:
            self._access.admit(request.headers.get("authorization", ""), "/metrics")
        except UnknownTokenError as error:
            return PlainTextResponse(
                f"{error}; send Authorization: Bearer TOKEN\n", 401, {"WWW-Authenticate": "Bearer"}
            )
        except AccessDeniedError as error:
            return PlainTextResponse(f"{error}\n", 403)
        return Response(prometheus.scrape(self._context, self._jobs), media_type=prometheus.MEDIA_TYPE)


class _Authentication:
    def __init__(self, access: Access, sessions: BrowserSessions) -> None:
        self._access, self._sessions = access, sessions

    def guarded(self, page: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                if not self._sessions.holder("session", _session_of(request)):
                    self._access.admit(request.headers.get("authorization", ""), PAGES)
                return await page(request)
            except AccessDeniedError as error:
                said = "authorization" in request.headers
                return _sign_in_page(
                    error if said else None, f"{quote(request.url.path)}?{request.url.query}".rstrip("?")
                )
            except TunefarmError as error:
                return render(
                    "error.html", 503 if isinstance(error, UnreachableError) else 404, message=str(error), section=""
                )

        return handle

    async def sign_in(self, request: Request) -> Response:
        form = parse_qs((await read_body(request)).decode(errors="replace"))
        onward = form.get("next", ["/"])[0]
        onward = onward if re.fullmatch(r"/(?!/)[\w/?=&%+.-]*", onward, re.ASCII) else "/"
        try:
            token = self._token(request, form.get("token", [""])[0])
        except AccessDeniedError as error:
            tried = form or "ticket" in request.query_params
            return _sign_in_page(error if tried else None, onward)
        response, secure = RedirectResponse(onward, 303), request.url.scheme == "https"
        session_id = self._sessions.begin(token, _session_of(request))
        response.set_cookie(_cookie(request), session_id, SESSION_S, secure=secure, httponly=True, samesite="lax")
        return response

    async def sign_out(self, request: Request) -> Response:
        self._sessions.end(_session_of(request))
        response = RedirectResponse("/login", 303)
        response.delete_cookie(_cookie(request))
        return response

    def _token(self, request: Request, secret: str) -> TokenInfo:
        if "ticket" not in request.query_params:
            return self._access.admit(f"Bearer {secret}", PAGES)
        if token := self._sessions.holder("ticket", request.query_params["ticket"]):
            return token
        raise UnknownTokenError(
            "this link has expired, or was ended by signing out; `tunefarm dashboard` prints another"
        )


def _cookie(request: Request) -> str:
    """Browsers share cookies among a host's ports, and two farms may be on one host."""
    return f"tunefarm-{request.url.port or 0}"


def _session_of(request: Request) -> str:
    return request.cookies.get(_cookie(request), "")


def _sign_in_page(error: AccessDeniedError | None, onward: str) -> Response:
    unknown = error is None or isinstance(error, UnknownTokenError)
    response = render("login.html", 401 if unknown else 403, message=error and str(error), onward=onward)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
