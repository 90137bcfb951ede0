"""What a quarantine falls back on: the entries that were displaced by results that no check has confirmed yet.

A result is confirmed when its device next passes a check, which also ends the history behind it. Until then a slot's
history has at most one unconfirmed row for each device, and one confirmed row.
"""

import math
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, Row, bindparam, exists, select

from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.schema import devices, entries
from tunefarm_tracker.store.schema import entry_history as history

_other = history.alias("other")


def displace(connection: Connection, row: Row[Any], device: str) -> None:
    """Takes a row out of the cache, to make way for a result of the device's."""
    connection.execute(entries.delete().where(entries.c.problem == row.problem, entries.c.slot == row.slot))
    if (sound_unix_s := _sound_unix_s(connection, device)) == math.inf:
        forget(connection, row.problem, row.slot)
        return
    whole = {column.name: row._mapping[column] for column in entries.c}
    connection.execute(history.insert(), {name: whole[name] for name in whole if name in history.c} | {"entry": whole})
    # A quarantine would take these along with the device's new result.
    own = history.c.problem == row.problem, history.c.slot == row.slot, history.c.device == device
    connection.execute(history.delete().where(*own, history.c.verified_unix_s >= sound_unix_s))


def withdraw(connection: Connection, row: Row[Any], device: str, judged_unix_s: float) -> None:
    """Takes a row out of the cache with no successor, because of what the device found at that stamp."""
    displace(connection, row, device)
    if judged_unix_s < _sound_unix_s(connection, device):
        forget(connection, row.problem, row.slot)
    else:
        removal = {"problem": row.problem, "slot": row.slot, "device": device, "verified_unix_s": judged_unix_s}
        connection.execute(history.insert(), removal)


def confirm(connection: Connection, device: str, before_unix_s: float) -> None:
    """Drops what lies behind the results that the device gave before this stamp."""

    def confirmed(table: FromClause) -> list[ColumnElement[bool]]:
        return [*_same_slot(table), table.c.device == device, table.c.verified_unix_s < before_unix_s]

    behind = exists().where(*confirmed(entries)) | exists().where(*confirmed(_other), _other.c.id > history.c.id)
    connection.execute(history.delete().where(behind))
    earlier = exists().where(*_same_slot(_other), _other.c.id < history.c.id, _other.c.entry.is_not(None))
    connection.execute(history.delete().where(history.c.entry.is_(None), ~earlier))


def fall_back(connection: Connection, device: str, since_unix_s: float) -> None:
    """Removes the entries that the device has verified since this stamp, and brings back what it displaced."""
    for table in (entries, history):
        connection.execute(table.delete().where(table.c.device == device, table.c.verified_unix_s >= since_unix_s))
    later = exists().where(*_same_slot(entries)) | exists().where(*_same_slot(_other), _other.c.id > history.c.id)
    newest = select(history.c.id, history.c.entry).where(history.c.entry.is_not(None), ~later)
    if rows := connection.execute(newest).all():
        fresh = {"updated_unix_s": stamp(connection)}
        connection.execute(entries.insert(), [row.entry | fresh for row in rows])
        connection.execute(history.delete().where(history.c.id == bindparam("own")), [{"own": row.id} for row in rows])


def forget(connection: Connection, problem: str, slot: str | None = None) -> None:
    """Ends the history of a slot, or of a whole problem, so that nothing comes back there."""
    query = history.delete().where(history.c.problem == problem)
    connection.execute(query if slot is None else query.where(history.c.slot == slot))


def _same_slot(table: FromClause) -> list[ColumnElement[bool]]:
    return [table.c.problem == history.c.problem, table.c.slot == history.c.slot]


def _sound_unix_s(connection: Connection, device: str) -> float:
    """A device that has been removed can no longer be quarantined, so all its results count as confirmed."""
    health = connection.execute(select(devices.c.standing).where(devices.c.id == device)).first()
    return float((health.standing or {}).get("sound_unix_s", 0)) if health else math.inf
