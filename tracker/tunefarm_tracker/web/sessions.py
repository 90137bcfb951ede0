"""Browser sessions. A cookie holds a random session id that only opens pages, and never a token."""

import secrets
import time
from collections.abc import Callable

from tunefarm.core.reports import TokenInfo
from tunefarm_tracker.access.roles import Access

TICKET_S = 15 * 60
SESSION_S = 7 * 24 * 3600
_MAX_SESSIONS = 10_000


class BrowserSessions:
    def __init__(self, access: Access, clock: Callable[[], float] = time.monotonic) -> None:
        self._access, self._clock = access, clock
        self._sessions: dict[tuple[str, str], tuple[TokenInfo, float]] = {}

    def ticket_for(self, token: TokenInfo) -> str:
        return self._issue("ticket", token, TICKET_S)

    def begin(self, token: TokenInfo) -> str:
        return self._issue("session", token, SESSION_S)

    def holder(self, kind: str, session_id: str) -> TokenInfo | None:
        token, end = self._sessions.get((kind, session_id), (None, 0))
        return token if token and self._clock() < end and token.id not in self._access.revoked() else None

    def end(self, session_id: str) -> None:
        self._sessions.pop(("session", session_id), None)

    def _issue(self, kind: str, token: TokenInfo, lasts_s: float) -> str:
        if len(self._sessions) >= _MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        self._sessions[kind, session_id := secrets.token_urlsafe(24)] = token, self._clock() + lasts_s
        return session_id
