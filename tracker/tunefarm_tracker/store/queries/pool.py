"""A template's trials from all jobs and imports. Every read is bounded, however many are stored."""

from typing import Any

from sqlalchemy import Connection, Text, cast, func, select

from tunefarm.core.target import Problem
from tunefarm.search import pool
from tunefarm.search.pool import RawSample, TemplateId
from tunefarm_tracker.store.schema import problems, trials
from tunefarm_tracker.store.tables.problems import PROBLEM_COLUMNS, WITH_TARGETS, read_problem
from tunefarm_tracker.store.tables.trials import USABLE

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
    latest = latest_problems(connection, template.name, pool.MAX_PROBLEMS)
    half, samples = pool.half_share(sum(pool.SIZES_OF_A_RANGE if one.workload.ranges else 1 for one in latest)), []
    for problem in latest:
        query = select(*_COLUMNS).where(trials.c.problem == problem.key, trials.c.version == template.version)
        rows = {row.id: tuple(row) for row in connection.execute(fastest_trials(query, half))}
        others = connection.execute(query.where(USABLE).order_by(trials.c.schedule).limit(2 * half)).all()
        rows.update([(row.id, tuple(row)) for row in others if row.id not in rows][:half])
        if rows:
            samples.append(RawSample(problem, list(rows.values())))
    return samples


def has_trials_after(connection: Connection, template: TemplateId, number: int) -> bool:
    query = select(trials.c.id).where(trials.c.id > number, trials.c.template == template.name, USABLE)
    return connection.scalar(query.where(trials.c.version == template.version).limit(1)) is not None


def fastest_trials(query: Any, count: int) -> Any:
    return (
        query.where(trials.c.latency_us.is_not(None), trials.c.set_aside.is_(None))
        .order_by(trials.c.latency_us)
        .limit(count)
    )


def latest_problems(connection: Connection, template: str | None, limit: int) -> list[Problem]:
    """Returns the problems that were used last, of one template or of any."""
    own = problems.c.family == template if template else problems.c.family.is_not(None)
    query = select(*PROBLEM_COLUMNS).select_from(WITH_TARGETS).where(own)
    return list(map(read_problem, connection.execute(query.order_by(problems.c.used_unix_s.desc()).limit(limit))))
