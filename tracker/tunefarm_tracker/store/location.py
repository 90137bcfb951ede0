"""Where a store is, and how to open it and be its only tracker."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import sqlalchemy
from sqlalchemy import URL, Connection, Engine, event

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.home import database_in, state_folder

_FORMS = "give sqlite:///PATH or postgresql://USER@HOST/NAME"
_MOVED = "moved-to"
_ADVISORY_LOCK = 0x74756E656661726D  # "tunefarm"
# Both ends notice within a minute that the other has gone, so that a dead tracker's lock does not outlive it.
_POSTGRESQL = {
    "connect_timeout": 5,
    "client_encoding": "utf8",
    "application_name": "tunefarm",
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
}
_SERVER_KEEPALIVE = {"tcp_keepalives_idle": 15, "tcp_keepalives_interval": 5, "tcp_keepalives_count": 3}


class InUseError(TunefarmError):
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
                return cls(database_in(state_folder()), sqlalchemy.make_url(url).set(drivername="postgresql+psycopg"))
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
        return URL.create("postgresql", url.username, None, url.host, url.port, url.database).render_as_string()

    def engine(self) -> Engine:
        return _sqlite_engine(self.path) if self.server is None else _postgresql_engine(self.server)

    def claim(self, connection: Connection) -> None:
        """Locks a server for as long as this connection lasts. A file has its lock beside it."""
        if self.server is not None:
            with connection.begin():
                if not connection.scalar(sqlalchemy.select(sqlalchemy.func.pg_try_advisory_lock(_ADVISORY_LOCK))):
                    raise InUseError(f"{self} is in use by another tracker; stop it, or choose another --db")
                for name, value in _SERVER_KEEPALIVE.items():
                    connection.exec_driver_sql(f"SET {name} = {value}")


def cause_of(error: sqlalchemy.exc.DBAPIError) -> str:
    return " ".join(str(error.orig).strip().partition("\n")[0].split())[:300]


def _sqlite_engine(path: Path) -> Engine:
    with contextlib.suppress(OSError):  # SQLite has the better message.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    engine = sqlalchemy.create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # The driver's own transactions leave out reads and schema changes.
        for pragma in ("synchronous = FULL", "foreign_keys = ON", f"journal_size_limit = {64 << 20}"):
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _postgresql_engine(url: URL) -> Engine:
    try:
        return sqlalchemy.create_engine(
            url, connect_args={name: value for name, value in _POSTGRESQL.items() if name not in url.query}
        )
    except ImportError:
        raise InputError("PostgreSQL needs its driver; install tunefarm with the extra `postgres`") from None
