"""Which old trials and jobs may go. Reads choose a batch, and a short write deletes it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, and_, exists, func, or_, select

from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.schedule import Schedule
from tunefarm.core.sharing import ImportState
from tunefarm.kernels.backends import outdated
from tunefarm.search.pool import HINTS_FROM_EACH, TemplateId
from tunefarm_tracker.store.queries import pool
from tunefarm_tracker.store.schema import (
    UNFINISHED,
    entries,
    entry_history,
    imported_schedules,
    jobs,
    models,
    problems,
    trials,
)
from tunefarm_tracker.store.tables.trials import USABLE

BATCH = 500

_BEING_TUNED = select(jobs.c.problem).where(UNFINISHED, jobs.c.problem.is_not(None)).correlate(None)
# Such a job's message says why its schedule was not verified.
_VERIFYING = select(imported_schedules.c.job).where(
    imported_schedules.c.state == ImportState.VERIFYING, imported_schedules.c.job.is_not(None)
)


@dataclass
class TrialBatch:
    unneeded: list[int] = field(default_factory=list)
    outliving: list[int] = field(default_factory=list)
    """These stay, though their jobs go."""
    last: int | None = None
    """The next batch starts after this id. It is None at the end."""


class Retention:
    """It remembers what it has found to be needed, so use it for one call only."""

    def __init__(self, before_unix_s: float) -> None:
        self._before_unix_s = before_unix_s
        self._old_job = and_(
            ~UNFINISHED,
            func.coalesce(jobs.c.changed_unix_s, jobs.c.created_unix_s) < before_unix_s,
            or_(jobs.c.problem.is_(None), jobs.c.problem.not_in(_BEING_TUNED)),
            jobs.c.id.not_in(_VERIFYING),
        )
        self._pooled: dict[TemplateId, set[int]] = {}
        self._of_problem: dict[tuple[str, int], set[int]] = {}

    def old_trials(self, connection: Connection, after: int) -> TrialBatch:
        """A trial is as old as its job's end. An imported one is as old as the last import for its problem."""
        ids = connection.scalars(
            select(trials.c.id).where(trials.c.id > after).order_by(trials.c.id).limit(BATCH)
        ).all()
        jobless = and_(
            trials.c.job.is_(None),
            func.coalesce(trials.c.finished_unix_s, problems.c.used_unix_s) < self._before_unix_s,
            trials.c.problem.not_in(_BEING_TUNED),
        )
        query = select(trials.c.id, trials.c.job, trials.c.problem, trials.c.version, problems.c.family).select_from(
            trials.join(problems).outerjoin(jobs, jobs.c.id == trials.c.job)
        )
        within = trials.c.id > after, trials.c.id <= max(ids, default=after)
        # Ids go on from the highest after a restore, and a model knows new trials by theirs.
        marks = set(connection.scalars(select(models.c.last_trial)))
        batch = TrialBatch(last=ids[-1] if len(ids) == BATCH else None)
        for row in connection.execute(query.where(*within, self._old_job | jobless)).all():
            if not (row.id in marks or self._is_needed(connection, row)):
                batch.unneeded.append(row.id)
            elif row.job:
                batch.outliving.append(row.id)
        return batch

    def old_jobs(self, connection: Connection, after: int) -> tuple[list[int], int | None]:
        """Returns the numbers of a batch's old jobs, and the number that the next starts after, or None at the end."""
        page = select(jobs.c.number, self._old_job).where(jobs.c.number > after).order_by(jobs.c.number).limit(BATCH)
        rows = connection.execute(page).all()
        return [number for number, old in rows if old], rows[-1].number if len(rows) == BATCH else None

    def _is_needed(self, connection: Connection, trial: Any) -> bool:
        if (own := (trial.problem, trial.version)) not in self._of_problem:
            self._of_problem[own] = _needed_of(connection, *own)
        if (template := TemplateId(trial.family or "", trial.version)) not in self._pooled:
            samples = [] if outdated(*template) else pool.sample(connection, template)
            self._pooled[template] = {row[0] for sample in samples for row in sample.rows}
        return trial.id in self._of_problem[own] or trial.id in self._pooled[template]


def _needed_of(connection: Connection, key: str, version: int) -> set[int]:
    """Returns a problem's trials that start other searches, and those that its entries rest on."""
    own = select(trials.c.id).where(trials.c.problem == key, trials.c.version == version)
    spec = connection.execute(select(problems.c.workload).where(problems.c.key == key)).scalar_one()
    if workload_from_spec(spec).judged_by_default:  # Any of them may be the next job's default, and so its reference.
        return set(connection.scalars(own.where(USABLE)))
    earlier = connection.scalars(select(entry_history.c.entry).where(entry_history.c.problem == key))
    rows = [*connection.execute(select(entries).where(entries.c.problem == key)).mappings(), *filter(None, earlier)]
    cached = [Schedule(row["template"], row["version"], row["config"]).digest for row in rows]
    queries = pool.fastest_trials(own, HINTS_FROM_EACH), own.where(trials.c.schedule.in_(cached), USABLE)
    return {trial for query in queries for trial in connection.scalars(query)}


def delete_trials(connection: Connection, batch: TrialBatch) -> int:
    idle = trials.c.problem.not_in(_BEING_TUNED)
    connection.execute(trials.update().where(trials.c.id.in_(batch.outliving), idle).values(job=None))
    return connection.execute(trials.delete().where(trials.c.id.in_(batch.unneeded), idle)).rowcount


def delete_jobs(connection: Connection, numbers: Collection[int]) -> int:
    """One that has only just come of age still has its trials, and stays until the next time."""
    emptied = ~exists().where(trials.c.job == jobs.c.id)
    return connection.execute(jobs.delete().where(jobs.c.number.in_(numbers), emptied)).rowcount
