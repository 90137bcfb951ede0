"""The best schedules of the problems that are nearest to a new one, which start its search."""

import heapq
from dataclasses import replace

from sqlalchemy import Connection, select

from tunefarm.core.dispatch import look_up
from tunefarm.core.schedule import Config
from tunefarm.core.target import IMPORTED, Problem
from tunefarm.search import pool
from tunefarm.search.pool import ProblemTraits, TemplateId
from tunefarm_tracker.store.queries.pool import fastest_trials
from tunefarm_tracker.store.schema import entries, problems, trials
from tunefarm_tracker.store.tables import imported_schedules
from tunefarm_tracker.store.tables.entries import find
from tunefarm_tracker.store.tables.problems import PROBLEM_COLUMNS, WITH_TARGETS, read_extents, read_problem

_MAX_SEEN = 2000
_MAX_RANGES = 24
_OUTLINES = select(problems.c.key, problems.c.extents, problems.c.variant, problems.c.target, problems.c.timing)


def hints(connection: Connection, problem: Problem, template: TemplateId, own: bool = False) -> list[Config]:
    """A schedule that was cached, here or on another farm, is surer than a single trial, so it comes first.

    With `own`, the problem counts as its own nearest.
    """
    fastest = []
    for near in [*([problem] if own else []), *pool.nearest(problem, _shortlist(connection, problem, template))]:
        imported = imported_schedules.configs(connection, near, template) if near.timing == IMPORTED else []
        if near.workload.ranges:
            fastest.append(imported or _variants_near(connection, near, problem, template.version))
            continue
        cached, tried = (
            select(table.c.config).where(table.c.problem == near.key, table.c.version == template.version)
            for table in (entries, trials)
        )
        best = connection.scalars(fastest_trials(tried, pool.HINTS_FROM_EACH)).all()
        fastest.append([*imported, *connection.scalars(cached), *best])
    return pool.interleave(fastest)


def _shortlist(connection: Connection, problem: Problem, template: TemplateId) -> list[Problem]:
    """Chooses by the stored sizes, since reading a workload is slow. A range has none, so the latest are taken."""
    workload, traits = problem.workload, ProblemTraits.of(problem)
    imported = _OUTLINES.where(imported_schedules.has_usable(template))
    queries = (
        imported.where(problems.c.key == replace(problem, timing=IMPORTED).key),
        imported.where(problems.c.variant.in_({workload.variant, workload.range_variant})),
        _OUTLINES.where(problems.c.family == template.name).order_by(problems.c.used_unix_s.desc()),
    )
    rows = {row.key: row for query in queries for row in connection.execute(query.limit(_MAX_SEEN))}
    rows.pop(problem.key, None)
    distances = {
        key: traits.distance(ProblemTraits(read_extents(extents), *rest))
        for key, extents, *rest in rows.values()
        if extents is not None
    }
    ranges = [key for key in rows if key not in distances]
    ranges.sort(key=lambda key: rows[key].variant != workload.range_variant)
    chosen = {*heapq.nsmallest(pool.NEIGHBOURS, distances, key=distances.__getitem__), *ranges[:_MAX_RANGES]}
    query = select(problems.c.key, *PROBLEM_COLUMNS).select_from(WITH_TARGETS).where(problems.c.key.in_(chosen))
    found = {row.key: read_problem(row) for row in connection.execute(query)}
    return [found[key] for key in rows if key in found]


def _variants_near(connection: Connection, ranged: Problem, problem: Problem, version: int) -> list[Config]:
    """Returns a tuned range's variants, first that of its size that is nearest to the problem's."""
    entry = find(connection, ranged)
    if not (entry and entry.schedule.version == version and (whole := entry.describe().range)):
        return []
    variant = look_up(whole.table, pool.nearest_sizes(ranged.workload.simplified(), problem.workload)) or 0
    return [whole.variants[variant], *whole.variants[:variant], *whole.variants[variant + 1 :]]
