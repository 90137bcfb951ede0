"""Opens and migrates the database, and runs reads and writes without holding up the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker import metrics
from tunefarm_tracker.store.location import InUseError, Location, cause_of, is_outage
from tunefarm_tracker.store.lock import Lock
from tunefarm_tracker.store.migrating import migrate
from tunefarm_tracker.store.schema import artifacts

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Write = tuple[Callable[[Connection], Any], asyncio.Future[Any]]

log = logging.getLogger(__name__)

_PING_S = 2.0
_CLAIM_GRACE_S = 1.0


class Database:
    """Writes run in the order given. One thread commits them in groups, and each is answered after its commit.

    While it is away, read-only or full, calls raise `StoreDownError`. A write that raises it may have been made.
    """

    def __init__(self, location: Location) -> None:
        self.location, self._engine = location, location.engine(primary=True)
        self._lock = Lock(location, self._engine) if location.server else None
        self._connection: Connection | None = None
        self._idle_connection: Connection | None = None
        self._failure = ""
        try:
            self._open()
        except BaseException:
            self._release()
            raise
        self._readers, self._slow_reader = ThreadPoolExecutor(2, "store-reader"), ThreadPoolExecutor(1, "store-slow")
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_groups, name="store-writer", daemon=True)
        self._writer.start()

    @property
    def trouble(self) -> str:
        """This says why the store cannot be written to, and is empty if it can."""
        return self._failure or self.doubt

    @trouble.setter
    def trouble(self, failure: str) -> None:
        self._failure = failure

    @property
    def doubt(self) -> str:
        """This is the trouble, if it is such that another tracker may have taken over."""
        return str(self._down("written to", cause)) if self._lock and (cause := self._lock.doubt) else ""

    @property
    def deposed(self) -> bool:
        return bool(self._lock and self._lock.deposed)

    def read(
        self,
        function: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._readers.submit(self._read, lambda one: function(one, *args, **kwargs)))

    def read_much(
        self,
        function: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> asyncio.Future[Result]:
        """Runs a long read on a thread that no query waits for."""
        return asyncio.wrap_future(self._slow_reader.submit(self._read, lambda one: function(one, *args, **kwargs)))

    def write(
        self,
        function: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> asyncio.Future[Result]:
        """Queues a write, made even if its caller stops waiting. It may run twice, so it must have no side effect."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._writes.put((lambda connection: function(connection, *args, **kwargs), future))
        return future

    def close(self) -> None:
        self._writes.put(None)
        if self._lock and self._lock.doubt:
            self._lock.close()  # It frees the threads that wait for an answer.
        self._writer.join()
        self._readers.shutdown()
        self._slow_reader.shutdown()
        self._release()

    def _release(self) -> None:
        if self._lock:
            self._lock.close()
        self._disconnect()
        if self._idle_connection:
            self._idle_connection.close()
        self._engine.dispose()

    def _open(self) -> None:
        try:
            with (connection := self._connect()).begin():
                migrate(connection, self.location)
            if self.location.server is None:  # This changes the file for good, so it waits until the file is ours.
                connection.connection.cursor().execute("PRAGMA journal_mode = WAL").fetchall()
                # SQLite drops its index of the log with the last connection, and on a full disk cannot make another.
                self._idle_connection = self._engine.connect()
                with self._idle_connection.begin():
                    self._idle_connection.exec_driver_sql("PRAGMA schema_version").all()
        except DBAPIError as error:
            raise self.location.cannot_open(error) from None

    def _connect(self) -> Connection:
        """Returns the one connection that writes. A server takes a moment to notice that an earlier one has gone."""
        give_up = time.monotonic() + _CLAIM_GRACE_S
        while self._connection is None:
            self._check_lock()
            self._connection = self._engine.connect()
            try:
                if self._lock:
                    self._lock.take(self._connection)
            except Exception as error:
                self._disconnect()  # No connection is kept that may lack the lock.
                if not isinstance(error, InUseError) or time.monotonic() > give_up:
                    raise
                time.sleep(0.1)
        return self._connection

    def _check_lock(self) -> None:
        """Fails at once while the heartbeat does, since each try to connect may take seconds."""
        if self._lock and (doubt := self.doubt):
            raise StoreDownError(doubt)

    def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.invalidate()
            connection.close()

    def _read(self, function: Callable[[Connection], Result], again: bool = True) -> Result:
        self._check_lock()
        try:
            with self._engine.connect() as connection:
                return function(connection)
        except DBAPIError as error:
            if not is_outage(error):
                raise
            if again and error.connection_invalidated:
                return self._read(function, again=False)
            raise self._down("read", cause_of(error)) from None

    def _write_groups(self) -> None:
        while True:
            try:
                group = [self._writes.get(timeout=_PING_S if self._lock or self._failure else None)]
            except queue.Empty:  # A server that has restarted has forgotten that it is ours.
                self._commit([_try_writing if self._failure else _ping])
                continue
            while not self._writes.empty():
                group.append(self._writes.get())
            if writes := [write for write in group if write]:
                results = self._commit([function for function, _ in writes])
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    writes[0][1].get_loop().call_soon_threadsafe(_answer, writes, results)
            if None in group:
                return

    def _commit(self, functions: list[Callable[[Connection], Any]]) -> list[Any]:
        """Commits a group, and returns each one's result, or the exception to raise where it is awaited."""
        try:
            with metrics.COMMIT_SECONDS.time(), (connection := self._connect()).begin():
                results = [function(connection) for function in functions]
        except Exception as error:  # noqa: BLE001 - one bad write must not fail its neighbours
            if self._connection is None or is_outage(error):
                self._fail(error)
                return [StoreDownError(self._failure) for _ in functions]
            return [error] if len(functions) == 1 else [self._commit([function])[0] for function in functions]
        if self._failure:
            log.info("the store can be written to again")
            self.trouble = ""
        return results

    def _fail(self, error: Exception) -> None:
        self._disconnect()
        cause = cause_of(error) if isinstance(error, DBAPIError) else "another tracker has taken it"
        down = error if isinstance(error, StoreDownError) else self._down("written to", cause)
        if not self._failure:
            log.error("%s", down)
        self.trouble = str(down)
        metrics.STORE_FAILURES.inc()

    def _down(self, verb: str, cause: str) -> StoreDownError:
        part = "disk" if self.location.server is None else "server and its disk"
        return StoreDownError(f"{StoreDownError.PREFIX}cannot be {verb} ({cause}); check its {part}")


def _answer(writes: list[_Write], results: list[Any]) -> None:
    for (_, future), result in zip(writes, results, strict=True):
        settle(future, result)


def settle(future: asyncio.Future[Any], result: object) -> None:
    """Gives a write's future its result, or the exception to raise, unless its caller has cancelled it."""
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
        future.exception()  # Nobody may be waiting any more, which is no news for the log.
    else:
        future.set_result(result)


def _try_writing(connection: Connection) -> None:
    connection.execute(artifacts.insert().values(digest="", content=bytes(1 << 14)))
    _ping(connection)


def _ping(connection: Connection) -> None:
    """Changes nothing, but a server that has become read-only refuses it."""
    connection.execute(artifacts.delete().where(artifacts.c.digest == ""))
