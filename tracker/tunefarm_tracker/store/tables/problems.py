"""Targets and problems: what the other tables refer to."""

from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Table, select

from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import IMPORTED, Problem, Target
from tunefarm.core.workload import Workload
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.schema import devices, problems, targets

WITH_TARGETS = problems.join(targets)
PROBLEM_COLUMNS = (problems.c.workload, problems.c.timing, targets.c.spec)
_TARGETS = select(targets.c.spec)


def put(connection: Connection, table: Table, **values: Any) -> None:
    """Inserts a row, or replaces the one with its key. There is one writer, so the two steps cannot race."""
    (key,) = table.primary_key
    others = {name: value for name, value in values.items() if name != key.name}
    # Setting the key, even to itself, would have SQLite scan every table that refers to it.
    if not connection.execute(table.update().where(key == values[key.name]), others).rowcount:
        connection.execute(table.insert(), values)


def all_targets(connection: Connection) -> list[Target]:
    return [Target(**spec) for spec in connection.scalars(_TARGETS)]


def fleet_targets(connection: Connection) -> list[Target]:
    """Returns the stored targets, without those that are known only from imports."""
    tuned = select(problems.c.target).where(problems.c.timing != IMPORTED)
    imported = select(problems.c.target).where(problems.c.timing == IMPORTED)
    own = targets.c.name.in_(tuned) | targets.c.name.in_(select(devices.c.target)) | targets.c.name.not_in(imported)
    return [Target(**spec) for spec in connection.scalars(_TARGETS.where(own))]


def save_problem(connection: Connection, problem: Problem, template: str | None) -> None:
    """Stores a problem. Given its template, it is marked as just used, which keeps it in that template's pool."""
    used = {"family": template, "used_unix_s": stamp(connection)} if template else {}
    if connection.execute(
        problems.update().where(problems.c.key == problem.key).values(timing=problem.timing, **used)
    ).rowcount:
        return
    workload, target = problem.workload, problem.target
    put(connection, targets, name=target.name, spec=target.to_spec())
    values = {"workload": workload.to_spec(), "variant": workload.variant, "timing": problem.timing, **used}
    values |= {"choices": problem.choices or None, "extents": extents_of(workload)}
    connection.execute(problems.insert().values(key=problem.key, target=target.name, **values))


def mark_used(connection: Connection, key: str, template: str) -> None:
    used = {"family": template, "used_unix_s": stamp(connection)}
    connection.execute(problems.update().where(problems.c.key == key).values(**used))


def extents_of(workload: Workload) -> str | None:
    return None if workload.ranges else " ".join(map(str, workload.extents))


def read_extents(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split()))


def with_choices(connection: Connection, problem: Problem) -> Problem:
    """For a recording, adds the configs that it lists, which an import or a replay device has left here."""
    if not problem.target.recorded:
        return problem
    listed = select(problems.c.choices).where(problems.c.variant == problem.workload.variant)
    choices = connection.scalar(listed.where(problems.c.target == problem.target.name).limit(1))
    return replace(problem, choices=choices or b"")


def reported_timing(connection: Connection, key: str | None) -> str | None:
    query = select(problems.c.timing, targets.c.spec).select_from(WITH_TARGETS).where(problems.c.key == key)
    row = connection.execute(query).first()
    return row.timing if row and Target(**row.spec).kind.accelerator else None


def find(connection: Connection, key: str) -> Problem | None:
    row = connection.execute(select(*PROBLEM_COLUMNS).select_from(WITH_TARGETS).where(problems.c.key == key)).first()
    return read_problem(row) if row else None


def read_problem(row: Any) -> Problem:
    return Problem(workload_from_spec(row.workload), Target(**row.spec), row.timing)
