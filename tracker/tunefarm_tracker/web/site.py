"""The tracker's HTTP side. Its libraries are loaded only when it is served, so that an embedded farm starts sooner."""

import asyncio
import contextlib
from dataclasses import replace

from tunefarm.core.reports import TokenInfo
from tunefarm.wire.address import Address
from tunefarm_tracker.access.guard import Calls
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.web.sessions import BrowserSessions


class Site:
    def __init__(self, context: TrackerContext, jobs: Jobs, calls: Calls, listeners: Listeners) -> None:
        self._context, self._jobs, self._calls, self._listeners = context, jobs, calls, listeners
        self._sessions = BrowserSessions(calls.access)
        self._serving, self._starting = contextlib.AsyncExitStack(), asyncio.Lock()
        self.url: str | None = None

    async def serve(self, listen: str, flag: str = "--http") -> None:
        from tunefarm_tracker.web.app import make_app
        from tunefarm_tracker.web.serving import serve_http

        async with self._starting:
            if not self.url:
                app = make_app(self._context, self._jobs, self._calls, self._sessions)
                self.url = await self._serving.enter_async_context(
                    serve_http(app, listen, flag, self._listeners.identity)
                )

    def link_for(self, token: TokenInfo) -> str:
        scheme, _, place = (self.url or "").partition("://")
        bound = Address.parse(place)
        address = bound if bound.is_loopback else replace(self._listeners.for_others(bound), port=bound.port)
        return f"{scheme}://{address.place}/login?ticket={self._sessions.ticket_for(token)}"

    async def close(self) -> None:
        await self._serving.aclose()
