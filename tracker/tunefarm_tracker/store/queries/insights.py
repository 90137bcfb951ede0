"""What a problem's trials say for an explanation. The read is bounded, however many there are."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from tunefarm.core.schedule import Resources, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Observation
from tunefarm_tracker.store.schema import trials

MAX_READ = 1000


@dataclass(frozen=True)
class History:
    trials: int
    timed: Sequence[Observation]
    failures: Sequence[tuple[str, str]]
    resources: Resources | None


def history(connection: Connection, problem: Problem, schedule: Schedule) -> History:
    """Summarises a problem's trials, from a sample if there are very many. The resources are the schedule's."""
    own = trials.c.problem == problem.key
    columns = (trials.c[name] for name in ("config", "version", "outcome", "message", "latency_us", "yardstick_us"))
    query = select(*columns).where(own, trials.c.outcome.is_not(None), trials.c.set_aside.is_(None))
    rows = connection.execute(query.order_by(trials.c.schedule).limit(MAX_READ)).all()
    built = select(trials.c.resources).where(own, trials.c.schedule == schedule.digest, trials.c.resources.is_not(None))
    return History(
        len(rows) if len(rows) < MAX_READ else connection.execute(select(func.count()).where(own)).scalar_one(),
        [
            Observation(row.config, row.latency_us, row.yardstick_us)
            for row in rows
            if row.latency_us and row.version == schedule.version
        ],
        [(row.outcome, row.message or "") for row in rows if not row.latency_us],
        connection.scalar(built.limit(1)),
    )
