"""Sources, binaries and models, by the digest of their content."""

from sqlalchemy import Connection, func, select, union

from tunefarm.core.keys import digest_bytes
from tunefarm_tracker.store.problems import put
from tunefarm_tracker.store.schema import artifacts, entries, models


def save(connection: Connection, content: bytes) -> str:
    digest = digest_bytes(content)
    put(connection, artifacts, digest=digest, content=content)
    return digest


def load(connection: Connection, digest: str) -> bytes | None:
    """None if the artifact is missing or damaged."""
    content = connection.scalar(select(artifacts.c.content).where(artifacts.c.digest == digest))
    return content if isinstance(content, bytes) and digest_bytes(content) == digest else None


def prune(connection: Connection, dry_run: bool) -> tuple[int, int]:
    """Deletes those that nothing refers to, and gives their number and bytes."""
    used = union(select(entries.c.source), select(entries.c.binary), select(models.c.artifact))
    unused = artifacts.c.digest.in_(select(artifacts.c.digest).except_(select(used.subquery())))
    count, size = connection.execute(
        select(func.count(), func.sum(func.length(artifacts.c.content))).where(unused)
    ).one()
    if not dry_run:
        connection.execute(artifacts.delete().where(unused))
    return count, int(size or 0)
