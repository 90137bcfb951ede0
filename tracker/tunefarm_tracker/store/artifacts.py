"""Sources, binaries and models, by the digest of their content."""

import time

from sqlalchemy import Connection, select

from tunefarm.core.keys import digest_bytes
from tunefarm_tracker.store.problems import put
from tunefarm_tracker.store.schema import artifacts, models


def save(connection: Connection, content: bytes) -> str:
    digest = digest_bytes(content)
    put(connection, artifacts, digest=digest, content=content)
    return digest


def load(connection: Connection, digest: str) -> bytes | None:
    """None if the artifact is missing or damaged."""
    content = connection.scalar(select(artifacts.c.content).where(artifacts.c.digest == digest))
    return content if isinstance(content, bytes) and digest_bytes(content) == digest else None


def model_digest(connection: Connection, template: str, version: int) -> str | None:
    query = select(models.c.artifact).where(models.c.template == template, models.c.version == version)
    digest: str | None = connection.scalar(query.order_by(models.c.id.desc()).limit(1))
    return digest


def save_model(connection: Connection, template: str, version: int, content: bytes, trials: int) -> None:
    """Replaces the template's model. The trials that the old one learned from remain."""
    drop_model(connection, template, version)
    values = {"template": template, "version": version, "trials": trials, "created_unix_s": time.time()}
    connection.execute(models.insert().values(artifact=save(connection, content), **values))


def drop_model(connection: Connection, template: str, version: int) -> None:
    own = (models.c.template == template) & (models.c.version == version)
    connection.execute(artifacts.delete().where(artifacts.c.digest.in_(select(models.c.artifact).where(own))))
    connection.execute(models.delete().where(own))
