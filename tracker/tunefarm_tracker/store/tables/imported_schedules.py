"""Schedules from other farms. Each guides searches, and enters the cache only through a job that verifies it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, select

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Config
from tunefarm.core.sharing import MAX_CHARACTERS_AT_ONCE, ImportState, SharedSchedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Origin
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.schema import imported_schedules as imported
from tunefarm_tracker.store.schema import problems
from tunefarm_tracker.store.tables import entries, jobs
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.store.tables.jobs import JobSpec
from tunefarm_tracker.store.tables.problems import PROBLEM_COLUMNS, WITH_TARGETS, read_problem, save_problem

WITH_JOBS = imported.outerjoin(schema.jobs, schema.jobs.c.id == imported.c.job)
GAVE_NO_VERDICT = (imported.c.state == ImportState.VERIFYING) & (schema.jobs.c.id.is_(None) | ~schema.UNFINISHED)


class Key(NamedTuple):
    problem: str
    digest: str


class Waiting(NamedTuple):
    key: Key
    problem: Problem
    submitter: str


def key_of(schedule: SharedSchedule) -> Key:
    return Key(schedule.imported.key, schedule.digest)


def shared(entry: Entry) -> SharedSchedule:
    whole, schedule = entry.describe().range, entry.schedule
    variants = tuple(whole.variants) if whole else (schedule.config,)
    return SharedSchedule(entry.problem.workload, entry.problem.target, schedule.template, schedule.version, variants)


def export(connection: Connection, after: str, size: int) -> tuple[list[str], str]:
    """Returns a page of the cache as lines, and the next page's token. Replayed entries are left out."""
    keys = select(schema.entries.c.problem).where(schema.entries.c.problem > after).distinct()
    page = connection.scalars(keys.order_by(schema.entries.c.problem).limit(size)).all()
    lines, characters = [], 0
    for key in page:
        for entry in entries.fastest_of(connection, [key]).values():
            if entry.origin == Origin.MEASURED:
                lines.append(shared(entry).to_line(entry.figures["latency_us"]))
                characters += len(lines[-1])
        if characters > MAX_CHARACTERS_AT_ONCE:
            return lines, key
    return lines, page[-1] if len(page) == size else ""


def add(connection: Connection, schedules: Iterable[SharedSchedule], submitter: str) -> int:
    """Returns how many were new. A known one waits again if its job gave no verdict, or its workload has no entry."""
    added = 0
    for one in schedules:
        key, entry = key_of(one), entries.find(connection, Problem(one.workload, one.target))
        values = _start(connection, one, entry) | {"message": "", "job": None, "submitter": submitter}
        query = select(imported.c.state, GAVE_NO_VERDICT.label("unjudged")).select_from(WITH_JOBS).where(*_at(key))
        if (known := connection.execute(query).first()) is None:
            save_problem(connection, one.imported, None)
            values |= {"template": one.template, "version": one.version, "variants": list(map(dict, one.variants))}
            connection.execute(imported.insert().values(**key._asdict(), **values))
            added += values["state"] != ImportState.VERIFIED
        elif known.unjudged or one.workload.custom or (known.state == ImportState.VERIFIED and entry is None):
            connection.execute(imported.update().where(*_at(key)).values(values))
    return added


def _start(connection: Connection, schedule: SharedSchedule, entry: Entry | None) -> dict[str, Any]:
    """A user's source never waits for a job, and so has no device whose quarantine would make it."""
    cached = entry if entry and shared(entry).digest == schedule.digest else None
    if schedule.workload.custom:
        return {"state": ImportState.VERIFIED if cached else ImportState.GUIDING}
    if cached is None:
        return {"state": ImportState.WAITING, "device": None}
    own = schema.entries.c
    verdict = connection.execute(select(own.device, own.verified_unix_s).where(own.problem == cached.problem.key)).one()
    return {"state": ImportState.VERIFIED, "device": verdict.device, "judged_unix_s": verdict.verified_unix_s}


def states(connection: Connection, keys: Collection[Key]) -> dict[Key, tuple[ImportState, str]]:
    job = schema.jobs.c.state.label("job_state"), schema.jobs.c.message.label("job_message")
    query = select(imported.c.problem, imported.c.digest, imported.c.state, imported.c.message, *job)
    rows = connection.execute(query.select_from(WITH_JOBS).where(imported.c.problem.in_({one.problem for one in keys})))
    return {Key(row.problem, row.digest): state_of(row) for row in rows}


def state_of(row: Any) -> tuple[ImportState, str]:
    if row.state != ImportState.VERIFYING or row.job_state in ("queued", "running"):
        return ImportState(row.state), row.message
    return ImportState.FAILED, row.job_message if row.job_state == "failed" else "it was cancelled"


def waiting(connection: Connection, target: str, after: str, limit: int) -> list[Waiting]:
    own = imported.c.state == ImportState.WAITING, problems.c.target == target
    query = select(imported.c.problem, imported.c.digest, imported.c.submitter, *PROBLEM_COLUMNS)
    query = query.select_from(WITH_TARGETS.join(imported)).where(*own, imported.c.problem > after)
    return [
        Waiting(Key(row.problem, row.digest), replace(read_problem(row), timing=""), row.submitter)
        for row in connection.execute(query.order_by(imported.c.problem).limit(limit))
    ]


def begin_verifying(connection: Connection, specs: Mapping[Key, JobSpec]) -> dict[Key, JobSpec]:
    """Stores and returns the jobs of those schedules that still wait."""
    begun = {}
    for key, spec in specs.items():
        own = imported.update().where(*_at(key), imported.c.state == ImportState.WAITING)
        if connection.execute(own.values(state=ImportState.VERIFYING, job=spec.id)).rowcount:
            jobs.create(connection, {f"verify-{spec.id}": spec})
            begun[key] = spec
    return begun


def cancel_waiting(connection: Connection, submitter: str | None) -> None:
    """They are left as if their jobs had been cancelled, so the next import tries them again."""
    own = [] if submitter is None else [imported.c.submitter == submitter]
    waiting = imported.update().where(imported.c.state == ImportState.WAITING, *own)
    connection.execute(waiting.values(state=ImportState.VERIFYING, job=None))


def to_verify(connection: Connection, job: str, template: TemplateId) -> list[Config]:
    row = connection.execute(select(imported).where(*_of_job(job))).first()
    if row is None or (row.template, row.version) != template:
        raise TunefarmError(f"the imported schedule is not for version {template.version} of {template.name}")
    return list(row.variants)


def judge(connection: Connection, job: str, device: str, failure: str = "") -> None:
    verdict = {"state": ImportState.FAILED if failure else ImportState.VERIFIED, "message": failure, "device": device}
    connection.execute(imported.update().where(*_of_job(job)).values(**verdict, judged_unix_s=stamp(connection)))


def has_usable(template: TemplateId) -> ColumnElement[bool]:
    """Returns the SQL condition that a problem has a schedule that may guide a search."""
    return exists().where(imported.c.problem == problems.c.key, *_usable(template))


def configs(connection: Connection, problem: Problem, template: TemplateId) -> list[Config]:
    query = select(imported.c.variants).where(imported.c.problem == problem.key, *_usable(template))
    return [config for variants in connection.scalars(query.limit(4)) for config in variants]


def _usable(template: TemplateId) -> Sequence[ColumnElement[bool]]:
    own = imported.c.template == template.name, imported.c.version == template.version
    return [*own, imported.c.state != ImportState.FAILED]


def _of_job(job: str) -> Sequence[ColumnElement[bool]]:
    return imported.c.state == ImportState.VERIFYING, imported.c.job == job


def _at(key: Key) -> Sequence[ColumnElement[bool]]:
    return imported.c.problem == key.problem, imported.c.digest == key.digest
