"""One job, from its wait for a device to its end. It can start again from the store at any moment."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from tunefarm.core.errors import DiskFullError, TunefarmError
from tunefarm.core.host.logs import about
from tunefarm.core.target import Problem
from tunefarm.core.trial import drift_corrected
from tunefarm.kernels.backends import outdated
from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker import metrics
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet import targets
from tunefarm_tracker.jobs.final_round import run_final_round
from tunefarm_tracker.jobs.pipeline import Pipeline
from tunefarm_tracker.jobs.range_final_round import run_range_final_round
from tunefarm_tracker.jobs.turns import Turns
from tunefarm_tracker.store import entries, jobs, problems, trials
from tunefarm_tracker.store.jobs import JobSpec
from tunefarm_tracker.workers import tasks
from tunefarm_tracker.workers.pool import RayFailedError

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_FINISHING = "timing the finalists again"
_MAX_RAY_FAILURES = 5


class JobRun:
    def __init__(
        self, context: TrackerContext, spec: JobSpec, turns: Turns, prepare: Callable[[JobSpec], Awaitable[None]]
    ) -> None:
        """`prepare` is called before each start."""
        self._context, self._database, self._turns, self._prepare = context, context.database, turns, prepare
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
        context, spec = self._context, await self._database.read(jobs.spec_of, self.spec.id)
        if spec is None:
            return
        await self._prepare(spec)
        problem = self.problem = await self._database.read(problems.with_choices, await self._await_device(spec))
        template, notes = tasks.template_of(problem), list(self._caveats(problem))
        await self._database.write(jobs.settle_on, spec.id, problem, template.name)
        if await self._database.write(trials.release_outdated, spec.id, template.version):
            spec = replace(spec, spent_s=0.0)
            notes.append(f"it started again, since an upgrade brought version {template.version} of {template.name}")
        waits = self._turns.is_taken(problem.key)
        self.doing = "waiting for an equal job, whose trials it will build on" if waits else ""
        async with self._turns.take(problem.key, spec.claim, self._give_way):
            past = await self._database.write(trials.reopen, spec.id, problem, spec.budget.remeasure)
            entry = await self._database.read(entries.find, problem)
            if entry and spec.budget.takes_cached:
                await self._database.write(jobs.finish, spec.id, entry.describe(spec.workload), "an equal job did it")
                return
            await self._database.write(jobs.update, spec.id, state="running")
            self.doing = ""
            pipeline, past = Pipeline(context, spec, problem, past), []
            pipeline.notes += notes
            try:
                async with context.workers.searching():
                    await pipeline.run()
                    self.doing = _FINISHING
                ending = context, spec, problem, drift_corrected(pipeline.history), pipeline.notes
                await (
                    run_range_final_round(*ending, pipeline.built)
                    if problem.workload.ranges
                    else run_final_round(*ending)
                )
            finally:
                context.learner.catch_up(template)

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
            members = self._context.fleet.scheduler.sessions.values()
            if problem := targets.problem_for(spec.workload, spec.target, spec.timing, members):
                return problem
            await self._context.fleet.await_new_device()
