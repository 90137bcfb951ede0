"""Browser sessions. A cookie holds a random session id that only opens pages, and never a token."""

import secrets
import time
from collections.abc import Callable

from tunefarm.core.reports import TokenInfo
from tunefarm_tracker.access.roles import Access

TICKET_S = 15 * 60
VISIT_S = 7 * 24 * 3600
_MOST = 10_000


class Visits:
    def __init__(self, access: Access, clock: Callable[[], float] = time.monotonic) -> None:
        self._access, self._clock = access, clock
        self._words: dict[tuple[str, str], tuple[TokenInfo, float]] = {}

    def ticket_for(self, token: TokenInfo) -> str:
        return self._issue("ticket", token, TICKET_S)

    def begin(self, token: TokenInfo) -> str:
        return self._issue("visit", token, VISIT_S)

    def holder(self, kind: str, word: str) -> TokenInfo | None:
        token, end = self._words.get((kind, word), (None, 0))
        return token if token and self._clock() < end and token.id not in self._access.revoked() else None

    def end(self, word: str) -> None:
        self._words.pop(("visit", word), None)

    def _issue(self, kind: str, token: TokenInfo, lasts_s: float) -> str:
        if len(self._words) >= _MOST:
            del self._words[next(iter(self._words))]
        self._words[kind, word := secrets.token_urlsafe(24)] = token, self._clock() + lasts_s
        return word
