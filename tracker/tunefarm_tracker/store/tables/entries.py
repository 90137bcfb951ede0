"""The schedule cache: the best verified kernel for each problem."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, bindparam, func, select

from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.ranges import breadth, schedule_within, sizes_within
from tunefarm.core.reports import RangeInfo, ScheduleInfo
from tunefarm.core.schedule import Build, Entrypoint, Schedule
from tunefarm.core.target import FLUSHED, WARM, Problem, Target
from tunefarm.core.trial import Origin, Outcome
from tunefarm.core.workload import Workload
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.schema import entries, problems, trials
from tunefarm_tracker.store.tables import artifacts, entry_history
from tunefarm_tracker.store.tables.problems import PROBLEM_COLUMNS, WITH_TARGETS, read_problem
from tunefarm_tracker.store.tables.scopes import Scope, best_of, default_digest
from tunefarm_tracker.store.tables.trials import of_default

_ENTRIES = select(entries, *PROBLEM_COLUMNS).select_from(WITH_TARGETS.join(entries))
_ROWS = select(entries).where(entries.c.problem == bindparam("key"))
_FIND = _ENTRIES.where(entries.c.problem == bindparam("key"))


@dataclass(frozen=True)
class Entry:
    problem: Problem
    schedule: Schedule
    entrypoint: Entrypoint
    source_digest: str
    binary_digest: str
    compiler: str
    origin: str
    figures: Mapping[str, Any]
    """These are the latency and what was timed beside it, under the names that `ScheduleInfo` has for them."""

    def describe(self, workload: Workload | None = None) -> ScheduleInfo:
        """Describes the entry for the workload that was asked for, which is its own or lies in its range."""
        own = self.problem.workload
        workload, figures = workload or own, dict(self.figures)
        figures["range"] = RangeInfo.from_data(figures.get("range"))
        figures.setdefault("gflops", own.flops / figures["latency_us"] / 1e3 or None)
        exact = ScheduleInfo(
            match="exact",
            verified=self.origin == Origin.MEASURED,
            origin=self.origin,
            template=self.schedule.template,
            config=self.schedule.config,
            workload=str(workload),
            target=self.problem.target.name,
            timing=self.problem.reported_timing,
            **figures,
        )
        return (
            schedule_within(exact, own.simplified(), workload)
            if own.ranges and own.digest != workload.digest
            else exact
        )


def save(
    connection: Connection, problem: Problem, schedule: Schedule, build: Build, device: str, figures: Mapping[str, Any]
) -> Entry:
    """Stores an entry. A user's other schedules stay, for narrower lists of values."""
    now, slot = stamp(connection), schedule.digest if problem.workload.custom else ""
    if warm := _warm_twin(problem):
        for row in connection.execute(_ROWS.where(entries.c.slot == slot), {"key": warm.key}).all():
            entry_history.withdraw(connection, row, device, now)
    rows = connection.execute(_ROWS, {"key": problem.key}).all()
    for row in rows:
        if row.slot == slot:
            entry_history.displace(connection, row, device)
    insert = entries.insert().values(
        problem=problem.key,
        slot=slot,
        template=schedule.template,
        version=schedule.version,
        config=dict(schedule.config),
        entrypoint=asdict(build.binary.entrypoint),
        source=artifacts.save(connection, build.source.encode()),
        binary=artifacts.save(connection, build.binary.content),
        compiler=build.compiler,
        origin=problem.target.origin,
        device=device,
        figures=dict(figures),
        updated_unix_s=now,
        verified_unix_s=now,
        scope=asdict(Scope.of_winner(problem, slot, figures["latency_us"], rows)) if slot else None,
    )
    connection.execute(insert)
    return _read(connection.execute(_FIND.where(entries.c.slot == slot), {"key": problem.key}).one(), problem)


def find(connection: Connection, problem: Problem) -> Entry | None:
    """Returns the problem's entry. Until a flushed problem has one, an entry that was timed warm answers for it."""
    warm = _warm_twin(problem)
    return _find(connection, problem) or (_find(connection, warm) if warm else None)


def find_range(connection: Connection, problem: Problem, widest: bool = False) -> Entry | None:
    """Returns the entry of a range that holds the problem's workload: the narrowest, which fits best, or the widest."""
    if not problem.workload.rangeable:
        return None
    alike = problems.c.variant == problem.workload.range_variant, problems.c.target == problem.target.name
    found = map(_read, connection.execute(_ENTRIES.where(*alike).order_by(entries.c.problem)))
    holding = [one for one in found if sizes_within(one.problem.workload.simplified(), problem.workload) is not None]
    return (max if widest else min)(holding, key=lambda one: breadth(one.problem.workload), default=None)


def _warm_twin(problem: Problem) -> Problem | None:
    return replace(problem, timing=WARM) if problem.timing == FLUSHED else None


def _find(connection: Connection, problem: Problem) -> Entry | None:
    rows = [row for row in connection.execute(_FIND, {"key": problem.key}) if problem.workload.allows(row.config)]
    if rows and problem.workload.judged_by_default:
        # The default is not in the key. An entry holds for it only if it was checked against it, or if the two were
        # known to agree when it was made.
        agreed = select(func.min(trials.c.finished_unix_s)).where(*of_default(problem), trials.c.outcome == Outcome.OK)
        since, default = connection.scalar(agreed) or math.inf, default_digest(problem)
        rows = [row for row in rows if Scope.of(row).defaults.get(default, row.verified_unix_s >= since)]
    return _read(best_of(rows), problem) if rows else None


def latest(connection: Connection, target: str, limit: int) -> list[Entry]:
    query = _ENTRIES.where(problems.c.target == target).order_by(entries.c.updated_unix_s.desc()).limit(limit)
    return list(map(_read, connection.execute(query)))


def fastest_of(connection: Connection, keys: Iterable[str] | Select[Any]) -> dict[str, Entry]:
    """Returns each problem's fastest entry, ignoring a user's lists of values."""
    found: defaultdict[str, list[Row[Any]]] = defaultdict(list)
    for row in connection.execute(_ENTRIES.where(entries.c.problem.in_(keys))):
        found[row.problem].append(row)
    return {key: _read(best_of(rows)) for key, rows in found.items()}


def repair(connection: Connection, entry: Entry, build: Build) -> None:
    artifacts.save(connection, build.binary.content)
    source = artifacts.save(connection, build.source.encode())
    own = (entries.c.problem == entry.problem.key) & (entries.c.binary == build.binary.digest)
    connection.execute(entries.update().where(own).values(source=source))


def remove(connection: Connection, entry: Entry) -> None:
    """Removes an entry for good, as when it is damaged."""
    for row in _rows_of(connection, entry):
        connection.execute(entries.delete().where(*_slot_of(row)))
        entry_history.forget(connection, row.problem, row.slot)


def reject(connection: Connection, entry: Entry, device: str) -> None:
    """Stops serving a user's entry that has failed on the device, except to other defaults that it agrees with."""
    for row in _rows_of(connection, entry):
        if scope := Scope.of(row).without_default(entry.problem):
            connection.execute(entries.update().where(*_slot_of(row)).values(scope=asdict(scope)))
        else:
            entry_history.withdraw(connection, row, device, stamp(connection))


def remove_all(connection: Connection, problem: Problem) -> None:
    for one in filter(None, (problem, _warm_twin(problem))):
        connection.execute(entries.delete().where(entries.c.problem == one.key))
        entry_history.forget(connection, one.key)


def _rows_of(connection: Connection, entry: Entry) -> Sequence[Row[Any]]:
    return connection.execute(_ROWS.where(entries.c.binary == entry.binary_digest), {"key": entry.problem.key}).all()


def _slot_of(row: Row[Any]) -> list[ColumnElement[bool]]:
    return [entries.c.problem == row.problem, entries.c.slot == row.slot]


def page(connection: Connection, after: str, size: int) -> list[tuple[str, ScheduleInfo]]:
    """Returns a page of problems, each with its fastest entry."""
    keys = select(entries.c.problem).where(entries.c.problem > after).distinct().order_by(entries.c.problem).limit(size)
    return [(key, entry.describe()) for key, entry in sorted(fastest_of(connection, keys).items())]


def page_of_relatives(
    connection: Connection, workload: Workload, targets: Iterable[Target], after: str, size: int
) -> list[tuple[str, Workload]]:
    """Returns a page of the tuned workloads, ranges too, that differ from this one in their sizes alone."""
    query = select(problems.c.key, problems.c.workload).where(
        problems.c.variant.in_({workload.variant, workload.range_variant}),
        problems.c.target.in_([one.name for one in targets]),
        problems.c.key.in_(select(entries.c.problem)),
        problems.c.key > after,
    )
    return [
        (key, workload_from_spec(spec)) for key, spec in connection.execute(query.order_by(problems.c.key).limit(size))
    ]


def _read(row: Row[Any], asked: Problem | None = None) -> Entry:
    entrypoint = Entrypoint.from_data(row.entrypoint)
    schedule = Schedule(row.template, row.version, row.config)
    return Entry(
        asked or read_problem(row), schedule, entrypoint, row.source, row.binary, row.compiler, row.origin, row.figures
    )
