"""Brings a database's tables to a revision."""

from pathlib import Path

import sqlalchemy
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm_tracker.store.location import Location, cause_of, check_sqlite
from tunefarm_tracker.store.schema import REVISION


def revision_of(connection: Connection, name: object) -> str | None:
    """Returns the schema revision, or None if empty. Another program's or a later release's database is refused."""
    tables = sqlalchemy.inspect(connection).get_table_names()
    if not tables:
        return None
    if not {"alembic_version", "trials", "entries"} <= set(tables):
        raise InputError(f"{name} is another program's database; choose another --db or TUNEFARM_HOME")
    revision = str(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar())
    if revision > REVISION:
        raise TunefarmError(f"{name} was written by a newer tunefarm (schema {revision}); upgrade tunefarm here")
    return revision


def migrate(connection: Connection, name: object, revision: str = REVISION) -> None:
    if revision_of(connection, name) == revision:
        return
    # Imported late, because it would add a fifth of a second to every start.
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(settings, revision)


def inspect_store(location: Location) -> str:
    """Checks that this release can use the store. Nothing is changed, so a tracker may be running."""
    if location.server is None and not location.path.exists():
        check_sqlite()
        return f"{location} will be made on first use"
    engine = location.engine(primary=True)
    try:
        with engine.connect() as connection:
            revision = revision_of(connection, location)
            verdict = "ok" if location.server else connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
    except DBAPIError as error:
        verdict = cause_of(error)
    finally:
        engine.dispose()
    if verdict != "ok":
        fix = "move it away, and restore a backup"
        if location.server:
            fix = "check the URL, and that the server runs and can be written to"
        raise TunefarmError(f"cannot use {location} ({' '.join(str(verdict).split())[:200]}); {fix}")
    if revision in (None, REVISION):
        return f"{location} is sound"
    return f"{location} is sound, and the next tracker will migrate it"
