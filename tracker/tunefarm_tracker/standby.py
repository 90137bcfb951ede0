"""Runs a tracker that waits for the store's lock, serves while it has it, and waits again if it is taken."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from tunefarm.wire.channel import StandbyError, StoreDownError  # isort: skip - it quietens grpc

import grpc
from sqlalchemy.exc import DBAPIError
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Mount, Route

from tunefarm.core.errors import InputError
from tunefarm.wire.address import Address
from tunefarm.wire.health import CHECK, NOT_SERVING
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.server import SERVER_OPTIONS, Settings
from tunefarm_tracker.store.location import UnavailableError, cause_of
from tunefarm_tracker.store.lock import Watch
from tunefarm_tracker.web.rendering import render, static_routes
from tunefarm_tracker.web.serving import serve_http

log = logging.getLogger(__name__)

_LOOK_S = 0.25
_METRICS = "# HELP tunefarm_standby This tracker stands by.\n# TYPE tunefarm_standby gauge\ntunefarm_standby 1\n"


async def serve_in_turn(
    settings: Settings, serve: Callable[[Settings], Awaitable[None]], announce: Callable[[str, str | None], None]
) -> None:
    """Runs until it is cancelled. `announce` is given the address and the web pages' URL as each wait begins."""
    if settings.location.server is None:
        raise InputError("--standby needs a store that two hosts can share; give both trackers --db postgresql://...")
    with contextlib.closing(Watch(settings.location)) as watch:
        try:
            await asyncio.to_thread(watch.check_store)
        except DBAPIError as error:
            raise settings.location.cannot_open(error) from None
        settings.location.leave_note()
        while True:
            async with _refusing(settings.listeners) as (listeners, address, url):
                settings = replace(settings, listeners=listeners)
                await _await_lock(watch, Address.parse(address).place, lambda: announce(address, url))
            try:
                await serve(settings)
            except (UnavailableError, StoreDownError) as error:
                log.warning("%s", str(error).partition(";")[0])
                await asyncio.sleep(_LOOK_S)


async def _await_lock(watch: Watch, place: str, announce: Callable[[], None]) -> None:
    announced, complaint = False, ""
    while True:
        try:
            if await asyncio.to_thread(watch.is_free, place):
                break
            complaint = ""
        except DBAPIError as error:
            if cause_of(error) != complaint:
                log.warning("cannot take over for now (%s); trying again", complaint := cause_of(error))
        if not announced:
            announced = True
            announce()
        await asyncio.sleep(_LOOK_S)
    if announced:
        log.info("taking over")


@contextlib.asynccontextmanager
async def _refusing(listeners: Listeners) -> AsyncIterator[tuple[Listeners, str, str | None]]:
    """Holds the ports, and tells callers that this tracker stands by. The listeners that it yields name those ports."""
    async with contextlib.AsyncExitStack() as stack:
        server, url = grpc.aio.server(handlers=[_Refusal()], options=SERVER_OPTIONS), None
        bound = listeners.bind(server)
        await server.start()
        stack.push_async_callback(server.stop, 0.1)
        listeners = replace(listeners, listen=bound.place)
        if listeners.http:
            routes = [
                Route("/metrics", PlainTextResponse(_METRICS)),
                Mount("/api", JSONResponse({"error": StandbyError.TEXT}, 503)),
                Route("/healthz", PlainTextResponse("this tracker is standing by\n", 503)),
                *static_routes(),
                Mount("", render("standby.html", 503)),
            ]
            serving = serve_http(Starlette(routes=routes), listeners.http, "--http", listeners.identity)
            url = await stack.enter_async_context(serving)
            listeners = replace(listeners, http=Address.parse(url.partition("://")[2]).place)
        yield listeners, str(listeners.for_others(bound)), url


class _Refusal(grpc.GenericRpcHandler):
    def service(self, handler_call_details: Any) -> Any:
        async def answer(_: object, context: Any) -> bytes:
            if handler_call_details.method != CHECK:
                await context.abort(grpc.StatusCode.UNAVAILABLE, StandbyError.TEXT)
            return NOT_SERVING

        return grpc.unary_unary_rpc_method_handler(answer)
