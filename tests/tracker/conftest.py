import re
import sqlite3

import pytest
from sqlalchemy import Engine, event

_SINCE_SQLITE_3_35 = re.compile(r"\b(RETURNING|DROP COLUMN|MATERIALIZED)\b|->", re.IGNORECASE)


@pytest.fixture(autouse=True)
def _everywhere(compiled_once):
    """Many of these tests build a rig of their own."""


@pytest.fixture(autouse=True)
def _only_what_sqlite_3_34_knows(monkeypatch):
    """Debian 11 has that version. SQLAlchemy and Alembic choose their own statements by it."""
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 34, 1))
    found = set()

    def note(connection, _cursor, statement, *_):
        if connection.dialect.name == "sqlite" and _SINCE_SQLITE_3_35.search(statement):
            found.add(statement)

    event.listen(Engine, "before_cursor_execute", note)
    yield
    event.remove(Engine, "before_cursor_execute", note)
    assert not found
