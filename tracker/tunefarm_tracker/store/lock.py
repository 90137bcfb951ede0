"""The lock by which one tracker at a time writes to a PostgreSQL store, and the heartbeat that a standby watches.

The lock belongs to the one connection that writes. So a transaction in flight ends with it, and a write checks nothing.
Each tracker that takes the lock stores a new term, and connects again only while the stored term is its own.
Term and heartbeat are sequences: no transaction holds one up, and no backup carries one.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.exc import DBAPIError

from tunefarm_tracker.store.location import ADVISORY_LOCK, InUseError, Location, cause_of
from tunefarm_tracker.store.migrating import revision_of

HEARTBEAT_S = 0.5
LEASE_S = 5.0
"""A tracker serves for this long after its last heartbeat."""
TAKEOVER_S = 6.0
"""A standby ends the session of a tracker that has sent no heartbeat for this long."""
_HANG_UP_S = 10.0

# A holder that sends heartbeats takes this one too. Any other, such as `restore` or an older release, is left alone.
_HEARTBEAT_LOCK = ADVISORY_LOCK + 1
_HOLDER = """SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND (classid::bigint << 32 | objid::bigint) = {}"""
_END_SESSION = text(f"SELECT pg_terminate_backend(pid) FROM ({_HOLDER.format(_HEARTBEAT_LOCK)}) held WHERE pid = :pid")
_BEAT = text("SELECT nextval('tracker_heartbeat') FROM tracker_term WHERE last_value = :term")
_OBSERVE = text(
    f"SELECT ({_HOLDER.format(ADVISORY_LOCK)}), pg_sequence_last_value(to_regclass('tracker_heartbeat')), "
    "current_setting('transaction_read_only')::boolean"
)
_DEPOSED = "another tracker has taken it"
# A standby may write nothing, so it tells the tracker that serves of itself by the name of its session.
_STANDBY = "tunefarm standby "
_NAME_SESSION = text("SELECT set_config('application_name', :name, false)")
_STANDBYS = text(
    "SELECT substr(application_name, length(:name) + 1), extract(epoch FROM clock_timestamp() - state_change) "
    "FROM pg_stat_activity WHERE datname = current_database() AND starts_with(application_name, :name)"
)


def standbys(connection: Connection) -> dict[str, bool]:
    """Returns the address of each standby that is connected to a PostgreSQL store, and whether it is still watching."""
    found: dict[str, bool] = {}
    for address, silent_s in connection.execute(_STANDBYS, {"name": _STANDBY}):
        found[address] = found.get(address, False) or (silent_s or 0) < TAKEOVER_S
    return found


class Sockets:
    """An engine's connections. A driver waits for good on one that a proxy keeps open and passes nothing through."""

    def __init__(self, engine: Engine) -> None:
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()
        self._changing = threading.Lock()
        event.listen(engine, "connect", self._add)

    def hang_up(self) -> None:
        import psycopg

        with self._changing:
            for one in self._open:
                with contextlib.suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(one.fileno())) as end:
                    end.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def deadline(self) -> Iterator[None]:
        """Makes every statement fail, in any thread, if the block takes too long."""
        timer = threading.Timer(_HANG_UP_S, self.hang_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _add(self, connection: Any, _: object) -> None:
        with self._changing:
            self._open.add(connection)


class Lock:
    def __init__(self, location: Location, engine: Engine) -> None:
        self._location, self._engine, self._sockets = location, engine, Sockets(engine)
        self._term, self._session = 0, 0
        self._expires, self._failure = float("inf"), ""
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_beating, name="store-heartbeat", daemon=True)
        self.deposed = False
        """Another tracker has held the lock since this one, which will never write again."""

    @property
    def doubt(self) -> str:
        """Says why another tracker may be serving by now, and is empty if none can be."""
        if self.deposed:
            return _DEPOSED
        return "" if time.monotonic() < self._expires else self._failure or "it does not answer"

    def take(self, connection: Connection) -> None:
        """Gives the lock to the connection that writes, or raises `InUseError`."""
        with self._sockets.deadline():
            if self._session:  # The server may not have heard that our last connection has gone.
                with connection.begin():
                    connection.execute(_END_SESSION, {"pid": self._session})
            self._location.claim(connection)
            with connection.begin():
                self._session = connection.exec_driver_sql(
                    f"SELECT pg_backend_pid(), pg_advisory_lock({_HEARTBEAT_LOCK})"
                ).scalar_one()
                if self._term and connection.scalar(text("SELECT last_value FROM tracker_term")) != self._term:
                    self.deposed = True
                    raise InUseError(f"another tracker has taken over {self._location}")
            if not self._term:
                self._begin_term(connection)

    def close(self) -> None:
        self._closing.set()
        if self.doubt:
            self._sockets.hang_up()
        if self._heartbeat.is_alive():
            self._heartbeat.join()

    def _begin_term(self, connection: Connection) -> None:
        term, started = 1 + secrets.randbits(62), time.monotonic()
        with connection.begin():
            revision_of(connection, self._location)  # Nothing is added to a database that is not ours to change.
            for name in ("tracker_term", "tracker_heartbeat"):
                connection.exec_driver_sql(f"CREATE SEQUENCE IF NOT EXISTS {name}")
            connection.execute(text("SELECT setval('tracker_term', :term)"), {"term": term})
        self._term, self._expires = term, started + LEASE_S
        self._heartbeat.start()

    def _keep_beating(self) -> None:
        while not (self.deposed or self._closing.wait(HEARTBEAT_S)):
            try:
                with self._sockets.deadline(), self._engine.connect() as connection:
                    started = time.monotonic()
                    connection.exec_driver_sql("SET LOCAL synchronous_commit = off")  # A busy disk is no death.
                    ours = connection.scalar(_BEAT, {"term": self._term})
                    connection.commit()
            except DBAPIError as error:
                self._failure = cause_of(error)
            else:
                self.deposed |= not ours
                self._expires, self._failure = started + LEASE_S, ""
        if self.deposed:
            self._sockets.hang_up()


class Watch:
    """A standby's view of the lock. It measures silence on its own clock, so no two hosts need agree on the time."""

    def __init__(self, location: Location) -> None:
        self._location, self._engine = location, location.engine(primary=True)
        self._sockets = Sockets(self._engine)
        self._seen: object = None
        self._since = 0.0

    def check_store(self) -> None:
        """Raises now what would otherwise keep this tracker from taking over."""
        with self._engine.connect() as connection:
            revision_of(connection, self._location)

    def is_free(self, address: str = "") -> bool:
        """Looks once, and ends the session of a holder that has been silent for too long.

        While there is a holder, it can see that a standby waits at this address.
        """
        seen, self._seen = self._seen, None  # The store's outage is not the holder's silence.
        with self._sockets.deadline(), self._engine.connect() as connection:
            asked = time.monotonic()
            holder, heartbeat, read_only = connection.execute(_OBSERVE).one()
            if read_only:
                connection.invalidate()  # The next connection looks for the primary.
                return False
            if (holder, heartbeat) != seen:
                self._since = time.monotonic()
            elif holder and asked - self._since > TAKEOVER_S:
                connection.execute(_END_SESSION, {"pid": holder})
            connection.execute(_NAME_SESSION, {"name": _STANDBY + address if holder else ""})
            connection.commit()
            self._seen = holder, heartbeat
            return holder is None

    def close(self) -> None:
        self._sockets.hang_up()
        self._engine.dispose()
