"""The table of jobs."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Row, func, select

from tunefarm.core.budget import Budget
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.reports import JobInfo, RangeInfo, ScheduleInfo
from tunefarm.core.target import Problem
from tunefarm.core.trial import Origin
from tunefarm.core.workload import Workload
from tunefarm_tracker.fleet.shares import Claim
from tunefarm_tracker.store.problems import reported_timing, save_problem
from tunefarm_tracker.store.schema import jobs, problems, trials

MAX_UNFINISHED = 1000
"""Each submitter may have this many unfinished jobs."""
_OPEN = jobs.c.state.in_(("queued", "running"))


@dataclass(frozen=True)
class JobSpec:
    """What a job is to do."""

    id: str
    workload: Workload
    target: str
    budget: Budget
    submitter: str
    precedence: int = 0
    spent_s: float = 0.0
    timing: str = ""
    """A job that has settled on a timing method keeps it, so that all its trials compare."""

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.submitter, self.budget.priority, self.precedence)


def create(connection: Connection, request_id: str, spec: JobSpec) -> str:
    """Stores a job and returns its id, which is an earlier job's if the request is a repeat."""
    if earlier := find_request(connection, request_id):
        return earlier
    unfinished = select(func.count()).where(_OPEN, jobs.c.submitter == spec.submitter)
    if connection.execute(unfinished).scalar_one() >= MAX_UNFINISHED:
        raise TunefarmError(
            f"{spec.submitter} has {MAX_UNFINISHED:,} unfinished jobs, which is the limit; wait, or cancel some"
        )
    budget = {name: value for name, value in asdict(spec.budget).items() if value is not None}
    asked = {"request_id": request_id, "workload": spec.workload.to_spec(), "target": spec.target, "budget": budget}
    fresh = {"state": "queued", "message": "", "spent_s": 0.0, "created_unix_s": time.time()}
    connection.execute(
        jobs.insert().values(id=spec.id, submitter=spec.submitter, precedence=spec.precedence, **asked, **fresh)
    )
    return spec.id


def find_request(connection: Connection, request_id: str) -> str | None:
    found: str | None = connection.scalar(select(jobs.c.id).where(jobs.c.request_id == request_id))
    return found


def unfinished(connection: Connection) -> list[str]:
    return list(connection.scalars(select(jobs.c.id).where(_OPEN).order_by(jobs.c.number)))


def spec_of(connection: Connection, job: str) -> JobSpec | None:
    """Returns a job's spec, or None once the job has ended."""
    query = select(jobs, problems.c.timing).outerjoin(problems).where(jobs.c.id == job, _OPEN)
    row = connection.execute(query).first()
    return (
        None
        if row is None
        else JobSpec(
            row.id,
            workload_from_spec(row.workload),
            row.target,
            Budget(**row.budget),
            row.submitter,
            row.precedence,
            row.spent_s,
            row.timing or "",
        )
    )


def settle_on(connection: Connection, job: str, problem: Problem, template: str) -> None:
    save_problem(connection, problem, template)
    update(connection, job, problem=problem.key, target=problem.target.name)


def update(connection: Connection, /, job: str, **values: object) -> bool:
    """Updates a job, and says whether it changed. One that has ended never does."""
    return bool(connection.execute(jobs.update().where(jobs.c.id == job, _OPEN).values(**values)).rowcount)


def finish(connection: Connection, job: str, best: ScheduleInfo, message: str) -> bool:
    return update(connection, job, state="done", best=asdict(best), message=message)


def require(connection: Connection, job: str) -> Row[Any]:
    row = connection.execute(select(jobs).where(jobs.c.id == job)).first() if job.isprintable() else None
    if row is None:
        raise InputError(f"there is no job {job[:80]!r}; `tunefarm jobs` lists them")
    return row


def describe(connection: Connection, job: str) -> JobInfo:
    return _describe(connection, require(connection, job))


def page(connection: Connection, before: int | None, size: int) -> list[tuple[int, JobInfo]]:
    query = select(jobs).order_by(jobs.c.number.desc()).limit(size)
    rows = connection.execute(query if before is None else query.where(jobs.c.number < before)).all()
    return [(row.number, _describe(connection, row)) for row in rows]


def _describe(connection: Connection, row: Row[Any]) -> JobInfo:
    workload, budget = workload_from_spec(row.workload), Budget(**row.budget)
    counts = select(trials.c.outcome, func.count()).where(trials.c.job == row.id, trials.c.outcome.is_not(None))
    return JobInfo(
        job=row.id,
        state=row.state,
        outcomes={tally[0]: tally[1] for tally in connection.execute(counts.group_by(trials.c.outcome))},
        best=_winner(connection, row) if row.best else _fastest_trial(connection, row, workload),
        message=row.message,
        workload=str(workload),
        target=row.target or None,
        trials=budget.trials,
        seconds=budget.seconds,
        spent_s=row.spent_s,
        created_unix_s=row.created_unix_s,
        submitter=row.submitter,
        priority=budget.priority,
        kernel=getattr(workload, "kernel", str(workload).split()[0]),
        sizes=workload.extents,
    )


def _winner(connection: Connection, job: Row[Any]) -> ScheduleInfo:
    """A winner that an older release stored does not name its timing method."""
    timing = job.best["timing"] if "timing" in job.best else reported_timing(connection, job.problem)
    return ScheduleInfo(**{**job.best, "timing": timing, "range": RangeInfo.from_data(job.best.get("range"))})


def _fastest_trial(connection: Connection, job: Row[Any], workload: Workload) -> ScheduleInfo | None:
    timed = select(trials).where(trials.c.job == job.id, trials.c.outcome == "ok", trials.c.set_aside.is_(None))
    trial = connection.execute(timed.order_by(trials.c.latency_us).limit(1)).first()
    if trial is None:
        return None
    return ScheduleInfo(
        match="exact",
        verified=trial.origin == Origin.MEASURED,
        latency_us=trial.latency_us,
        origin=trial.origin,
        template=trial.template,
        config=trial.config,
        workload=str(workload),
        target=job.target,
        gflops=None if workload.ranges else workload.flops / trial.latency_us / 1e3 or None,
        timing=reported_timing(connection, trial.problem),
        conditions=trial.message or None,
    )
