"""A job's search. Proposing, compiling and measuring overlap, so that no device waits for a round to end."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Build, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Observation, Outcome, drift_corrected, run_limit_s
from tunefarm.core.wording import summary
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.model.training_log import Scores
from tunefarm.search.pacing import has_plateaued, is_near_peak, patience, trials_wanted
from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker import metrics
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet.leases import Queue, Work
from tunefarm_tracker.jobs.rounds import Rounds
from tunefarm_tracker.learning.policy import Guidance
from tunefarm_tracker.learning.trial_log import TrialLog
from tunefarm_tracker.store.batching import Batcher
from tunefarm_tracker.store.tables import jobs, trials
from tunefarm_tracker.store.tables.jobs import JobSpec
from tunefarm_tracker.store.tables.trials import PastTrial
from tunefarm_tracker.workers import tasks

_HOPELESS_AFTER = 8
_MAX_REPEATS = 100
_MAX_HISTORY = 512
_MAX_BUILT = 64
_FEW_TRIALS = 8
_SHARE_TO_CONFIRM, _MAX_SHARE = 0.88, 1.01
_TRIALS_FOR_A_PACE = 4
_RANGE_LIMITS = 3
"""A range's trial may take so many times as long as one of its largest timed size."""
_TICK_S = 0.2
_SAVE_EVERY_S = 1.0
_LAST_REPORTS_S = 2.0


class Pipeline:
    def __init__(
        self, context: TrackerContext, spec: JobSpec, problem: Problem, past: Sequence[PastTrial], notes: list[str]
    ) -> None:
        self._context, self._spec, self._problem, self._space = context, spec, problem, tasks.space_of(problem)
        self._default = self._space.schedule(self._space.default()) if self._space.has_baseline else None
        self._default_tried = asyncio.Event()
        past = [trial for trial in past if self._space.owns(trial.schedule) and not self._deserves_another_try(trial)]
        self.history: list[Observation] = []
        self._spent_s, self._exhausted = spec.spent_s, False
        self._notes, self.rounds = notes, Rounds(context, spec, problem)
        self._stops_early, self._default_share = spec.budget.stops_early or not spec.budget.given, 0.0
        """The default's share of the device's peak is measured for a job that may stop early."""
        self.built: dict[Schedule, Build] = {}
        """These are the kernels of the latest trials, for the final round."""
        self._own = [(trial.outcome, trial.message) for trial in past if trial.job == spec.id]
        self._taken = {trial.schedule.digest for trial in past}
        self._binaries = {trial.binary for trial in past if problem.workload.allows(trial.schedule.config)}
        timed, limit_s = [], run_limit_s(problem.workload)
        if isinstance(space := self._space, RangeSpace):
            timed, limit_s = space.tried, _RANGE_LIMITS * run_limit_s(space.workload.at(space.timed[-1]))
        self._queue = Queue(problem, spec.budget.run_timeout_s or limit_s, spec.claim, timed_sizes=dict.fromkeys(timed))
        self._any_works, self._known = False, 0
        self._duplicates = self._repeats = 0
        """These count schedules whose binary was an earlier one's, in all and in a row. They use no budget."""
        self._default_works = any(one.outcome is Outcome.OK and one.schedule == self._default for one in past)
        # The first trial is the default's. If an upgrade has changed that, earlier ratios are to another baseline.
        rebased = next((one.schedule for one in past if one.outcome is Outcome.OK), self._default) != self._default
        for trial in past:
            if trial.outcome is not Outcome.LOST:
                stale = rebased and trial.job != spec.id
                self._observe(replace(trial.observation, baseline_us=None) if stale else trial.observation)
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: list[asyncio.Task[None]] = []
        self._task_ended = asyncio.Event()
        self._pending: dict[Schedule, tuple[Guidance, Scores]] = {}
        self._guidance: Guidance | None = None
        self._proposing = False
        self._adder = Batcher(context.database, functools.partial(trials.add, job=spec.id, problem=problem))
        self._compile_seconds = metrics.COMPILE_SECONDS.labels(metrics.device_class(problem.target))
        self._template = tasks.template_of(problem)
        # A log counts each context's trials from 0, so a resumed job gets a new one.
        self._log = TrialLog(context.learner, problem, spec.id + (f"+{len(self._own)}" if self._own else ""))

    def _deserves_another_try(self, trial: PastTrial) -> bool:
        if trial.job == self._spec.id or trial.outcome is Outcome.OK:
            return False
        new_limit = trial.outcome is Outcome.RUN_TIMEOUT and self._spec.budget.run_timeout_s is not None
        return new_limit or trial.schedule == self._default

    async def run(self) -> None:
        """Spends the budget. Raises if nothing works."""
        if self._default is None:
            self._default_tried.set()
        elif self._default.digest in self._taken:
            if self._default_works:
                build = await self._context.workers.run(tasks.build, self._problem, self._default.config)
                self._queue.baseline = None if isinstance(build, Measurement) else build.binary
            self._default_tried.set()
        # A range has no one roofline, and a user's count of operations may be wrong.
        long = self._spec.budget.trials_left(0, 0) > _FEW_TRIALS
        if self._stops_early and long and not (self._space.opaque or self._problem.workload.ranges):
            self._spawn(self._measure_roofline())
        try:
            await self._spend()
            self._context.fleet.scheduler.withdraw(self._queue)
            while self._tasks:
                await self._tick()
        finally:
            await self._wind_down()
        if not self._any_works:
            raise TunefarmError(self._why_nothing_worked())

    async def _spend(self) -> None:
        scheduler, saved, counted, devices = self._context.fleet.scheduler, time.monotonic(), -math.inf, 0
        scheduler.open(self._queue)
        while (left := self._spec.budget.trials_left(len(self._own), self._spent_s)) > 0 and not self._should_stop():
            if time.monotonic() - counted > _TICK_S:  # Counting a large fleet after every trial would be costly.
                devices, counted = scheduler.fair_devices(self._queue), time.monotonic()
            compilers = 1 if self._problem.target.recorded else self._context.workers.count
            count = trials_wanted(self._known, len(self._pending), left, devices, compilers)
            if count and not (self._proposing or self._exhausted):
                self._proposing = True
                self._spawn(self._propose(count))
            before = time.monotonic()
            await self._tick()
            if devices:
                self._spent_s += time.monotonic() - before
            if time.monotonic() - saved > _SAVE_EVERY_S:
                saved = time.monotonic()
                self._context.workers.expect(self._work_left_s(left))
                await self._context.database.write(jobs.update, self._spec.id, spent_s=self._spent_s)

    def _should_stop(self) -> bool:
        if self._exhausted and not self._tasks:
            duplicates = (
                f", and {self._duplicates} compiled to kernels that were measured already" if self._duplicates else ""
            )
            self._notes.append(f"no untried schedule was left{duplicates}")
        elif self._repeats >= _MAX_REPEATS:
            self._notes.append(f"{_MAX_REPEATS} schedules in a row compiled to kernels that were measured already")
        elif self._stops_early and (reason := self._why_more_will_not_pay()):
            self._notes.append(f"{reason}; --trials or --seconds tunes further")
        else:
            # A recording may hold any number of failures in a row, and they cost nothing.
            return not self._any_works and len(self._own) >= _HOPELESS_AFTER and self._space.has_baseline
        return True

    def _why_more_will_not_pay(self) -> str:
        speedups = [one.baseline_us / one.latency_us for one in self.history if one.latency_us and one.baseline_us]
        if is_near_peak([self._default_share * speedup for speedup in speedups]):
            return "the best time was near the device's peak"
        latencies_us = [trial.latency_us for trial in drift_corrected(self.history)]
        return "the best time had plateaued" if has_plateaued(latencies_us, self._space.guided) else ""

    def _work_left_s(self, left: int) -> float:
        """Returns how long the search is likely to go on, at its pace so far."""
        if len(self._own) < _TRIALS_FOR_A_PACE:
            return 0.0
        trials = min(left, patience(self._known, self._space.guided)) if self._stops_early else left
        return min(trials * self._spent_s / len(self._own), (self._spec.budget.seconds or math.inf) - self._spent_s)

    async def _measure_roofline(self) -> None:
        await self._default_tried.wait()
        if self._queue.baseline and not self._queue.withdrawn:
            share = await self.rounds.share_of_peak(baseline := self._queue.baseline)
            if share > _SHARE_TO_CONFIRM:  # A disturbed probe would make the peak seem near.
                share = min(share, await self.rounds.share_of_peak(baseline))
            self._default_share = share if share <= _MAX_SHARE else 0.0

    async def _tick(self) -> None:
        """Waits for a step to end, and raises what it raised."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TICK_S):
                await self._task_ended.wait()
        self._task_ended.clear()
        while self._ended:
            self._tasks.remove(task := self._ended.pop())
            task.result()

    def _spawn(self, step: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(step))
        task.add_done_callback(self._note_end)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._ended.append(task)
        self._task_ended.set()

    async def _propose(self, count: int) -> None:
        guidance = self._guidance = await self._context.learner.guidance(self._problem, self._notes, self._guidance)
        seed = f"{self._spec.id if self._spec.budget.seed is None else self._spec.budget.seed}/{len(self._taken)}"
        known = drift_corrected(self.history), [schedule.config for schedule in self._pending], set(self._taken)
        with metrics.SEARCH_SECONDS.time():
            picks = await self._context.workers.run(tasks.propose, self._problem, guidance, *known, count, seed)
        self._proposing, self._exhausted = False, not picks
        for config, scores in [] if self._queue.withdrawn else picks:
            schedule = self._space.schedule(config)
            self._taken.add(schedule.digest)
            self._pending[schedule] = guidance, scores
            self._spawn(self._try(schedule))

    async def _try(self, schedule: Schedule) -> None:
        with self._compile_seconds.time():
            build = await self._context.workers.run(tasks.build, self._problem, schedule.config)
        result = await self._measure(schedule, build)
        if result and result.latency_us and isinstance(build, Build):
            self.built = dict([*self.built.items(), (schedule, build)][-_MAX_BUILT:])
        chosen_by = self._pending.pop(schedule)
        if schedule == self._default:
            self._queue.baseline = self._queue.baseline if result and result.latency_us else None
            if self._queue.baseline is None and result and self._problem.workload.judged_by_default:
                self._context.fleet.scheduler.withdraw(self._queue)
                raise TunefarmError(
                    f"the default schedule, whose output is the reference, failed ({result.outcome}: "
                    f"{summary(result.message)}); fix it, list other values first, or give expected data"
                )
            self._default_tried.set()
        if result is None:
            return
        self._own.append((result.outcome, "" if result.latency_us else result.message))
        if result.outcome is not Outcome.LOST:
            resources = build.resources if isinstance(build, Build) else None
            self._observe(
                Observation(schedule.config, result.latency_us, result.baseline_us, resources, result.by_size)
            )
            self._log.add(schedule.config, *chosen_by, result)
            self._context.learner.count_trial(self._template)

    def _observe(self, trial: Observation) -> None:
        self.history.append(trial)
        self._known += 1
        if len(self.history) > 2 * _MAX_HISTORY:  # The search needs only the fastest and the latest.
            earlier = sorted(
                self.history[:-_MAX_HISTORY], key=lambda one: (one.latency_us or math.inf) / (one.baseline_us or 1)
            )
            self.history = earlier[: _MAX_HISTORY // 4] + self.history[-_MAX_HISTORY:]
        self._any_works |= trial.latency_us is not None
        if trial.latency_us and trial.baseline_us:
            self._queue.best_ratio = min(trial.latency_us / trial.baseline_us, self._queue.best_ratio or 1)
        best_ratios = self._queue.timed_sizes
        for one in trial.by_size:
            if one.baseline_us and one.sizes in best_ratios:
                best_ratios[one.sizes] = min(one.latency_us / one.baseline_us, best_ratios[one.sizes] or 1)

    async def _measure(self, schedule: Schedule, build: Build | Measurement) -> Measurement | None:
        """Runs a trial. Returns None if its binary is an earlier schedule's, or if the budget ran out."""
        # The default is the baseline for all the others, so they wait until it is known to work.
        if schedule != self._default:
            await self._default_tried.wait()
        if isinstance(build, Measurement):
            await self._context.database.write(trials.add_unbuilt, self._spec.id, self._problem, schedule, build)
            metrics.count_trials(self._problem.target, [build.outcome])
            return build
        if schedule == self._default:
            self._queue.baseline = build.binary
        elif build.binary.identity in self._binaries or self._queue.withdrawn:
            self._duplicates, self._repeats = self._duplicates + 1, self._repeats + 1
            return None
        self._repeats = 0
        self._binaries.add(build.binary.identity)
        trial = await self._adder.add((schedule, build))
        finished = await self._context.fleet.run(self._queue, Work({trial: build.binary}))
        return finished.report.results[trial] if finished else None

    async def _wind_down(self) -> None:
        self._context.fleet.scheduler.withdraw(self._queue)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._log.close()
        give_up = time.monotonic() + _LAST_REPORTS_S
        while self._context.fleet.holds(self._queue) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
        with contextlib.suppress(StoreDownError):  # It must not take the place of a cancellation.
            await self._context.database.write(jobs.update, self._spec.id, spent_s=self._spent_s)

    def _why_nothing_worked(self) -> str:
        if not self._own:
            return "every schedule for this workload has failed in earlier jobs; `tunefarm trials JOB` says how"
        outcome, message = self._own[0]
        return f"none of {len(self._own)} trials gave a working kernel; the first was {outcome}: {summary(message)}"
