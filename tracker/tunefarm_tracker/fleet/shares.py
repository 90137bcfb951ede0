"""Fair sharing: a device serves an admin's urgent jobs first, then the submitter who has lately had least."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

_MEMORY_S = 60.0


@dataclass(frozen=True)
class Claim:
    job: str = ""
    submitter: str = ""
    priority: int = 0
    """Priority orders a submitter's own jobs."""
    precedence: int = 0
    """Precedence orders jobs across all submitters, and is above 0 only for an admin's."""


class Claimant(Protocol):
    claim: Claim


One = TypeVar("One", bound=Claimant)


@dataclass
class _Account:
    held: int = 0
    average: float = 0.0
    """This is a moving average of the devices held, over the last minute or so."""
    updated: float = 0.0
    turn: int = -1


class Shares:
    """Shares the devices of one target fairly among submitters."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._turns = clock, itertools.count()
        self._accounts: dict[str, _Account] = {}

    def choose(self, waiting: Iterable[One]) -> One | None:
        """Picks the next to serve. The first wins a tie, so moving the winner to the back gives round-robin."""

        def rank(one: One) -> tuple[float, ...]:
            account = self._account(one.claim)
            return -one.claim.precedence, account.held + account.average, account.turn, -one.claim.priority

        for account in self._accounts.values():
            self._age(account)
        return min(waiting, key=rank, default=None)

    def take(self, claim: Claim) -> None:
        self._age(account := self._account(claim))
        account.held, account.turn = account.held + 1, next(self._turns)

    def release(self, claim: Claim) -> None:
        self._age(account := self._account(claim))
        account.held -= 1

    def _account(self, claim: Claim) -> _Account:
        return self._accounts.get(claim.submitter) or self._accounts.setdefault(
            claim.submitter, _Account(updated=self._clock())
        )

    def _age(self, account: _Account) -> None:
        now = self._clock()
        kept = math.exp((account.updated - now) / _MEMORY_S)
        account.average, account.updated = kept * account.average + (1 - kept) * account.held, now
