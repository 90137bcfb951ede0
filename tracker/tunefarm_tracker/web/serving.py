"""Runs the HTTP routes in the tracker's own event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import uvicorn
from starlette.applications import Starlette

from tunefarm.wire.address import Address
from tunefarm_tracker.access.certificates import Identity
from tunefarm_tracker.access.listening import open_socket


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signal handling to the tracker."""
        yield


@contextlib.asynccontextmanager
async def serve_http(app: Starlette, listen: str, flag: str, identity: Identity | None) -> AsyncIterator[str]:
    """Serves the app and yields its URL. `flag` is the option that chose the address."""
    config = uvicorn.Config(  # Of uvicorn's parsers, h11 is the one that bounds a request's URL and headers.
        app, http="h11", log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=1
    )
    config.load()
    config.ssl = identity.context() if identity else None
    with open_socket(address := Address.parse(listen), flag) as listener:
        place, server = replace(address, port=listener.getsockname()[1]).place, _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"{'https' if identity else 'http'}://{place}"
        finally:
            server.should_exit = True
            await serving
