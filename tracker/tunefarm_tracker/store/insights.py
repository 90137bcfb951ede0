"""Bounded reads for explanations and for the web pages. None grows slow as trials pile up."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from tunefarm.core.schedule import Resources, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Observation, Outcome, drift_corrected
from tunefarm_tracker.store.problems import WITH_TARGETS, read_problem
from tunefarm_tracker.store.schema import jobs, problems, targets, trials

MAX_READ = 1000


@dataclass(frozen=True)
class History:
    trials: int
    timed: Sequence[Observation]
    failures: Sequence[tuple[str, str]]
    resources: Resources | None


def history(connection: Connection, problem: Problem, schedule: Schedule) -> History:
    """Summarises a problem's trials, from a sample if there are very many. The resources are the schedule's."""
    own = trials.c.problem == problem.key
    columns = (trials.c[name] for name in ("config", "version", "outcome", "message", "latency_us", "yardstick_us"))
    query = select(*columns).where(own, trials.c.outcome.is_not(None), trials.c.set_aside.is_(None))
    rows = connection.execute(query.order_by(trials.c.schedule).limit(MAX_READ)).all()
    built = select(trials.c.resources).where(own, trials.c.schedule == schedule.digest, trials.c.resources.is_not(None))
    return History(
        len(rows) if len(rows) < MAX_READ else connection.execute(select(func.count()).where(own)).scalar_one(),
        [
            Observation(row.config, row.latency_us, row.yardstick_us)
            for row in rows
            if row.latency_us and row.version == schedule.version
        ],
        [(row.outcome, row.message or "") for row in rows if not row.latency_us],
        connection.scalar(built.limit(1)),
    )


def job_failures(connection: Connection, job: str, outcome: str) -> list[tuple[str, str]]:
    query = select(trials.c.message).where(trials.c.job == job, trials.c.outcome == outcome).limit(MAX_READ // 4)
    return [(outcome, message or "") for message in connection.scalars(query)]


def job_times(connection: Connection, job: str, limit: int) -> list[tuple[float, float]]:
    """Returns when a job's earliest and fastest trials ended, with their drift-corrected times."""
    columns = trials.c.id, trials.c.finished_unix_s, trials.c.latency_us, trials.c.yardstick_us
    query = select(*columns).where(trials.c.job == job, trials.c.set_aside.is_(None))
    earliest = query.order_by(trials.c.id).limit(limit)
    fastest = query.where(trials.c.outcome == Outcome.OK).order_by(trials.c.latency_us).limit(limit // 4)
    rows = [row for row in {*connection.execute(earliest), *connection.execute(fastest)} if row.latency_us]
    timed = drift_corrected([Observation({}, row.latency_us, row.yardstick_us) for row in rows])
    # Stamps run ahead of a wall clock that has stepped back.
    ahead_s = connection.scalar(select(jobs.c.stamp - jobs.c.created_unix_s).where(jobs.c.id == job)) or 0
    moments = [(row.finished_unix_s or 0) - ahead_s for row in rows]
    return sorted(zip(moments, (one.latency_us or 0 for one in timed), strict=True))


def job_problem(connection: Connection, job: str) -> Problem | None:
    """Returns a job's problem, with its own lists of values, or None until it has a target."""
    query = select(jobs.c.workload, problems.c.timing, targets.c.spec).select_from(WITH_TARGETS.join(jobs))
    row = connection.execute(query.where(jobs.c.id == job)).first()
    return read_problem(row) if row else None
