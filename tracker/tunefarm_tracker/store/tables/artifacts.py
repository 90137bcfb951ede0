"""Sources, binaries, models and data, by the digest of their content."""

from collections.abc import Collection

from sqlalchemy import Connection, and_, exists, func, select

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.keys import digest_bytes
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm_tracker.store.schema import UNFINISHED, artifacts, entries, entry_history, jobs, models
from tunefarm_tracker.store.tables.problems import put

_REFERENCES = (entries.c.source, entries.c.binary, entry_history.c.source, entry_history.c.binary, models.c.artifact)
_UNUSED = and_(*(~exists().where(column == artifacts.c.digest) for column in _REFERENCES))


def save(connection: Connection, content: bytes) -> str:
    digest = digest_bytes(content)
    put(connection, artifacts, digest=digest, content=content)
    return digest


def load(connection: Connection, digest: str) -> bytes | None:
    """Returns an artifact, or None if it is missing or damaged."""
    content = connection.scalar(select(artifacts.c.content).where(artifacts.c.digest == digest))
    return content if isinstance(content, bytes) and digest_bytes(content) == digest else None


def unused(connection: Connection, after: str, count: int) -> tuple[dict[str, int], str]:
    """Looks at so many artifacts. Returns the unused ones' sizes, and where to go on, if anywhere."""
    page = select(artifacts.c.digest).where(artifacts.c.digest > after).order_by(artifacts.c.digest).limit(count)
    digests = connection.scalars(page).all()
    sizes = select(artifacts.c.digest, func.length(artifacts.c.content)).where(artifacts.c.digest.in_(digests), _UNUSED)
    return {row[0]: row[1] for row in connection.execute(sizes)}, digests[-1] if len(digests) == count else ""


def awaited(connection: Connection, after_stamp: float) -> tuple[set[str], float]:
    """Returns the data of the unfinished jobs that were accepted after a stamp, and the last of their stamps."""
    query = select(jobs.c.workload, jobs.c.stamp).where(UNFINISHED, jobs.c.stamp > after_stamp)
    rows = connection.execute(query).all()
    workloads = (workload_from_spec(row.workload) for row in rows if "source" in row.workload)
    chunks = {chunk for one in workloads if isinstance(one, CustomKernel) for chunk in one.digests}
    return chunks, max((row.stamp for row in rows), default=after_stamp)


def delete_unused(connection: Connection, digests: Collection[str], after_stamp: float) -> set[str]:
    """Deletes those that are still unused, and says which. The caller has left out the data of jobs up to the stamp."""
    free = set(digests) - awaited(connection, after_stamp)[0]
    found = set(connection.scalars(select(artifacts.c.digest).where(artifacts.c.digest.in_(free), _UNUSED)))
    connection.execute(artifacts.delete().where(artifacts.c.digest.in_(found)))
    return found
