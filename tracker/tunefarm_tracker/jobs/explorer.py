"""Gives idle devices the shapes, near those that users ask for, about which the shared model is least sure."""

import asyncio
import logging
import secrets
from collections import defaultdict

from sqlalchemy import Connection

from tunefarm.core.budget import Budget
from tunefarm.core.errors import TunefarmError
from tunefarm.core.target import Device, Problem
from tunefarm.search.active_learning import novelty, shapes_near
from tunefarm.search.pool import MAX_PROBLEMS, ProblemTraits
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.jobs.verifier import any_can_take
from tunefarm_tracker.store.queries import pool
from tunefarm_tracker.store.tables import entries, jobs
from tunefarm_tracker.store.tables.jobs import JobSpec
from tunefarm_tracker.workers import tasks

log = logging.getLogger(__name__)

SUBMITTER = "(exploring)"
_PRECEDENCE = -1
"""A device takes any user's trial before one of these jobs'."""
_SWEEP_S = 2.0
_SHORTLIST = 6


class Explorer:
    def __init__(self, context: TrackerContext, running: Jobs) -> None:
        self._context, self._database, self._jobs = context, context.database, running
        self._settled: defaultdict[str, set[str]] = defaultdict(set)
        """These are each target's nearby problems that are tuned, or have had their one job."""
        self._used_up: dict[str, set[str]] = {}
        """For each target, the demand and the devices for which nothing was left to explore."""

    async def keep_exploring(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            for target, devices in self._jobs.devices().items():
                try:
                    await self._explore(target, devices)
                except TunefarmError as error:
                    log.warning("cannot explore on %s: %s", target, error)
                except Exception:
                    log.exception("cannot explore on %s", target)

    def _is_idle(self, devices: list[Device]) -> bool:
        return self._jobs.resumed and not self._jobs.wants(devices[0].target)

    async def _explore(self, target: str, devices: list[Device]) -> None:
        if not (self._is_idle(devices) and (asked := self._context.cache.demand.on(target))):
            return
        if (offer := {*(one.key for one in asked), *(one.id for one in devices)}) == self._used_up.get(target):
            return
        if not (shortlist := await self._database.read_much(self._most_novel, asked, devices)):
            self._used_up[target] = offer
            return
        scores = []
        for problem, distance in shortlist:
            self._settled[target].add(problem.key)  # If it has no schedule, it must not hold up the rest.
            model = await self._context.learner.model_for(tasks.template_of(problem), [])
            scores.append(distance * await self._context.workers.run_aside(tasks.disagreement, problem, model))
            self._settled[target].remove(problem.key)
        if self._is_idle(devices):
            problem = shortlist[scores.index(max(scores))][0]
            spec = JobSpec(secrets.token_hex(6), problem.workload, target, Budget(), SUBMITTER, _PRECEDENCE)
            await self._database.write(jobs.create, {spec.id: spec})
            self._settled[target].add(problem.key)
            self._jobs.start(spec)

    def _most_novel(
        self, connection: Connection, asked: list[Problem], devices: list[Device]
    ) -> list[tuple[Problem, float]]:
        """Returns the untuned problems that lie farthest from the pool, each with its distance."""
        near = {one.key: one for problem in asked for one in shapes_near(problem)}
        settled = self._settled[devices[0].target.name]
        settled &= near.keys()
        settled |= {key for key, one in near.items() if key not in settled and entries.find(connection, one)}
        untuned = [one for key, one in near.items() if key not in settled and any_can_take(devices, one.workload)]
        latest = pool.latest_problems(connection, None, MAX_PROBLEMS) if untuned else []
        pooled = [ProblemTraits.of(one) for one in latest if not one.workload.ranges]
        return sorted(((one, novelty(one, pooled)) for one in untuned), key=lambda pair: -pair[1])[:_SHORTLIST]
