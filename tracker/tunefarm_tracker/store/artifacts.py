"""Sources, binaries and models, by the digest of their content."""

from sqlalchemy import Connection, select

from tunefarm.core.keys import digest_bytes
from tunefarm_tracker.store.problems import put
from tunefarm_tracker.store.schema import artifacts


def save(connection: Connection, content: bytes) -> str:
    digest = digest_bytes(content)
    put(connection, artifacts, digest=digest, content=content)
    return digest


def load(connection: Connection, digest: str) -> bytes | None:
    """None if the artifact is missing or damaged."""
    content = connection.scalar(select(artifacts.c.content).where(artifacts.c.digest == digest))
    return content if isinstance(content, bytes) and digest_bytes(content) == digest else None
