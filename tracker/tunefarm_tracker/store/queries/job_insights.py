"""What the web pages show of a job beside its description. Every read is bounded, however many trials it has."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, select

from tunefarm.core.reports import JobInfo
from tunefarm.core.schedule import Config
from tunefarm.core.target import Problem
from tunefarm.core.trial import Outcome, on_scale
from tunefarm_tracker.store.schema import TRUSTED, jobs, problems, targets, trials
from tunefarm_tracker.store.tables.problems import WITH_TARGETS, read_problem

_MAX_FAILURES = 250


class TimedTrial(NamedTuple):
    ended_s: float
    """This counts from the job's submission."""
    latency_us: float
    id: int


@dataclass(frozen=True)
class JobTimes:
    """A job's trials on one scale: each is its ratio to the default that was timed beside it, times `default_us`."""

    trials: Sequence[TimedTrial]
    default_us: float | None
    """This is the default's time in the final round, and until then its median beside the trials."""
    ended_s: float
    """This says when the job last changed, counted from its submission."""
    set_aside: Sequence[str]
    """These are the reasons for which trials were set aside."""
    verifies: bool


def times(connection: Connection, info: JobInfo, limit: int) -> JobTimes:
    """Reads a job's earliest trials, up to the limit, and a quarter as many of its fastest."""
    columns = (jobs.c[name] for name in ("stamp", "created_unix_s", "changed_unix_s", "verifies"))
    job = connection.execute(select(*columns).where(jobs.c.id == info.job)).one()
    columns = (trials.c[name] for name in ("id", "finished_unix_s", "latency_us", "yardstick_us", "set_aside"))
    query = select(*columns, TRUSTED.label("trusted")).where(trials.c.job == info.job)
    rows = set(connection.execute(query.order_by(trials.c.id).limit(limit)) if info.outcomes else ())
    if len(rows) == limit:
        fastest = query.where(trials.c.outcome == Outcome.OK).order_by(trials.c.latency_us)
        rows.update(connection.execute(fastest.limit(limit // 4)))
    timed = [row for row in rows if row.latency_us and row.trusted]
    baselines_us = [row.yardstick_us for row in timed if row.yardstick_us]
    final_us = info.best.default_latency_us if info.best else None
    default_us = (final_us or statistics.median(baselines_us)) if baselines_us else None
    # Stamps run ahead of a wall clock that has stepped back, so a trial's is compared with the job's own.
    found = [
        TimedTrial(
            max(0, (row.finished_unix_s or 0) - job.stamp),
            on_scale(row.latency_us, row.yardstick_us, default_us),
            row.id,
        )
        for row in timed
    ]
    ended_s = (job.changed_unix_s or job.created_unix_s) - job.created_unix_s
    return JobTimes(sorted(found), default_us, ended_s, sorted({row.set_aside for row in rows} - {None}), job.verifies)


def config_of(connection: Connection, trial: int) -> Config | None:
    config: Config | None = connection.scalar(select(trials.c.config).where(trials.c.id == trial))
    return config


def baselines(connection: Connection, ids: Collection[int]) -> dict[int, float | None]:
    query = select(trials.c.id, trials.c.yardstick_us).where(trials.c.id.in_(list(ids)))
    return {row.id: row.yardstick_us for row in connection.execute(query)}


def failures(connection: Connection, job: str, outcome: str) -> list[tuple[str, str]]:
    query = select(trials.c.message).where(trials.c.job == job, trials.c.outcome == outcome).limit(_MAX_FAILURES)
    return [(outcome, message or "") for message in connection.scalars(query)]


def problem_of(connection: Connection, job: str) -> Problem | None:
    """Returns a job's problem, with its own lists of values, or None until it has a target."""
    query = select(jobs.c.workload, problems.c.timing, targets.c.spec).select_from(WITH_TARGETS.join(jobs))
    row = connection.execute(query.where(jobs.c.id == job)).first()
    return read_problem(row) if row else None
