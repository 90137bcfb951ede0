"""Sources, binaries, models and data, by the digest of their content."""

from sqlalchemy import Connection, func, select, union

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.keys import digest_bytes
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.reports import ENDED_STATES
from tunefarm_tracker.store.problems import put
from tunefarm_tracker.store.schema import artifacts, entries, jobs, models


def save(connection: Connection, content: bytes) -> str:
    digest = digest_bytes(content)
    put(connection, artifacts, digest=digest, content=content)
    return digest


def load(connection: Connection, digest: str) -> bytes | None:
    """Returns an artifact, or None if it is missing or damaged."""
    content = connection.scalar(select(artifacts.c.content).where(artifacts.c.digest == digest))
    return content if isinstance(content, bytes) and digest_bytes(content) == digest else None


def prune(connection: Connection, dry_run: bool) -> tuple[int, int]:
    """Deletes the artifacts that nothing refers to, and returns their number and bytes."""
    used = union(select(entries.c.source), select(entries.c.binary), select(models.c.artifact))
    unfinished = select(jobs.c.workload).where(jobs.c.state.not_in(ENDED_STATES))
    workloads = map(workload_from_spec, connection.scalars(unfinished))
    awaited = [chunk for one in workloads if isinstance(one, CustomKernel) for chunk in one.digests]
    unnamed = select(artifacts.c.digest).except_(select(used.subquery()))
    unused = artifacts.c.digest.in_(unnamed) & artifacts.c.digest.not_in(awaited)
    count, size = connection.execute(
        select(func.count(), func.sum(func.length(artifacts.c.content))).where(unused)
    ).one()
    if not dry_run:
        connection.execute(artifacts.delete().where(unused))
    return count, int(size or 0)
