"""Answers queries: an exact entry, else a tuned range, else a tuned neighbour's schedule, else a prediction."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from tunefarm.core.errors import CacheMissError, InputError
from tunefarm.core.ranges import RangeUse
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Binary, Build, Config
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Origin
from tunefarm.core.workload import Workload
from tunefarm.kernels.range_space import RangeSpace
from tunefarm_tracker.cache.demand import Demand
from tunefarm_tracker.cache.neighbours import Neighbours
from tunefarm_tracker.learning.learner import Learner
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.tables import artifacts, entries
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.store.tables.problems import with_choices
from tunefarm_tracker.workers import tasks
from tunefarm_tracker.workers.pool import Workers

log = logging.getLogger(__name__)

_SUITS = 0.9
_FINDERS: Mapping[RangeUse, Sequence[Callable[[Connection, Problem], Entry | None]]] = {
    RangeUse.NEVER: [entries.find],
    RangeUse.ALLOWED: [entries.find, entries.find_range],
    RangeUse.ONLY: [functools.partial(entries.find_range, widest=True)],
}


@dataclass(frozen=True)
class Answer:
    schedule: ScheduleInfo
    build: Build | None
    entry: Entry | None = None


class Cache:
    def __init__(self, database: Database, workers: Workers, learner: Learner) -> None:
        self._database, self._workers, self._learner = database, workers, learner
        self.neighbours, self.demand = Neighbours(), Demand()

    async def query(
        self,
        workload: Workload,
        targets: Sequence[Target],
        exact: bool,
        with_build: bool,
        warnings: list[str],
        ranges: RangeUse = RangeUse.NEVER,
    ) -> Answer:
        """Returns the best kind of match that any of the targets has, from the first that has it."""
        problems = [Problem(workload, target) for target in targets]
        self.demand.note(problems[0])
        for find, problem in itertools.product(_FINDERS[ranges], problems):
            entry = await self._database.read(find, problem)
            build = await self.build_of(entry, warnings) if entry and with_build else None
            if entry and (build or not with_build):
                return Answer(entry.describe(workload), build, entry)
        if exact:
            aim = f" --target {targets[0].device_class}" if targets[0].kind.accelerator else ""
            miss = f"{workload} is not tuned for {targets[0].name}; run `tunefarm tune {workload}{aim}`"
            raise CacheMissError("; ".join([*warnings, miss]))
        await check_space(self._workers, problems[0])
        for problem in [] if workload.recorded or workload.ranges else problems:
            if neighbour := await self._database.read(self.neighbours.nearest, problem, tasks.template_of(problem)):
                theirs = neighbour.problem, neighbour.schedule.config
                if config := await self._workers.run_for_caller(_borrow, problem, *theirs):
                    return await self._guess(problem, config, neighbour.problem.workload, with_build)
        problem = await self._database.read(with_choices, problems[0])
        config = await self._workers.run_for_caller(
            tasks.predict, problem, await self._learner.guidance(problem, warnings)
        )
        return await self._guess(problem, config, None, with_build)

    async def remove(self, workload: Workload, targets: Sequence[Target]) -> ScheduleInfo:
        found = list(filter(None, [await self._database.read(entries.find, Problem(workload, one)) for one in targets]))
        if not found:
            raise CacheMissError(f"the cache has no entry for {workload} there; `tunefarm cache` lists them")
        if len(found) > 1:
            names = ", ".join(entry.problem.target.name for entry in found)
            raise InputError(f"{workload} is tuned for several targets; choose one with --target: {names}")
        await self._database.write(entries.remove_all, found[0].problem)
        log.info("removed %s for %s from the cache", workload, found[0].problem.target.name)
        return found[0].describe(workload)

    async def build_of(self, entry: Entry, warnings: list[str]) -> Build | None:
        """Loads an entry's kernel. A damaged one is rebuilt if that gives the same bytes, and is otherwise dropped."""
        source = await self._database.read(artifacts.load, entry.source_digest)
        content = await self._database.read(artifacts.load, entry.binary_digest)
        if source and content:
            return Build(Binary(entry.entrypoint, content), source.decode(), entry.compiler)
        problem, space = entry.problem, tasks.space_of(entry.problem)
        build = None
        if (current := space.owns(entry.schedule)) or source:  # An earlier version's config cannot be rendered.
            again = space.render(entry.schedule.config if current else space.default())
            if current and isinstance(space, RangeSpace) and (whole := entry.describe().range):
                again = space.join(whole.variants, whole.table)
            again = replace(again, text=source.decode() if source else again.text, entrypoint=entry.entrypoint)
            build = await self._workers.run_for_caller(tasks.build_now, problem.target, again)
        if build and build.binary.digest == entry.binary_digest:
            await self._database.write(entries.repair, entry, build)
            warnings.append(f"the stored kernel for {problem.workload} was damaged, and has been rebuilt")
        else:
            build = None
            await self._database.write(entries.remove, entry)
            warnings.append(f"the stored kernel for {problem.workload} was damaged, and has left the cache")
        log.warning("%s", warnings[-1])
        return build

    async def _guess(self, problem: Problem, config: Config, neighbour: Workload | None, with_build: bool) -> Answer:
        space = tasks.space_of(problem)
        schedule = ScheduleInfo(
            match="nearest" if neighbour else "predicted",
            verified=False,
            latency_us=None,
            origin=Origin.PREDICTED,
            template=space.template,
            config=config,
            workload=str(problem.workload),
            target=problem.target.name,
            neighbour=str(neighbour) if neighbour else None,
        )
        build = await self._workers.run_for_caller(_build, problem, config) if with_build else None
        return Answer(schedule, build)


async def check_space(workers: Workers, problem: Problem) -> None:
    """Raises if the problem has no schedule. Only a user's space must be searched for one."""
    if problem.workload.custom:
        await workers.run_for_caller(tasks.check_space, problem)
    elif not problem.target.recorded:
        await workers.run_for_caller(tasks.template_of, problem)


def _borrow(problem: Problem, neighbour: Problem, config: Config) -> Config | None:
    """Adapts a neighbour's schedule, unless the analytic policy finds that it suits this problem far less."""
    ours, theirs = tasks.space_of(problem), tasks.space_of(neighbour)
    adapted = ours.adapt(config)
    kept = 1.0 if ours.opaque else ours.estimate(adapted) / theirs.estimate(theirs.adapt(config))
    # Finding the defaults is slow, so they are asked only whether a loss is the shape's own.
    suits = kept >= _SUITS or kept >= _SUITS * ours.default_estimate / theirs.default_estimate
    return adapted if suits else None


def _build(problem: Problem, config: Config) -> Build:
    return tasks.build_now(problem.target, tasks.space_of(problem).render(config))
