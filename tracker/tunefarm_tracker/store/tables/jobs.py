"""The table of jobs."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, select

from tunefarm.core.budget import Budget
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.reports import JobInfo, RangeInfo, ScheduleInfo
from tunefarm.core.target import Problem
from tunefarm.core.trial import Origin
from tunefarm.core.workload import Workload
from tunefarm_tracker.fleet.shares import Claim
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.schema import TRUSTED, UNFINISHED, jobs, problems, trials
from tunefarm_tracker.store.tables.problems import reported_timing, save_problem

MAX_UNFINISHED = 1000
"""Each submitter may have this many unfinished jobs."""
_TALLY = (
    select(trials.c.job, trials.c.outcome, func.count())
    .where(trials.c.job.in_(bindparam("jobs", expanding=True)), trials.c.outcome.is_not(None))
    .group_by(trials.c.job, trials.c.outcome)
)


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
    verifies: bool = False
    """Such a job has no search, and only verifies the problem's imported schedules."""

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.submitter, self.budget.priority, self.precedence)


def create(connection: Connection, specs: Mapping[str, JobSpec]) -> dict[str, str]:
    """Stores one submitter's jobs by their request ids, all or none. A repeated request gives the earlier job's id."""
    earlier = find_requests(connection, specs)
    if new := {request: spec for request, spec in specs.items() if request not in earlier}:
        if not (first := next(iter(new.values()))).verifies:
            _check_room(connection, first.submitter, len(new))
        fresh = {"state": "queued", "message": "", "spent_s": 0.0, "created_unix_s": time.time()}
        fresh["stamp"] = stamp(connection)
        connection.execute(jobs.insert(), [{"request_id": one, **_row(spec), **fresh} for one, spec in new.items()])
    return {request: earlier.get(request, spec.id) for request, spec in specs.items()}


def _check_room(connection: Connection, submitter: str, more: int) -> None:
    own = select(func.count()).where(UNFINISHED, jobs.c.submitter == submitter, ~jobs.c.verifies)
    if (count := connection.execute(own).scalar_one()) + more > MAX_UNFINISHED:
        if more == 1:
            raise TunefarmError(
                f"{submitter} has {MAX_UNFINISHED:,} unfinished jobs, which is the limit; wait, or cancel some"
            )
        raise TunefarmError(
            f"{submitter} may have {MAX_UNFINISHED:,} unfinished jobs, and has {count:,}, so none of these {more:,} "
            "was submitted; submit fewer, or use `tunefarm tune`, which takes any number"
        )


def _row(spec: JobSpec) -> dict[str, Any]:
    return {
        "id": spec.id,
        "workload": spec.workload.to_spec(),
        "target": spec.target,
        "budget": {name: value for name, value in asdict(spec.budget).items() if value != getattr(Budget(), name)},
        "submitter": spec.submitter,
        "precedence": spec.precedence,
        "verifies": spec.verifies,
    }


def find_requests(connection: Connection, request_ids: Collection[str]) -> dict[str, str]:
    query = select(jobs.c.request_id, jobs.c.id).where(jobs.c.request_id.in_(list(request_ids)))
    return {row.request_id: row.id for row in connection.execute(query)}


def cancel(connection: Connection, ids: Collection[str] | None = None, submitter: str | None = None) -> list[str]:
    """Cancels those unfinished jobs that have one of the ids and the submitter, where given, and says which."""
    chosen: list[ColumnElement[bool]] = [UNFINISHED]
    chosen += [] if ids is None else [jobs.c.id.in_(list(ids))]
    chosen += [] if submitter is None else [jobs.c.submitter == submitter]
    found = list(connection.scalars(select(jobs.c.id).where(*chosen).order_by(jobs.c.number)))
    connection.execute(jobs.update().where(*chosen).values(state="cancelled", message="its finished trials are kept"))
    return found


def unfinished(connection: Connection) -> list[str]:
    return list(connection.scalars(select(jobs.c.id).where(UNFINISHED).order_by(jobs.c.number)))


def spec_of(connection: Connection, job: str) -> JobSpec | None:
    """Returns a job's spec, or None once the job has ended."""
    query = select(jobs, problems.c.timing).outerjoin(problems).where(jobs.c.id == job, UNFINISHED)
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
            row.verifies,
        )
    )


def settle_on(connection: Connection, job: str, problem: Problem, template: str | None) -> None:
    save_problem(connection, problem, template)
    update(connection, job, problem=problem.key, target=problem.target.name)


def update(connection: Connection, /, job: str, **values: object) -> bool:
    """Updates a job, and says whether it changed. One that has ended never does."""
    return bool(connection.execute(jobs.update().where(jobs.c.id == job, UNFINISHED).values(**values)).rowcount)


def finish(connection: Connection, job: str, best: ScheduleInfo, message: str) -> bool:
    return update(connection, job, state="done", best=asdict(best), message=message)


def require(connection: Connection, job: str) -> Row[Any]:
    row = connection.execute(select(jobs).where(jobs.c.id == job)).first() if job.isprintable() else None
    if row is None:
        raise InputError(f"there is no job {job[:80]!r}; `tunefarm jobs` lists them")
    return row


def describe(connection: Connection, job: str) -> JobInfo:
    return _describe(connection, [require(connection, job)])[0]


def describe_all(connection: Connection, ids: Collection[str]) -> dict[str, JobInfo]:
    rows = connection.execute(select(jobs).where(jobs.c.id.in_(list(ids)))).all()
    return {row.id: info for row, info in zip(rows, _describe(connection, rows), strict=True)}


def page(connection: Connection, before: int | None, size: int) -> list[tuple[int, JobInfo]]:
    query = select(jobs).order_by(jobs.c.number.desc()).limit(size)
    rows = connection.execute(query if before is None else query.where(jobs.c.number < before)).all()
    return [(row.number, info) for row, info in zip(rows, _describe(connection, rows), strict=True)]


def _describe(connection: Connection, rows: Sequence[Row[Any]]) -> list[JobInfo]:
    outcomes: dict[str, dict[str, int]] = {row.id: {} for row in rows}
    if begun := [row.id for row in rows if row.problem]:
        for job, outcome, count in connection.execute(_TALLY, {"jobs": begun}):
            outcomes[job][outcome] = count
    return [_info(connection, row, outcomes[row.id]) for row in rows]


def _info(connection: Connection, row: Row[Any], outcomes: dict[str, int]) -> JobInfo:
    workload, budget = workload_from_spec(row.workload), Budget(**row.budget)
    best = _winner(connection, row) if row.best else None
    return JobInfo(
        job=row.id,
        state=row.state,
        outcomes=outcomes,
        best=best or (_fastest_trial(connection, row, workload) if outcomes else None),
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
    timed = select(trials).where(trials.c.job == job.id, trials.c.outcome == "ok", TRUSTED)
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
