"""Only a few of a submitter's jobs search at once. More would keep no device busier, and would crowd the tracker."""

import asyncio
import bisect
import contextlib
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field

MIN_SLOTS = 16
_SLOTS_FOR_A_DEVICE = 2


@dataclass(eq=False)
class _Place:
    priority: int
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Slots:
    def __init__(self, count_devices: Callable[[str], int]) -> None:
        self._count_devices = count_devices
        self._lines: dict[tuple[str, Hashable], list[_Place]] = {}

    @contextlib.asynccontextmanager
    async def take(self, target: str, owner: Hashable, priority: int) -> AsyncIterator[None]:
        """Admits a job once few of its owner's are ahead of it, by their priority and then by their arrival."""
        line, place = self._lines.setdefault((target, owner), []), _Place(priority)
        bisect.insort(line, place, key=lambda one: -one.priority)
        try:
            self._admit(target, line)
            await place.admitted.wait()
            yield
        finally:
            line.remove(place)
            self._admit(target, line)
            if not line:
                del self._lines[target, owner]

    def admit_more(self) -> None:
        """Devices that have joined make room."""
        for (target, _), line in self._lines.items():
            self._admit(target, line)

    def _admit(self, target: str, line: list[_Place]) -> None:
        for place in line[: max(MIN_SLOTS, _SLOTS_FOR_A_DEVICE * self._count_devices(target))]:
            place.admitted.set()
