"""Trials. A row is made when a candidate is built, gets a token when it is leased, and gets its result once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, or_, select

from tunefarm.core.reports import TrialInfo
from tunefarm.core.schedule import Build, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Observation, Origin, Outcome, read_by_size
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.schema import SUPERSEDED, entries, jobs, trials
from tunefarm_tracker.store.tables import entry_history
from tunefarm_tracker.store.tables.jobs import require
from tunefarm_tracker.store.tables.problems import reported_timing
from tunefarm_tracker.store.tables.scopes import Scope, default_digest

_PENDING = trials.c.outcome.is_(None)
# These run for every trial, and building a statement costs more than running it.
_ADD = trials.insert()
_UPDATE = trials.update().where(trials.c.id == bindparam("trial"), _PENDING)
_NEWEST = select(trials.c.id).order_by(trials.c.id.desc()).limit(bindparam("count"))
_HOLDERS = select(trials.c.id, trials.c.lease).where(trials.c.id.in_(bindparam("trials", expanding=True)), _PENDING)
# A lost trial says nothing of its schedule. Nor does a failure in a job that failed, where the compiler or the
# time limit was likelier at fault. Later jobs may try such schedules again, and the model never sees them.
USABLE = trials.c.set_aside.is_(None) & or_(
    trials.c.outcome == Outcome.OK,
    (trials.c.outcome != Outcome.LOST) & ~exists().where(jobs.c.id == trials.c.job, jobs.c.state == "failed"),
)


class Leased(NamedTuple):
    token: str
    trials: Collection[int]


class Results(NamedTuple):
    token: str | None
    """The tracker's own verdicts have none."""
    device: str | None
    by_trial: Mapping[int, Measurement]


@dataclass(frozen=True)
class PastTrial:
    job: str | None
    schedule: Schedule
    binary: str | None
    outcome: Outcome
    observation: Observation
    message: str


def reopen(connection: Connection, job: str, problem: Problem, afresh: bool = False) -> list[PastTrial]:
    """Drops the problem's unfinished trials, and returns those that the job should know of."""
    connection.execute(trials.delete().where(trials.c.problem == problem.key, _PENDING))
    if problem.workload.judged_by_default:
        _drop_disputed(connection, job, problem)
    query = select(trials).where(
        trials.c.problem == problem.key, trials.c.job == job if afresh else or_(trials.c.job == job, USABLE)
    )
    return [
        PastTrial(
            row.job,
            Schedule(row.template, row.version, row.config),
            row.binary,
            Outcome(row.outcome),
            _observation(row),
            row.message,
        )
        for row in connection.execute(query.order_by(trials.c.id))
    ]


def release_outdated(connection: Connection, job: str, version: int) -> bool:
    """Makes a job give up its trials of an earlier template version, and the time they took. Says if it had any."""
    outdated = trials.update().where(trials.c.job == job, trials.c.version != version)
    if released := connection.execute(outdated.values(job=None)).rowcount:
        connection.execute(jobs.update().where(jobs.c.id == job).values(spent_s=0.0))
    return bool(released)


def of_default(problem: Problem) -> list[ColumnElement[bool]]:
    """Returns the SQL conditions that select the default schedule's trials."""
    digest = default_digest(problem)
    return [trials.c.problem == problem.key, trials.c.schedule == digest, trials.c.set_aside.is_(None)]


def _drop_disputed(connection: Connection, job: str, problem: Problem) -> None:
    """If the default was once judged wrong, all that was judged then had another reference."""
    query = select(trials.c.device, trials.c.finished_unix_s).where(
        *of_default(problem), trials.c.outcome == Outcome.WRONG_RESULT, trials.c.job.is_distinct_from(job)
    )
    if (wrong := connection.execute(query.order_by(trials.c.id).limit(1)).first()) is None:
        return
    _set_aside_before(connection, job, problem, f"the default of job {job} had been judged wrong")
    for row in connection.execute(select(entries).where(entries.c.problem == problem.key)).all():
        if not Scope.of(row).outlives_dispute(problem):
            entry_history.withdraw(connection, row, wrong.device or "", wrong.finished_unix_s or 0)


def supersede(connection: Connection, job: str, problem: Problem) -> None:
    """Sets aside the problem's trials from before the job."""
    _set_aside_before(connection, job, problem, SUPERSEDED.format(job))


def reinstate(connection: Connection, job: str, key: str) -> None:
    """Undoes `supersede`."""
    superseded = trials.c.problem == key, trials.c.set_aside == SUPERSEDED.format(job)
    connection.execute(trials.update().where(*superseded).values(set_aside=None))


def _set_aside_before(connection: Connection, job: str, problem: Problem, why: str) -> None:
    earlier = func.coalesce(trials.c.finished_unix_s, 0) < require(connection, job).stamp
    others = trials.c.job.is_distinct_from(job), trials.c.origin.is_distinct_from(Origin.IMPORTED.value)
    update = trials.update().where(trials.c.problem == problem.key, earlier, *others, trials.c.set_aside.is_(None))
    connection.execute(update.values(set_aside=why))


def add(
    connection: Connection, built: Sequence[tuple[Schedule, Build | None]], job: str, problem: Problem
) -> list[int]:
    """Adds trials to a job, and returns their ids."""
    own = {"job": job, "problem": problem.key, "origin": problem.target.origin.value}
    rows = [
        {
            **own,
            "schedule": schedule.digest,
            "template": schedule.template,
            "version": schedule.version,
            "config": dict(schedule.config),
            "binary": build.binary.identity if build else None,
            "resources": dict(build.resources) if build and build.resources else None,
        }
        for schedule, build in built
    ]
    connection.execute(_ADD, rows)
    return list(reversed(connection.scalars(_NEWEST, {"count": len(rows)}).all()))  # There is one writer.


def add_unbuilt(connection: Connection, job: str, problem: Problem, schedule: Schedule, failure: Measurement) -> None:
    (trial,) = add(connection, [(schedule, None)], job, problem)
    record(connection, [Results(None, None, {trial: failure})])


def record(connection: Connection, events: Sequence[Leased | Results]) -> list[list[int]]:
    """Stores leases, and the results of those trials that have none yet and that their lease holds. Says which."""
    leased = [{"trial": trial, "lease": one.token} for one in events if isinstance(one, Leased) for trial in one.trials]
    if leased:
        connection.execute(_UPDATE, leased)
    reported = [trial for one in events if isinstance(one, Results) for trial in one.by_trial]
    holders = {row.id: row.lease for row in connection.execute(_HOLDERS, {"trials": reported})} if reported else {}
    stored: list[list[int]] = [[] for _ in events]
    rows, now = [], stamp(connection) if holders else 0
    for own, one in zip(stored, events, strict=True):
        if isinstance(one, Results):
            for trial, result in one.by_trial.items():
                if trial in holders and one.token in (None, holders[trial]):
                    del holders[trial]
                    own.append(trial)
                    rows.append({"trial": trial, "device": one.device, "finished_unix_s": now, **_columns(result)})
    if rows:
        connection.execute(_UPDATE, rows)
    return stored


def _columns(result: Measurement) -> dict[str, Any]:
    return {
        "lease": None,
        "outcome": result.outcome.value,
        "message": result.message,
        "latency_us": result.latency_us,
        "samples_us": result.samples_us,
        "yardstick_us": result.baseline_us,
        "by_size": [one.to_data() for one in result.by_size] or None,
    }


def page(connection: Connection, job: str, after: int | None, size: int) -> list[tuple[int, TrialInfo]]:
    timing = reported_timing(connection, require(connection, job).problem)
    query = select(trials).where(trials.c.job == job, ~_PENDING, trials.c.id > (after or 0))
    return [
        (
            row.id,
            TrialInfo(
                config=row.config,
                outcome=row.outcome,
                latency_us=row.latency_us,
                origin=row.origin,
                device=row.device,
                message=f"set aside: {row.set_aside}" if row.set_aside else row.message,
                samples_us=tuple(row.samples_us),
                timing=timing,
            ),
        )
        for row in connection.execute(query.order_by(trials.c.id).limit(size))
    ]


def _observation(row: Any) -> Observation:
    return Observation(row.config, row.latency_us, row.yardstick_us, row.resources, read_by_size(row.by_size))
