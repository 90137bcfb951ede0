"""One job, from its wait for a device to its end. It can start again from the store at any moment."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tunefarm.core.errors import DiskFullError, TunefarmError
from tunefarm.core.host.logs import about
from tunefarm.core.schedule import Config
from tunefarm.core.target import Problem
from tunefarm.core.trial import Observation, drift_corrected
from tunefarm.kernels.backends import outdated
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.search.finals import contenders
from tunefarm.search.variants import finalists
from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker import metrics
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet import targets
from tunefarm_tracker.jobs.final_round import Ending, run_final_round
from tunefarm_tracker.jobs.pipeline import Pipeline
from tunefarm_tracker.jobs.range_final_round import run_range_final_round
from tunefarm_tracker.jobs.rounds import Rounds
from tunefarm_tracker.jobs.slots import Slots
from tunefarm_tracker.jobs.turns import Turns
from tunefarm_tracker.store.tables import entries, imported_schedules, jobs, problems, trials
from tunefarm_tracker.store.tables.jobs import JobSpec
from tunefarm_tracker.workers import tasks
from tunefarm_tracker.workers.pool import RayFailedError

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_FINISHING = "timing the finalists again"
_IN_LINE = "waiting for its submitter's earlier jobs"
_MAX_RAY_FAILURES = 5


@dataclass(frozen=True)
class Gates:
    """What jobs wait at, in this order."""

    starting: asyncio.Semaphore
    """A thousand jobs may start or wake at once. They pass here in turn, so that calls are answered in between."""
    turns: Turns
    slots: Slots


class JobRun:
    def __init__(
        self, context: TrackerContext, spec: JobSpec, gates: Gates, prepare: Callable[[JobSpec], Awaitable[None]]
    ) -> None:
        """`prepare` is called before each start."""
        self._context, self._database, self._gates, self._prepare = context, context.database, gates, prepare
        self.spec, self.doing = spec, ""
        self.problem: Problem | None = None
        self._attempt: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._run())

    def restart(self) -> None:
        """Cancels the current attempt, at most once. Its `cancelling()` cannot tell, as that counts timeouts too."""
        attempt, self._attempt = self._attempt, None
        if attempt and not self.task.cancelling():
            attempt.cancel()

    def _give_way(self) -> None:
        if self.doing != _FINISHING:
            self.restart()

    @property
    def in_line(self) -> bool:
        return self.doing == _IN_LINE

    def wait_reason(self) -> str:
        """Says why no device can work for the job, or nothing if one can."""
        spec, problem = self.spec, self.problem
        asked, timing = (problem.target.name, problem.timing) if problem else (spec.target, spec.timing)
        return targets.wait_reason(spec.workload, asked, self._context.fleet.scheduler.sessions.values(), timing)

    async def _run(self) -> None:
        with about(job=self.spec.id):
            log.info("tuning %s for %r", self.spec.workload, self.spec.submitter)
            try:
                await self._retry()
                log.info("done")
                metrics.JOBS_ENDED.labels("done").inc()
                return
            except TunefarmError as error:
                message = str(error)
                log.warning("failed: %s", message)
            except Exception as error:
                message = f"the tracker met a bug ({type(error).__name__}); please report it, with the tracker's log"
                log.exception("failed")
            with contextlib.suppress(StoreDownError):  # It then stays unfinished, and is started again.
                await self._database.write(jobs.update, self.spec.id, state="failed", message=message)
                metrics.JOBS_ENDED.labels("failed").inc()

    async def _retry(self) -> None:
        ray_failures, complaint = 0, ""
        while True:
            try:
                attempt = self._attempt = asyncio.create_task(self._tune())
                await attempt
                return
            except asyncio.CancelledError:
                if self.task.cancelling():
                    raise
            except (StoreDownError, DiskFullError, RayFailedError) as error:
                ray_failures += isinstance(error, RayFailedError)
                if ray_failures >= _MAX_RAY_FAILURES:
                    raise
                if str(error) != complaint:
                    log.warning("waiting to go on: %s", complaint := str(error))
                self.doing = f"waiting: {error}"
                await asyncio.sleep(_RETRY_S * max(1, ray_failures))

    async def _tune(self) -> None:
        async with self._gates.starting:
            if (spec := await self._database.read(jobs.spec_of, self.spec.id)) is None:
                return
            await self._prepare(spec)
        problem = self.problem = await self._await_device(spec)
        if spec.precedence >= 0 and not spec.verifies:
            self._context.cache.demand.note(problem)
        waits = self._gates.turns.is_taken(problem.key)
        self.doing = "waiting for an equal job, whose trials it will build on" if waits else ""
        async with self._gates.turns.take(problem.key, spec.claim, self._give_way):
            self.doing = _IN_LINE
            owner = spec.submitter, spec.verifies
            async with self._gates.slots.take(problem.target.name, owner, spec.budget.priority):
                self.doing = ""
                await self._work(spec, await self._database.read(problems.with_choices, problem))

    async def _work(self, spec: JobSpec, problem: Problem) -> None:
        template, notes = tasks.template_of(problem), list(self._caveats(problem))
        await self._database.write(jobs.settle_on, spec.id, problem, None if spec.verifies else template.name)
        if await self._database.write(trials.release_outdated, spec.id, template.version):
            spec = replace(spec, spent_s=0.0)
            notes.append(f"it started again, since an upgrade brought version {template.version} of {template.name}")
        past = await self._database.write(trials.reopen, spec.id, problem, spec.budget.remeasure)
        entry = await self._database.read(entries.find, problem)
        if entry and spec.budget.takes_cached and not spec.verifies:
            await self._database.write(jobs.finish, spec.id, entry.describe(spec.workload), "an equal job did it")
            return
        await self._database.write(jobs.update, spec.id, state="running")
        async with self._gates.starting:  # Finding the default takes a tenth of a second, and the space keeps it.
            await asyncio.to_thread(tasks.check_space, problem)
        if spec.verifies:
            self.doing = _FINISHING
            imported = await self._database.read(imported_schedules.to_verify, spec.id, template)
            notes.insert(0, "it was imported")
            await self._finish(Ending(spec, problem, imported, notes, Rounds(self._context, spec, problem)))
            return
        pipeline, past = Pipeline(self._context, spec, problem, past, notes), []
        try:
            await pipeline.run()
            self.doing, history = _FINISHING, drift_corrected(pipeline.history)
            ranked = _promising(problem, history)
            await self._finish(Ending(spec, problem, ranked, notes, pipeline.rounds, history, pipeline.built))
        finally:
            self._context.learner.catch_up(template)

    async def _finish(self, ending: Ending) -> None:
        await (run_range_final_round if ending.problem.workload.ranges else run_final_round)(self._context, ending)

    def _caveats(self, problem: Problem) -> Iterator[str]:
        if bundle := self._context.learner.policy.under_training:
            if bundle.template != tasks.template_of(problem).name:
                yield f"the model under training is for {bundle.template}, so it took no part"
            elif reason := outdated(bundle.template, bundle.template_version):
                yield reason
        if problem.timing != Problem(problem.workload, problem.target).timing:
            yield "it was timed with a warm L2, since an older release began it or ran its trials"

    async def _await_device(self, spec: JobSpec) -> Problem:
        while True:
            async with self._gates.starting:
                await asyncio.sleep(0)
                members = self._context.fleet.scheduler.sessions.values()
                if problem := targets.problem_for(spec.workload, spec.target, spec.timing, members):
                    return problem
            await self._context.fleet.await_new_device()


def _promising(problem: Problem, history: Sequence[Observation]) -> list[Config]:
    if isinstance(space := tasks.space_of(problem), RangeSpace):
        return finalists(space, history)
    return contenders(history)
