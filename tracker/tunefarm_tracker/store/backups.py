"""A backup is an SQLite file, whichever kind of store it came from, and restores to either."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import JSON, Connection, MetaData, func, select
from sqlalchemy.exc import DBAPIError

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.ownership import claim_database
from tunefarm_tracker.store.location import Location, cause_of
from tunefarm_tracker.store.migrating import migrate, revision_of

_ROWS_AT_ONCE = {"artifacts": 8, "problems": 200}


def back_up(location: Location, file: Path) -> dict[str, int]:
    """Copies the store and returns each table's row count. It only reads, so an older store keeps its revision."""
    if os.path.lexists(file):
        raise InputError(f"{file} exists; name a new file")
    if location.server is None and not location.path.is_file():
        raise InputError(f"there is no store at {location}; name it with --db or TUNEFARM_HOME")
    with (
        _explained(f"cannot back up {location} to {file}"),
        tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as folder,
    ):
        draft = Location(Path(folder, "draft"))
        with _transaction(location, snapshot=True) as source:
            if (revision := revision_of(source, location)) is None:
                raise InputError(f"{location} is empty; name the tracker's store with --db")
            if location.server is None:
                _copy_file(location.path, draft.path)
            with _transaction(draft) as sink:
                if location.server is not None:
                    migrate(sink, draft, revision)
                    _copy_rows(source, sink)
                counts = _counts(sink)
        draft.path.rename(file)
    return counts


def restore(file: Path, location: Location) -> dict[str, int]:
    """Restores a backup in one transaction, and only into an empty store."""
    if not file.is_file():
        raise InputError(f"there is no file {file}; name one that `tunefarm backup` wrote")
    with (
        _explained(f"cannot restore {file} to {location}"),
        claim_database(location.path, embedded=False) if location.server is None else contextlib.nullcontext(),
        tempfile.TemporaryDirectory(dir=location.path.parent, prefix=".") as folder,
    ):
        _copy_file(file, (draft := Location(Path(folder, "draft"))).path)
        with _transaction(draft) as source, _transaction(location, claim=True) as sink:
            if revision_of(source, file) is None or source.exec_driver_sql("PRAGMA quick_check").scalar() != "ok":
                raise InputError(f"{file} is empty or damaged; name another backup")
            migrate(source, file)
            migrate(sink, location)
            if any(_counts(sink).values()):
                raise InputError(f"{location} is not empty, and nothing is overwritten; restore to a new --db")
            _copy_rows(source, sink)
            return _counts(sink)


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, DBAPIError) as error:
        cause = cause_of(error) if isinstance(error, DBAPIError) else getattr(error, "strerror", error)
        raise TunefarmError(f"{failure} ({cause}); nothing was changed") from None


@contextlib.contextmanager
def _transaction(location: Location, snapshot: bool = False, claim: bool = False) -> Iterator[Connection]:
    engine = location.engine(primary=claim)
    try:
        with engine.connect() as connection:
            if snapshot and location.server is not None:
                connection.execution_options(isolation_level="REPEATABLE READ")
            if claim:
                location.claim(connection)
            with connection.begin():
                yield connection
    finally:
        engine.dispose()


def _copy_file(source: Path, sink: Path) -> None:
    sink.touch(0o600)
    with (
        contextlib.closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as old,
        contextlib.closing(sqlite3.connect(sink)) as new,
    ):
        old.backup(new)
        new.execute("PRAGMA journal_mode = DELETE")


def _tables(connection: Connection) -> MetaData:
    (found := MetaData()).reflect(connection)
    found.remove(found.tables["alembic_version"])
    return found


def _counts(connection: Connection) -> dict[str, int]:
    tables = _tables(connection).tables
    return {name: connection.scalar(select(func.count()).select_from(table)) or 0 for name, table in tables.items()}


def _copy_rows(source: Connection, sink: Connection) -> None:
    ours = _tables(source).tables
    for table in _tables(sink).sorted_tables:
        for column in table.columns:
            column.type = JSON(none_as_null=True) if isinstance(column.type, JSON) else column.type
        rows = source.execute(select(ours[table.name]).execution_options(yield_per=_ROWS_AT_ONCE.get(table.name, 2000)))
        for some in rows.mappings().partitions():
            sink.execute(table.insert(), list(map(dict, some)))
        if sink.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
            sink.execute(select(func.setval(func.pg_get_serial_sequence(table.name, serial.name), func.max(serial))))
