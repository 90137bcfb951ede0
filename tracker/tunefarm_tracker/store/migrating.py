"""Brings a database's tables to a revision."""

from pathlib import Path

import sqlalchemy
from sqlalchemy import Connection

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm_tracker.store.schema import REVISION


def revision_of(connection: Connection, name: object) -> str | None:
    """None for an empty database. Another program's, or a later release's, is refused."""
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
