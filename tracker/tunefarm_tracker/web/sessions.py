"""Browser sessions. A cookie holds a random session id that only opens pages, and never a token."""

import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from tunefarm.core.reports import TokenInfo
from tunefarm_tracker.access.roles import Access

TICKET_S = 15 * 60
SESSION_S = 7 * 24 * 3600
_MAX_SESSIONS = 10_000


class _Grant(NamedTuple):
    token: TokenInfo
    expires: float
    used: frozenset[str]
    """These are the ids of all the tokens that the browser has signed in with since it last signed out."""


class BrowserSessions:
    """A ticket is the secret in a printed link, which begins a session."""

    def __init__(self, access: Access, clock: Callable[[], float] = time.monotonic) -> None:
        self._access, self._clock = access, clock
        self._grants: dict[tuple[str, str], _Grant] = {}

    def ticket_for(self, token: TokenInfo) -> str:
        return self._issue("ticket", _Grant(token, self._clock() + TICKET_S, frozenset()))

    def begin(self, token: TokenInfo, replaced_id: str) -> str:
        replaced = self._grants.pop(("session", replaced_id), None)
        used = frozenset([token.id, *(replaced.used if replaced else ())])
        return self._issue("session", _Grant(token, self._clock() + SESSION_S, used))

    def holder(self, kind: str, secret: str) -> TokenInfo | None:
        grant = self._grants.get((kind, secret))
        valid = grant and self._clock() < grant.expires and grant.token.id not in self._access.revoked()
        return grant.token if grant and valid else None

    def end(self, session_id: str) -> None:
        """Ends a session, and its tokens' tickets, since any of those may be in the browser's history."""
        if ended := self._grants.pop(("session", session_id), None):
            for key in [key for key, one in self._grants.items() if key[0] == "ticket" and one.token.id in ended.used]:
                del self._grants[key]

    def _issue(self, kind: str, grant: _Grant) -> str:
        if len(self._grants) >= _MAX_SESSIONS:
            del self._grants[next(iter(self._grants))]
        self._grants[kind, secret := secrets.token_urlsafe(24)] = grant
        return secret
