"""Opens and migrates the database, and runs reads and writes without holding up the event loop."""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy
from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DBAPIError

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm_tracker.store.schema import REVISION

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Write = tuple[Callable[[Connection], Any], Future[Any]]


def database_path(url: str) -> Path:
    if "://" in url and not url.startswith("sqlite:///"):
        raise InputError(f"cannot use a {url.partition('://')[0]} database; give sqlite:///PATH")
    path = url.removeprefix("sqlite:///")
    if path in ("", ":memory:"):
        raise InputError("the database must be a file, so that nothing is lost; give sqlite:///PATH")
    return Path(path).expanduser().absolute()


class Database:
    """Writes run in the order given. One thread commits them in groups, and each is answered after its commit."""

    def __init__(self, path: Path) -> None:
        self._path, self._engine = path, _sqlite_engine(path)
        try:
            with self._engine.begin() as connection:
                _migrate(connection, path)
            # This changes the file for good, so it waits until the file is known to be ours.
            with contextlib.closing(self._engine.raw_connection()) as raw:
                raw.cursor().execute("PRAGMA journal_mode = WAL").fetchall()
        except DBAPIError as error:
            self._engine.dispose()
            raise TunefarmError(
                f"cannot open {path} ({error.orig}); restore it from a backup, or move it away to start afresh"
            ) from None
        self._readers = ThreadPoolExecutor(2, "store-reader")
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_groups, name="store-writer", daemon=True)
        self._writer.start()

    def read(
        self,
        function: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> asyncio.Future[Result]:
        def run() -> Result:
            with self._engine.connect() as connection:
                return function(connection, *args, **kwargs)

        return asyncio.wrap_future(self._readers.submit(run))

    def write(
        self,
        function: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> asyncio.Future[Result]:
        """Queued at once, and made even if its caller stops waiting. It may run twice, so it may touch nothing else."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        self._writes.put((lambda connection: function(connection, *args, **kwargs), future))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        self._writes.put(None)
        self._writer.join()
        self._readers.shutdown()
        self._engine.dispose()

    def _write_groups(self) -> None:
        while True:
            group = [self._writes.get()]
            while not self._writes.empty():
                group.append(self._writes.get())
            self._commit([write for write in group if write])
            if None in group:
                return

    def _commit(self, group: list[_Write]) -> None:
        try:
            with self._engine.begin() as connection:
                results = [function(connection) for function, _ in group]
        except Exception as error:  # noqa: BLE001 - it is raised again where the write is awaited
            if len(group) == 1:
                full = isinstance(error, sqlalchemy.exc.OperationalError)
                reason = f"cannot write to {self._path} ({getattr(error, 'orig', '')}); check its disk"
                group[0][1].set_exception(TunefarmError(reason) if full else error)
                return
            for write in group:  # One bad write must not fail its neighbours.
                self._commit([write])
            return
        for (_, future), result in zip(group, results, strict=True):
            future.set_result(result)


def _sqlite_engine(path: Path) -> Engine:
    with contextlib.suppress(OSError):  # SQLite has the better message.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    engine = sqlalchemy.create_engine(sqlalchemy.URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # The driver's own transactions leave out reads and schema changes.
        for pragma in ("synchronous = FULL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _migrate(connection: Connection, path: Path) -> None:
    tables = sqlalchemy.inspect(connection).get_table_names()
    if tables and "alembic_version" not in tables:
        raise InputError(f"{path} is another program's database; choose another --db or TUNEFARM_HOME")
    revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() if tables else None
    if revision == REVISION:
        return
    if revision and revision > REVISION:
        raise TunefarmError(f"{path} was written by a newer tunefarm (schema {revision}); upgrade tunefarm here")
    # Imported late, because it would add a fifth of a second to every start.
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(settings, REVISION)
