"""Imported schedules and trials, as the web pages list them."""

from typing import NamedTuple

from sqlalchemy import Connection, case, exists, func, select

from tunefarm.core.custom.workload import CUSTOM
from tunefarm.core.sharing import ImportState
from tunefarm.core.target import IMPORTED, Problem
from tunefarm.core.trial import Origin
from tunefarm_tracker.store.schema import imported_schedules as imported
from tunefarm_tracker.store.schema import jobs, problems, targets, trials
from tunefarm_tracker.store.tables import imported_schedules
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.store.tables.imported_schedules import GAVE_NO_VERDICT, WITH_JOBS, state_of
from tunefarm_tracker.store.tables.problems import PROBLEM_COLUMNS, WITH_TARGETS, read_problem

_STATE = case((GAVE_NO_VERDICT, ImportState.FAILED.value), else_=imported.c.state)
_IMPORTED_TRIAL = trials.c.origin == Origin.IMPORTED.value


class ImportedSchedule(NamedTuple):
    problem: Problem
    state: ImportState
    message: str
    submitter: str
    job: str | None
    """This is the job that set out to verify it, if that is still stored."""


class ImportedTrials(NamedTuple):
    problem: Problem
    template: str
    trials: int
    best_us: float | None


def count_schedules(connection: Connection) -> dict[str, int]:
    states = select(_STATE.label("state")).select_from(WITH_JOBS).subquery()
    query = select(states.c.state, func.count().label("total")).group_by(states.c.state)
    return {row.state: row.total for row in connection.execute(query)}


def schedules(connection: Connection, state: str, start: int, size: int) -> list[ImportedSchedule]:
    """Returns a page of those in the state, or of all if it is empty."""
    job = jobs.c.id.label("job"), jobs.c.state.label("job_state"), jobs.c.message.label("job_message")
    query = select(imported.c.state, imported.c.message, imported.c.submitter, *job, *PROBLEM_COLUMNS)
    query = query.select_from(WITH_JOBS.join(problems, problems.c.key == imported.c.problem).join(targets))
    query = (query.where(_STATE.in_([state])) if state else query).order_by(imported.c.problem, imported.c.digest)
    rows = connection.execute(query.offset(start).limit(size))
    return [ImportedSchedule(read_problem(row), *state_of(row), row.submitter, row.job) for row in rows]


def importer_of(connection: Connection, entry: Entry) -> str | None:
    """Returns who imported the entry's schedule, if it entered the cache that way."""
    key = imported_schedules.key_of(imported_schedules.shared(entry))
    query = select(imported.c.submitter).where(imported.c.problem == key.problem, imported.c.digest == key.digest)
    name: str | None = connection.scalar(query.where(imported.c.state == ImportState.VERIFIED, imported.c.job != ""))
    return name


def recordings(connection: Connection, start: int, size: int) -> list[ImportedTrials]:
    """Returns a page of the problems that have imported trials, with the latest first."""
    # Trials for a user's own kernel are stored beside those that were measured here.
    tied = problems.c.family.startswith(f"{CUSTOM}.") & exists().where(
        trials.c.problem == problems.c.key, _IMPORTED_TRIAL
    )
    query = select(problems.c.key, problems.c.family, *PROBLEM_COLUMNS).select_from(WITH_TARGETS)
    query = query.where(problems.c.family.is_not(None), (problems.c.timing == IMPORTED) | tied)
    found = []
    for row in connection.execute(
        query.order_by(problems.c.used_unix_s.desc(), problems.c.key).offset(start).limit(size)
    ).all():
        own = select(func.count(), func.min(trials.c.latency_us)).where(trials.c.problem == row.key)
        count, best_us = connection.execute(own if row.timing == IMPORTED else own.where(_IMPORTED_TRIAL)).one()
        found.append(ImportedTrials(read_problem(row), row.family, count, best_us))
    return found
