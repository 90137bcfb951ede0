"""Where a store is, and how to open it and be its only tracker."""

import contextlib
import os
import re
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import sqlalchemy
from sqlalchemy import URL, Connection, Engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.home import database_in, state_folder

_FORMS = "give sqlite:///PATH or postgresql://USER@HOST/NAME"
_MOVED = "moved-to"
ADVISORY_LOCK = 0x74756E656661726D  # "tunefarm"
_MIN_SQLITE = (3, 32)  # Before it, a statement may have only 999 parameters.
_READ_ONLY = "25006"
_SEVERAL_HOSTS = re.compile(r"([^/]+//(?:[^/]*@)?)([^/?@]*,[^/?@]*)((?:[/?][^@]*)?)")
# Both ends notice within a minute that the other has gone, so that a dead tracker's lock does not outlive it.
_POSTGRESQL = {
    "connect_timeout": 5,
    "client_encoding": "utf8",
    "application_name": "tunefarm",
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
}
_SERVER_KEEPALIVE = {"tcp_keepalives_idle": 15, "tcp_keepalives_interval": 5, "tcp_keepalives_count": 3}


class UnavailableError(TunefarmError):
    """The store cannot be opened, for a reason that may pass."""


class InUseError(UnavailableError):
    pass


@dataclass(frozen=True)
class Location:
    path: Path
    """This is the SQLite file. With a server, only the lock beside it is used, to say where the tracker listens."""
    server: URL | None = None

    @classmethod
    def named(cls, url: str | None) -> Self:
        url = os.environ.get("TUNEFARM_DB") or None if url is None else url
        if url is None:
            return cls.default()
        if re.match(r"postgres(ql)?(\+\w+)?://", url):
            try:
                return cls(database_in(state_folder()), _server_url(url))
            except (sqlalchemy.exc.ArgumentError, ValueError):
                raise InputError(f"cannot read the database's URL; {_FORMS}") from None
        if "://" in url and not url.startswith("sqlite:///"):
            raise InputError(f"cannot use a {url.partition('://')[0]} database; {_FORMS}")
        if (path := url.removeprefix("sqlite:///")) in ("", ":memory:"):
            raise InputError(f"the database must outlast the tracker, so that nothing is lost; {_FORMS}")
        return cls(Path(path).expanduser().absolute())

    @classmethod
    def default(cls) -> Self:
        """Returns the state folder's SQLite store, unless its farm has moved to a server and left it out of date."""
        if (note := state_folder() / _MOVED).exists():
            raise InputError(
                f"this state folder's farm is kept in {note.read_text(errors='replace').strip()}; name that to "
                f"`tunefarm tracker` or `backup` with --db or TUNEFARM_DB (or delete {note} to use SQLite again)"
            )
        return cls(database_in(state_folder()))

    def leave_note(self) -> None:
        if self.server is not None:
            with contextlib.suppress(OSError):
                self.path.with_name(_MOVED).write_text(f"{self}\n")

    def __str__(self) -> str:
        """Names the store without its password."""
        if (url := self.server) is None:
            return str(self.path)
        hosts = ",".join(url.normalized_query.get("host", ()))
        if hosts and not url.host:
            return f"postgresql://{f'{url.username}@' if url.username else ''}{hosts}/{url.database or ''}"
        return URL.create("postgresql", url.username, None, url.host, url.port, url.database).render_as_string()

    def engine(self, primary: bool = False) -> Engine:
        """With `primary`, it connects only to a server that can be written to, of those that the URL names."""
        return _sqlite_engine(self.path) if self.server is None else _postgresql_engine(self.server, primary)

    def cannot_open(self, error: DBAPIError) -> TunefarmError:
        advice = "check the URL, and that the server runs and can be written to"
        if self.server is None:
            advice = "check its folder and its disk; if it is damaged, move it away and restore a backup"
        kind = UnavailableError if is_outage(error) else TunefarmError
        return kind(f"cannot open {self} ({cause_of(error)}); {advice}")

    def claim(self, connection: Connection) -> None:
        """Locks a server for as long as this connection lasts. A file has its lock beside it."""
        if self.server is not None:
            with connection.begin():
                if not connection.scalar(sqlalchemy.select(sqlalchemy.func.pg_try_advisory_lock(ADVISORY_LOCK))):
                    raise InUseError(
                        f"{self} is in use by another tracker; stop it, choose another --db, "
                        "or wait for it with `tunefarm tracker --standby`"
                    )
                for name, value in _SERVER_KEEPALIVE.items():
                    connection.exec_driver_sql(f"SET {name} = {value}")


def is_outage(error: Exception) -> bool:
    """Says whether the store failed, and not the statement."""
    broken = isinstance(error, DBAPIError) and error.connection_invalidated
    return broken or isinstance(error, OperationalError | InterfaceError | InUseError)


def check_sqlite() -> None:
    if sqlite3.sqlite_version_info < _MIN_SQLITE:
        found, needed = (".".join(map(str, one)) for one in (sqlite3.sqlite_version_info, _MIN_SQLITE))
        raise TunefarmError(
            f"this Python has SQLite {found}, and the store needs {needed} or later; "
            "use a Python with a newer one, or run a tracker with --db postgresql://..."
        )


def cause_of(error: DBAPIError) -> str:
    return " ".join(str(error.orig).strip().partition("\n")[0].split())[:300]


def _server_url(text: str) -> URL:
    """Reads a URL. SQLAlchemy takes libpq's list of hosts only in the query, so it is moved there."""
    if several := _SEVERAL_HOSTS.fullmatch(text):
        start, hosts, rest = several.groups()
        places = [sqlalchemy.make_url(f"postgresql://{host}") for host in hosts.split(",")]
        url = sqlalchemy.make_url(start + (rest if rest.startswith("/") else f"/{rest}")).update_query_dict(
            {
                "host": ",".join(place.host or "" for place in places),
                "port": ",".join(str(place.port or 5432) for place in places),
            }
        )
    else:
        url = sqlalchemy.make_url(text)
    return url.set(drivername="postgresql+psycopg")


def _sqlite_engine(path: Path) -> Engine:
    check_sqlite()
    with contextlib.suppress(OSError):  # SQLite has the better message.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    engine = sqlalchemy.create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # The driver's own transactions leave out reads and schema changes.
        # Trials' digests fall all over their indexes, so a larger cache and log save reading and copying pages.
        sizes = f"journal_size_limit = {64 << 20}", "cache_size = -16384", "wal_autocheckpoint = 4000"
        for pragma in ("synchronous = FULL", "foreign_keys = ON", *sizes):
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _postgresql_engine(url: URL, primary: bool) -> Engine:
    defaults = {**_POSTGRESQL, "target_session_attrs": "read-write"} if primary else _POSTGRESQL
    try:
        engine = sqlalchemy.create_engine(
            url, connect_args={name: value for name, value in defaults.items() if name not in url.query}
        )
    except ImportError:
        raise InputError("PostgreSQL needs its driver; install tunefarm with the extra `postgres`") from None
    except sqlalchemy.exc.ArgumentError:
        raise InputError("cannot read the database's hosts; give postgresql://USER@HOST:PORT,HOST:PORT/NAME") from None

    @event.listens_for(engine, "handle_error")
    def leave_replica(context: ExceptionContext) -> None:
        """A server that has become read-only counts as gone, so that readers too look for the new primary."""
        context.is_disconnect |= getattr(context.original_exception, "sqlstate", None) == _READ_ONLY

    return engine
