"""Searches the cache by its workloads' words, which SQL cannot compute, in an index that is kept in memory."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from sqlalchemy import Connection

from tunefarm.core.operators.reading import workload_from_spec
from tunefarm_tracker.store import listings, problems
from tunefarm_tracker.store.listings import Place
from tunefarm_tracker.web.reading import PageReader

_AT_ONCE = 500
PATIENCE_S = 2.0


class CacheSearch:
    """Each search adds the entries that have come since the last, or as many as it has time for."""

    def __init__(self, read: PageReader) -> None:
        self._read, self._place = read, Place()
        self._labels: dict[str, str] = {}
        """Each problem's searchable text, oldest first."""
        self._updating = asyncio.Lock()

    async def find(self, words: Iterable[str]) -> tuple[list[str], int | None]:
        """Returns the keys that have all the words, newest first, and how many were searched if that was not all."""
        give_up = time.monotonic() + PATIENCE_S
        async with self._updating:
            whole = await self._update(give_up)
        keys, labels = list(self._labels), list(self._labels.values())
        return await asyncio.to_thread(_matching, keys, labels, set(words)), None if whole else len(keys)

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


def _labels_after(connection: Connection, place: Place) -> list[tuple[Place, str]]:
    rows, labels = listings.after(connection, place, _AT_ONCE), []
    classes = {target.name: target.device_class for target in problems.all_targets(connection)} if rows else {}
    for row in rows:
        workload = workload_from_spec(row.workload)
        words = str(workload)
        dtypes = " ".join({one.dtype for one in workload.arguments})
        sizes = words.replace("=", " ") if "=" in words else ""
        labels.append(
            (row.place, f" {words} {sizes} {row.target} {classes[row.target]} {row.template} {dtypes} ".lower())
        )
    return labels


def _matching(keys: Sequence[str], labels: Sequence[str], words: Iterable[str]) -> list[str]:
    places: Sequence[int] = range(len(keys) - 1, -1, -1)
    for word in words:
        text = f" {word} " if word.isdecimal() else word  # 64 is not to find 640.
        places = [place for place in places if text in labels[place]]
    return [keys[place] for place in places]
