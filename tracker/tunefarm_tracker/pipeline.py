"""A job's search. Proposing, compiling and measuring overlap, so that no device waits for a round to end."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Build, Config, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Observation, Outcome, run_limit_s, steadied
from tunefarm_tracker import tasks
from tunefarm_tracker.parts import Parts
from tunefarm_tracker.scheduler import Queue, Work
from tunefarm_tracker.store import jobs, trials
from tunefarm_tracker.store.jobs import Order
from tunefarm_tracker.store.trials import PastTrial

_HOPELESS_AFTER = 8
_HINTS = 2
_TICK_S = 0.2
_SAVE_EVERY_S = 1.0
_LAST_REPORTS_S = 2.0


class Pipeline:
    def __init__(self, parts: Parts, order: Order, problem: Problem, past: Sequence[PastTrial]) -> None:
        self._parts, self._order, self._problem, self._space = parts, order, problem, tasks.space_of(problem)
        self._default, self._default_tried = self._space.schedule(self._space.default()), asyncio.Event()
        past = [trial for trial in past if not self._deserves_another_try(trial)]
        self.history: list[Observation] = []
        self.spent_s, self.exhausted = order.spent_s, False
        self.warnings: list[str] = []
        self._own = [(trial.outcome, trial.message) for trial in past if trial.job == order.id]
        self._taken = {trial.schedule.digest for trial in past}
        self._binaries = {trial.binary for trial in past}
        self._queue = Queue(problem, order.budget.run_timeout_s or run_limit_s(problem.workload))
        self._any_works = False
        for trial in past:
            if self._space.owns(trial.schedule) and trial.outcome is not Outcome.LOST:
                self._observe(trial.observation)
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight, self._proposing = 0, False

    def _deserves_another_try(self, trial: PastTrial) -> bool:
        if trial.job == self._order.id or trial.outcome is Outcome.OK:
            return False
        new_limit = trial.outcome is Outcome.RUN_TIMEOUT and self._order.budget.run_timeout_s is not None
        return new_limit or trial.schedule == self._default

    async def run(self) -> None:
        """Spends the budget. Raises if nothing works."""
        hints = [config for _, config in await self._parts.cache.neighbours(self._problem, _HINTS)]
        if self._default.digest in self._taken:
            if any(trial.latency_us and trial.config == self._default.config for trial in self.history):
                build = await self._parts.workers.run(tasks.build, self._problem, self._default.config)
                self._queue.yardstick = None if isinstance(build, Measurement) else build.binary
            self._default_tried.set()
        try:
            await self._spend(hints)
            self._parts.fleet.scheduler.withdraw(self._queue)
            while self._tasks:
                await self._tick()
        finally:
            await self._wind_down()
        if not self._any_works:
            raise TunefarmError(self._why_nothing_worked())

    async def _spend(self, hints: Sequence[Config]) -> None:
        saved = time.monotonic()
        while (left := self._order.budget.trials_left(len(self._own), self.spent_s)) > 0:
            if (self.exhausted and not self._tasks) or (not self._any_works and len(self._own) >= _HOPELESS_AFTER):
                return
            devices = self._parts.fleet.scheduler.takers(self._problem)
            window = self._window(devices)
            count = min(left, window) - self._in_flight
            if count >= max(1, min(window // 2, left - self._in_flight)) and not (self._proposing or self.exhausted):
                self._proposing = True
                self._spawn(self._propose(count, hints))
            before = time.monotonic()
            await self._tick()
            self.spent_s += (time.monotonic() - before) * bool(devices)
            if time.monotonic() - saved > _SAVE_EVERY_S:
                saved = time.monotonic()
                await self._parts.database.write(jobs.update, self._order.id, spent_s=self.spent_s)

    def _window(self, devices: int) -> int:
        """Candidates under way at once: enough to keep all hands busy, and few enough to learn from each."""
        wanted = 8 + 2 * min(self._parts.workers.count, 4 * max(1, devices))
        return max(2 * devices + 2, min(wanted, (self._order.budget.most_trials or 4 * wanted) // 4))

    async def _tick(self) -> None:
        done, _ = await asyncio.wait(self._tasks, timeout=_TICK_S, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            self._tasks.remove(task)
            task.result()

    def _spawn(self, step: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(asyncio.create_task(step))

    async def _propose(self, count: int, hints: Sequence[Config]) -> None:
        model = await self._parts.learner.model(self._space, self.warnings)
        seed = f"{self._order.id if self._order.budget.seed is None else self._order.budget.seed}/{len(self._taken)}"
        known = steadied(self.history), set(self._taken), hints
        configs = await self._parts.workers.run(tasks.propose, self._problem, *known, model, count, seed)
        self._proposing, self.exhausted = False, not configs
        for schedule in map(self._space.schedule, [] if self._queue.withdrawn else configs):
            self._taken.add(schedule.digest)
            self._in_flight += 1
            self._spawn(self._try(schedule))

    async def _try(self, schedule: Schedule) -> None:
        build = await self._parts.workers.run(tasks.build, self._problem, schedule.config)
        result = await self._measure(schedule, build)
        self._in_flight -= 1
        if schedule == self._default:
            self._queue.yardstick = self._queue.yardstick if result and result.latency_us else None
            self._default_tried.set()
        if result is None:
            return
        self._own.append((result.outcome, "" if result.latency_us else result.message))
        if result.outcome is not Outcome.LOST:
            resources = build.resources if isinstance(build, Build) else None
            self._observe(Observation(schedule.config, result.latency_us, result.yardstick_us, resources))
            self._parts.learner.count_trial(self._space)

    def _observe(self, trial: Observation) -> None:
        self.history.append(trial)
        self._any_works |= trial.latency_us is not None
        if trial.latency_us and trial.yardstick_us:
            self._queue.best_ratio = min(trial.latency_us / trial.yardstick_us, self._queue.best_ratio or 1)

    async def _measure(self, schedule: Schedule, build: Build | Measurement) -> Measurement | None:
        """None if no trial came of it: its binary is an earlier schedule's, or the budget ran out."""
        database, identity = self._parts.database, (self._order.id, self._problem, schedule)
        if isinstance(build, Measurement):
            await database.write(trials.add_unbuilt, *identity, build)
            return build
        # The default is the yardstick for all the others, so they wait until it is known to be sound.
        if schedule == self._default:
            self._queue.yardstick = build.binary
        else:
            await self._default_tried.wait()
            if build.binary.digest in self._binaries or self._queue.withdrawn:
                return None
        self._binaries.add(build.binary.digest)
        trial = await database.write(trials.add, *identity, build)
        finished = await self._parts.fleet.run(self._queue, Work({trial: build.binary}))
        return finished.report.results[trial] if finished else None

    async def _wind_down(self) -> None:
        self._parts.fleet.scheduler.withdraw(self._queue)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        give_up = time.monotonic() + _LAST_REPORTS_S
        while self._parts.fleet.holds(self._queue) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
        await self._parts.database.write(jobs.update, self._order.id, spent_s=self.spent_s)
        self._parts.learner.catch_up(self._space)

    def _why_nothing_worked(self) -> str:
        if not self._own:
            return "every schedule for this workload has failed in earlier jobs; `tunefarm trials JOB` says how"
        outcome, message = self._own[0]
        return (
            f"none of {len(self._own)} trials gave a working kernel; the first was {outcome}: {tasks.summary(message)}"
        )
