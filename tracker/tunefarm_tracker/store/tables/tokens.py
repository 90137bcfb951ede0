"""Tokens, of which only digests are kept."""

import time
from dataclasses import fields

from sqlalchemy import Connection, select

from tunefarm.core.reports import TokenInfo
from tunefarm_tracker.store.schema import tokens


def add(connection: Connection, sha256: str, info: TokenInfo) -> None:
    if connection.scalar(select(tokens.c.id).where(tokens.c.id == info.id)) is None:
        connection.execute(tokens.insert().values(sha256=sha256, **vars(info)))


def revoke(connection: Connection, token: str) -> float:
    """Revokes a token and returns when that was first done, which may be earlier than now."""
    when = connection.scalar(select(tokens.c.revoked_unix_s).where(tokens.c.id == token)) or time.time()
    connection.execute(tokens.update().where(tokens.c.id == token).values(revoked_unix_s=when))
    return float(when)


def by_digest(connection: Connection) -> dict[str, TokenInfo]:
    rows = connection.execute(select(tokens))
    return {
        row.sha256: TokenInfo(**{field.name: getattr(row, field.name) for field in fields(TokenInfo)}) for row in rows
    }
