"""Trials that were measured elsewhere. They are staged and then added in batches, so no write is long.

An import counts from the write that seals it. One that is sealed is finished by the next tracker, if need be.
"""

import json
import operator
import zlib
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Select, select

from tunefarm.core.recording import Recording, TemplateRecording
from tunefarm.core.target import Problem
from tunefarm.core.trial import Origin
from tunefarm.kernels.backends import space_for
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.store.schema import staged_imports, trials
from tunefarm_tracker.store.tables.problems import mark_used, save_problem

_BATCH = 500


def batches(problem: Problem, recording: Recording | TemplateRecording) -> list[bytes]:
    """Packs a recording's rows in the order of the index on schedules, so a store fills that page by page."""
    space = space_for(problem)
    rows = [
        (space.schedule(one.config).digest, one.config, one.result.outcome, one.result.latency_us)
        for one in recording.rows
    ]
    rows.sort(key=operator.itemgetter(0))
    return [
        zlib.compress(
            json.dumps([problem.key, space.template, space.version, rows[start : start + _BATCH]]).encode(), 1
        )
        for start in range(0, len(rows), _BATCH)
    ]


def stage(connection: Connection, import_id: str, contents: Iterable[bytes]) -> None:
    connection.execute(staged_imports.insert(), [{"import_id": import_id, "content": one} for one in contents])


def seal(connection: Connection, import_id: str, problems: Iterable[Problem]) -> None:
    for problem in problems:
        save_problem(connection, problem, None)
    stage(connection, import_id, [b""])


def staged(connection: Connection) -> list[str]:
    return list(connection.scalars(select(staged_imports.c.import_id).distinct()))


def is_sealed(connection: Connection, import_id: str) -> bool:
    last = _of(import_id).order_by(staged_imports.c.id.desc())
    return (row := connection.execute(last.limit(1)).first()) is not None and not row.content


def take_batch(connection: Connection, import_id: str, sealed: bool) -> dict[TemplateId, int] | None:
    """Adds an import's next batch, or drops it if that is not sealed. Counts the new trials, and is None at the end."""
    query = _of(import_id).order_by(staged_imports.c.id)
    if (batch := connection.execute(query.limit(1)).first()) is None:
        return None
    connection.execute(staged_imports.delete().where(staged_imports.c.id == batch.id))
    if not (sealed and batch.content):
        return {}
    key, template, version, rows = json.loads(zlib.decompress(batch.content))
    own = trials.c.problem == key, trials.c.schedule.in_([row[0] for row in rows])
    known = set(connection.scalars(select(trials.c.schedule).where(*own)))
    common = {"problem": key, "template": template, "version": version, "origin": Origin.IMPORTED.value}
    names = ("schedule", "config", "outcome", "latency_us")
    if not (new := [common | dict(zip(names, row, strict=True)) for row in rows if row[0] not in known]):
        return {}
    mark_used(connection, key, template)
    connection.execute(trials.insert(), new)
    return {TemplateId(template, version): len(new)}


def _of(import_id: str) -> Select[Any]:
    return select(staged_imports).where(staged_imports.c.import_id == import_id)
