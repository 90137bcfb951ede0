"""Finds the tuned workload that is nearest to another, in an index of the entries' sizes that is kept in memory."""

import threading
from collections.abc import Sequence

import numpy as np
from sqlalchemy import Connection, bindparam, select

from tunefarm.core.target import Problem
from tunefarm.core.workload import Array
from tunefarm.search.pool import BATCH_WEIGHT, TemplateId
from tunefarm_tracker.store.schema import entries, problems
from tunefarm_tracker.store.tables.entries import Entry, fastest_of
from tunefarm_tracker.store.tables.problems import read_extents

_NEAR = 2.0
_TIE = 1e-9
_MAX_TIES = 16
_SINCE = (
    select(problems.c.key, problems.c.variant, problems.c.target, problems.c.extents)
    .add_columns(entries.c.template, entries.c.version, entries.c.updated_unix_s)
    .join_from(entries, problems)
    .where(entries.c.updated_unix_s > bindparam("stamp"))
)


class _Sizes:
    """The workloads of one variant, target and template. Each has a column of the logarithms of its extents."""

    def __init__(self, width: int) -> None:
        self._weights = np.array([BATCH_WEIGHT, *[1.0] * width][:width])[:, None]
        self._points = np.empty((width, 0))
        self._keys: list[str] = []
        self._known: set[str] = set()

    def add(self, extents: dict[str, Sequence[int]]) -> None:
        if new := [key for key in extents if key not in self._known]:
            self._points = np.hstack([self._points, self._place([extents[key] for key in new])])
            self._keys += new
            self._known.update(new)

    def keep(self, present: set[str]) -> None:
        kept = [key in present for key in self._keys]
        self._points, self._known = self._points[:, kept], self._known & present
        self._keys = [key for key in self._keys if key in present]

    def nearest(self, extents: Sequence[int], but: str) -> list[str]:
        """Returns the keys at the least distance, if that is near enough."""
        distances = np.zeros(len(self._keys))
        for theirs, ours in zip(self._points, self._place([extents]), strict=True):
            distances += np.abs(theirs - ours)
        for place in np.flatnonzero(distances <= _TIE):
            distances[place] = np.inf if self._keys[place] == but else 0
        places = np.flatnonzero(distances <= distances.min(initial=_NEAR) + _TIE)
        return [self._keys[place] for place in places[:_MAX_TIES]]

    def _place(self, extents: Sequence[Sequence[int]]) -> Array:
        points: Array = self._weights * np.log2(np.array(extents, float)).T
        return points


class Neighbours:
    """New entries are found by their stamps. One that has gone is noticed when it would be the answer."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str, TemplateId, int], _Sizes] = {}
        self._stamp, self._lock = -1.0, threading.Lock()

    def nearest(self, connection: Connection, problem: Problem, template: TemplateId) -> Entry | None:
        extents, variant, target = problem.workload.extents, problem.workload.variant, problem.target.name
        with self._lock:
            self._catch_up(connection)
            sizes = self._groups.get((variant, target, template, len(extents)))
            while sizes and (keys := sizes.nearest(extents, problem.key)):
                found = fastest_of(connection, keys).values()
                if own := [one for one in found if (one.schedule.template, one.schedule.version) == template]:
                    return min(own, key=lambda one: (one.problem.timing != problem.timing, one.figures["latency_us"]))
                sizes.keep(_stored(connection, variant, target, template) - set(keys))
        return None

    def catch_up(self, connection: Connection) -> None:
        with self._lock:
            self._catch_up(connection)

    def _catch_up(self, connection: Connection) -> None:
        new: dict[tuple[str, str, TemplateId, int], dict[str, Sequence[int]]] = {}
        latest = self._stamp
        for key, variant, target, text, template, version, stamp in connection.execute(_SINCE, {"stamp": latest}):
            latest = max(latest, stamp)
            if text is not None:
                extents = read_extents(text)
                new.setdefault((variant, target, TemplateId(template, version), len(extents)), {})[key] = extents
        for group, added in new.items():
            self._groups.setdefault(group, _Sizes(group[-1])).add(added)
        self._stamp = latest


def _stored(connection: Connection, variant: str, target: str, template: TemplateId) -> set[str]:
    """A quarantine may remove many entries at once, so all are looked for again."""
    own = entries.c.template == template.name, entries.c.version == template.version
    query = select(entries.c.problem).join(problems).where(problems.c.variant == variant, problems.c.target == target)
    return set(connection.scalars(query.where(*own)))
