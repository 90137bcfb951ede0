"""Searches the cache by its workloads' words, which SQL cannot compute, in an index that is kept in memory."""

import asyncio
import time
from collections.abc import Collection, Mapping

from sqlalchemy import Connection

from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import Target
from tunefarm_tracker.store.queries import listings
from tunefarm_tracker.store.queries.listings import Place
from tunefarm_tracker.store.tables import problems
from tunefarm_tracker.web.matching import Label, Match, label_for, ranked
from tunefarm_tracker.web.reading import PageReader

_AT_ONCE = 500
PATIENCE_S = 2.0


class CacheSearch:
    """Each search adds the entries that have come since the last, or as many as it has time for."""

    def __init__(self, read: PageReader) -> None:
        self._read, self._place = read, Place()
        self._labels: dict[str, Label] = {}
        """Each problem's label, oldest first."""
        self._updating = asyncio.Lock()

    async def find(self, asked: str) -> tuple[Mapping[str, Match], int | None]:
        """Returns the keys that match, best first, and how many were searched if that was not all."""
        give_up = time.monotonic() + PATIENCE_S
        async with self._updating:
            whole = await self._update(give_up)
        labels = self._labels.copy()
        targets: Collection[Target] = await self._read(problems.all_targets)
        return await asyncio.to_thread(ranked, asked, labels, targets), None if whole else len(labels)

    async def _update(self, give_up: float) -> bool:
        while True:
            for place, label in (found := await self._read(_labels_after, self._place)):
                self._labels.pop(place.key, None)
                self._labels[place.key], self._place = label, place
            if len(found) < _AT_ONCE:
                break
            if time.monotonic() >= give_up:
                return False
        if await self._read(listings.count) != len(self._labels):
            for key in self._labels.keys() - await self._read(listings.all_keys):
                del self._labels[key]
        return True


def _labels_after(connection: Connection, place: Place) -> list[tuple[Place, Label]]:
    rows = listings.after(connection, place, _AT_ONCE)
    classes = {target.name: target.device_class for target in problems.all_targets(connection)} if rows else {}
    return [
        (row.place, label_for(workload_from_spec(row.workload), row.target, classes[row.target], row.template))
        for row in rows
    ]
