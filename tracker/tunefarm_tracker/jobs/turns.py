"""Jobs for one problem take turns, so that each builds on the others' trials and nothing is measured twice."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from tunefarm_tracker.fleet.shares import Claim

SLICE_S = 120.0


@dataclass(eq=False)
class _Place:
    claim: Claim
    give_way: Callable[[], None]
    called: asyncio.Event = field(default_factory=asyncio.Event)
    overdue: bool = False


class Turns:
    def __init__(self) -> None:
        self._lines: dict[str, list[_Place]] = {}

    def is_taken(self, problem: str) -> bool:
        return problem in self._lines

    @contextlib.asynccontextmanager
    async def take(self, problem: str, claim: Claim, give_way: Callable[[], None]) -> AsyncIterator[None]:
        """`give_way` asks the job to leave this block and queue again, for one that outranks it or has long waited."""
        line, place = self._lines.setdefault(problem, []), _Place(claim, give_way)
        line.append(place)

        def fall_due() -> None:
            place.overdue = True
            _decide(line)

        try:
            _decide(line)
            await place.called.wait()
            with contextlib.ExitStack() as timers:
                timers.callback(asyncio.get_running_loop().call_later(SLICE_S, fall_due).cancel)
                yield
        finally:
            line.remove(place)
            if line:
                _decide(line)
            else:
                del self._lines[problem]


def _decide(line: list[_Place]) -> None:
    holder = next((place for place in line if place.called.is_set()), None)
    if holder is None:
        first = max(line, key=lambda place: place.claim.precedence).claim
        own = (place for place in line if place.claim.submitter == first.submitter)
        max(own, key=lambda place: place.claim.priority).called.set()
        return
    ours = holder.claim
    for theirs in (place.claim for place in line if place.claim.precedence >= ours.precedence):
        rightful = theirs.priority > ours.priority if theirs.submitter == ours.submitter else holder.overdue
        if rightful or theirs.precedence > ours.precedence:
            holder.give_way()
            return
