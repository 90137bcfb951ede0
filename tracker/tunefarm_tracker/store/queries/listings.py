"""The cache as the web pages list it: by problem, in the order in which entries came."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, func, select, tuple_

from tunefarm_tracker.store.schema import entries, problems


class Place(NamedTuple):
    stamp: float = -1.0
    key: str = ""


class Listed(NamedTuple):
    place: Place
    workload: dict[str, Any]
    target: str
    template: str


def count(connection: Connection) -> int:
    return connection.execute(select(func.count(entries.c.problem.distinct()))).scalar_one()


def all_keys(connection: Connection) -> set[str]:
    return set(connection.scalars(select(entries.c.problem)))


def newest(connection: Connection, start: int, size: int) -> list[str]:
    """A user's kernel may have several entries, and is listed where its latest is."""
    other = entries.alias()
    later = tuple_(other.c.updated_unix_s, other.c.slot) > tuple_(entries.c.updated_unix_s, entries.c.slot)
    latest = (entries.c.slot == "") | ~exists().where(other.c.problem == entries.c.problem, later)
    query = select(entries.c.problem).where(latest).order_by(entries.c.updated_unix_s.desc(), entries.c.problem.desc())
    return list(connection.scalars(query.offset(start).limit(size)))


def after(connection: Connection, place: Place, size: int) -> list[Listed]:
    order = entries.c.updated_unix_s, entries.c.problem
    query = select(*order, problems.c.workload, problems.c.target, entries.c.template).join_from(entries, problems)
    query = query.where(order[0] >= place.stamp, (order[0] > place.stamp) | (order[1] > place.key))
    return [Listed(Place(*row[:2]), *row[2:]) for row in connection.execute(query.order_by(*order).limit(size))]


def tuned_targets(connection: Connection) -> list[str]:
    """Returns the targets that have entries, with the one that has most first."""
    query = select(problems.c.target).join_from(entries, problems).group_by(problems.c.target)
    return list(connection.scalars(query.order_by(func.count().desc(), problems.c.target)))
