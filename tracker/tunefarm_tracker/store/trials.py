"""Trials. A row is made when a candidate is built, gets a token when it is leased, and gets its result once."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, exists, or_, select

from tunefarm.core.reports import TrialInfo
from tunefarm.core.schedule import Build, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Observation, Outcome
from tunefarm_tracker.store.jobs import require
from tunefarm_tracker.store.schema import jobs, trials

_PENDING = trials.c.outcome.is_(None)
# A lost trial says nothing of its schedule. Nor does a failure in a job that failed, where the compiler or the
# time limit was likelier at fault. Later jobs may try such schedules again, and the model never sees them.
TELLING = or_(
    trials.c.outcome == Outcome.OK,
    (trials.c.outcome != Outcome.LOST) & ~exists().where(jobs.c.id == trials.c.job, jobs.c.state == "failed"),
)


@dataclass(frozen=True)
class PastTrial:
    job: str | None
    schedule: Schedule
    binary: str | None
    outcome: Outcome
    observation: Observation
    message: str


def reopen(connection: Connection, job: str, problem: Problem) -> list[PastTrial]:
    """Drops the problem's unfinished trials, and returns those that the job should know of."""
    connection.execute(trials.delete().where(trials.c.problem == problem.key, _PENDING))
    query = select(trials).where(trials.c.problem == problem.key, or_(trials.c.job == job, TELLING))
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


def add(connection: Connection, job: str, problem: Problem, schedule: Schedule, build: Build | None) -> int:
    values: dict[str, object] = {
        "template": schedule.template,
        "version": schedule.version,
        "config": dict(schedule.config),
    }
    built = {"binary": build.binary.digest, "resources": dict(build.resources) or None} if build else {}
    values["origin"] = problem.target.origin
    insert = trials.insert().values(job=job, problem=problem.key, schedule=schedule.digest, **built, **values)
    return int(connection.execute(insert.returning(trials.c.id)).scalar_one())


def add_unbuilt(connection: Connection, job: str, problem: Problem, schedule: Schedule, failure: Measurement) -> None:
    record(connection, None, None, {add(connection, job, problem, schedule, None): failure})


def lease(connection: Connection, token: str, ids: Collection[int]) -> None:
    connection.execute(trials.update().where(trials.c.id.in_(ids), _PENDING).values(lease=token))


def record(connection: Connection, token: str | None, device: str | None, results: Mapping[int, Measurement]) -> int:
    """Stores results for those trials that this lease holds and that have none yet, and says how many those were."""
    stored = 0
    for trial, result in results.items():
        update = trials.update().where(trials.c.id == trial, trials.c.lease == token, _PENDING)
        timing = {
            "latency_us": result.latency_us,
            "samples_us": list(result.samples_us),
            "yardstick_us": result.yardstick_us,
        }
        values = update.values(outcome=result.outcome, message=result.message, device=device, lease=None, **timing)
        stored += connection.execute(values).rowcount
    return stored


def page(connection: Connection, job: str, after: int | None, size: int) -> list[tuple[int, TrialInfo]]:
    require(connection, job)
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
                message=row.message,
                samples_us=tuple(row.samples_us),
            ),
        )
        for row in connection.execute(query.order_by(trials.c.id).limit(size))
    ]


def _observation(row: Any) -> Observation:
    return Observation(row.config, row.latency_us, row.yardstick_us, row.resources)
