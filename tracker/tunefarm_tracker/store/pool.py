"""A template's trials from all jobs and imports. Every read is bounded, however many are stored."""

import operator
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Text, cast, func, select

from tunefarm.core.dispatch import look_up
from tunefarm.core.recording import Recording, TemplateRecording
from tunefarm.core.schedule import Config
from tunefarm.core.target import Problem
from tunefarm.core.trial import Origin
from tunefarm.kernels.backends import space_for
from tunefarm.search import pool
from tunefarm.search.pool import RawSample, TemplateId
from tunefarm_tracker.store.entries import find
from tunefarm_tracker.store.problems import PROBLEM_COLUMNS, WITH_TARGETS, read_problem, save_problem
from tunefarm_tracker.store.schema import entries, problems, trials
from tunefarm_tracker.store.trials import USABLE

_MAX_NEIGHBOURS_SEEN = 2000
_ROWS_AT_ONCE = 5000
_COLUMNS = (
    *(trials.c.id, trials.c.schedule, cast(trials.c.config, Text)),
    *(trials.c.latency_us, trials.c.yardstick_us, cast(trials.c.resources, Text), cast(trials.c.by_size, Text)),
)


def templates(connection: Connection) -> dict[str, Problem]:
    """Returns each template that has trials, with one of its problems."""
    firsts = select(func.min(problems.c.key)).where(problems.c.family.is_not(None)).group_by(problems.c.family)
    query = select(problems.c.family, *PROBLEM_COLUMNS).select_from(WITH_TARGETS).where(problems.c.key.in_(firsts))
    return {row.family: read_problem(row) for row in connection.execute(query.order_by(problems.c.family))}


def sample(connection: Connection, template: TemplateId) -> list[RawSample]:
    """Samples a template's trials, from the problems that were used last."""
    latest = _latest_problems(connection, template.name, pool.MAX_PROBLEMS)
    half, samples = pool.half_share(sum(pool.SIZES_OF_A_RANGE if one.workload.ranges else 1 for one in latest)), []
    for problem in latest:
        query = select(*_COLUMNS).where(trials.c.problem == problem.key, trials.c.version == template.version)
        rows = {row.id: tuple(row) for row in connection.execute(_fastest(query, half))}
        others = connection.execute(query.where(USABLE).order_by(trials.c.schedule).limit(2 * half)).all()
        rows.update([(row.id, tuple(row)) for row in others if row.id not in rows][:half])
        if rows:
            samples.append(RawSample(problem, list(rows.values())))
    return samples


def has_trials_after(connection: Connection, template: TemplateId, number: int) -> bool:
    query = select(trials.c.id).where(trials.c.id > number, trials.c.template == template.name, USABLE)
    return connection.scalar(query.where(trials.c.version == template.version).limit(1)) is not None


def hints(connection: Connection, problem: Problem, template: TemplateId, own: bool = False) -> list[Config]:
    """Returns the nearest problems' best schedules. A cached one is surer than a single trial, so it comes first.

    With `own`, the problem counts as its own nearest.
    """
    latest = _latest_problems(connection, template.name, _MAX_NEIGHBOURS_SEEN)
    fastest = []
    for near in [*([problem] if own else []), *pool.nearest(problem, latest)]:
        if near.workload.ranges:
            fastest.append(_variants_near(connection, near, problem, template.version))
            continue
        cached, tried = (
            select(table.c.config).where(table.c.problem == near.key, table.c.version == template.version)
            for table in (entries, trials)
        )
        fastest.append([*connection.scalars(cached), *connection.scalars(_fastest(tried, pool.HINTS_FROM_EACH))])
    return pool.interleave(fastest)


def _variants_near(connection: Connection, ranged: Problem, problem: Problem, version: int) -> list[Config]:
    """Returns a tuned range's variants, first that of its size that is nearest to the problem's."""
    entry = find(connection, ranged)
    if not (entry and entry.schedule.version == version and (whole := entry.describe().range)):
        return []
    variant = look_up(whole.table, pool.nearest_sizes(ranged.workload.simplified(), problem.workload)) or 0
    return [whole.variants[variant], *whole.variants[:variant], *whole.variants[variant + 1 :]]


def import_rows(problem: Problem, recording: Recording | TemplateRecording) -> list[dict[str, Any]]:
    """Returns a recording's rows in the order of the index on schedules, so a store fills that page by page."""
    schedule = space_for(problem).schedule
    rows = [
        {
            "problem": problem.key,
            "schedule": (one := schedule(row.config)).digest,
            "template": one.template,
            "version": one.version,
            "config": row.config,
            "outcome": row.result.outcome.value,
            "latency_us": row.result.latency_us,
            "origin": Origin.IMPORTED.value,
        }
        for row in recording.rows
    ]
    return sorted(rows, key=operator.itemgetter("schedule"))


def add_imports(connection: Connection, imports: Sequence[tuple[Problem, Sequence[dict[str, Any]]]]) -> int:
    """Stores imported trials, and returns how many were new."""
    added = 0
    for problem, rows in imports:
        known = set(connection.scalars(select(trials.c.schedule).where(trials.c.problem == problem.key)))
        if new := [row for row in rows if row["schedule"] not in known]:
            save_problem(connection, problem, rows[0]["template"])
        for start in range(0, len(new), _ROWS_AT_ONCE):
            connection.execute(trials.insert(), new[start : start + _ROWS_AT_ONCE])
        added += len(new)
    return added


def _fastest(query: Any, count: int) -> Any:
    return (
        query.where(trials.c.latency_us.is_not(None), trials.c.set_aside.is_(None))
        .order_by(trials.c.latency_us)
        .limit(count)
    )


def _latest_problems(connection: Connection, template: str, limit: int) -> list[Problem]:
    query = select(*PROBLEM_COLUMNS).select_from(WITH_TARGETS).where(problems.c.family == template)
    return list(map(read_problem, connection.execute(query.order_by(problems.c.used_unix_s.desc()).limit(limit))))
