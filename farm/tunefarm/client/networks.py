"""Tunes a model's workloads on one budget, in rounds of jobs that each build on the last."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tunefarm.client.jobs import Job
from tunefarm.core.budget import Budget
from tunefarm.core.errors import InputError, TunefarmError, UnreachableError
from tunefarm.core.network import Network, NetworkInfo, WorkloadInfo
from tunefarm.core.reports import ENDED_STATES, JobFailedError, JobInfo, ScheduleInfo
from tunefarm.core.workload import Workload
from tunefarm.search.sharing import FIRST_TRIALS, TuningTask, share_trials

_POLL_S = 0.25
_MIN_ROUND = 48
_MIN_ROUND_S = 3.0


@dataclass
class _WorkloadState:
    count: int
    best: ScheduleInfo | None
    jobs: list[str] = field(default_factory=list)
    trials: int = 0
    last_gain: float = 0.0
    closed: bool = False
    failure: str = ""

    @property
    def task(self) -> TuningTask:
        assert self.best and self.best.latency_us
        share = (self.best.gflops or 0) / (self.best.peak_gflops or math.inf)
        return TuningTask(self.count * self.best.latency_us, self.trials, share, self.last_gain)


class NetworkTuning:
    def __init__(
        self,
        network: Network,
        cached: Mapping[Workload, ScheduleInfo],
        submit: Callable[[Workload, Budget, str | None], Job],
        progress: Callable[[JobInfo], object] | None,
    ) -> None:
        """`submit` is given the target, once one is settled, so that all the workloads are tuned for the same."""
        self._network, self._submit, self._progress = network, submit, progress
        self._states = {one: _WorkloadState(count, cached.get(one)) for one, count in network.workloads.items()}
        self._target = next((schedule.target for schedule in cached.values()), None)
        self._outcomes: Counter[str] = Counter()
        self._spent_s, self._cancelled = 0.0, False

    def run(self, budget: Budget) -> NetworkInfo:
        """Measures every workload once, and then tunes in rounds that are each as large as all before them."""
        new = [one for one, state in self._states.items() if budget.remeasure or not state.best]
        if not budget.given:
            self._round(dict.fromkeys(new), budget)
            return self._report()
        each = max(1, min(FIRST_TRIALS, (budget.trials or math.inf) // max(1, len(new))))
        self._round(dict.fromkeys(new[: budget.trials], int(each)), budget)
        budget = replace(budget, remeasure=False)
        while not self._cancelled and self._has_time_for_a_round(budget):
            done = self._outcomes.total()
            trials = min(max(done, _MIN_ROUND), (budget.trials or math.inf) - done)
            if budget.seconds and done:  # Each workload's share holds only if the round has time to finish.
                trials = min(trials, math.ceil(done / self._spent_s * (budget.seconds - self._spent_s) * 1.5))
            tasks = {one: own.task for one, own in self._states.items() if own.best and not own.closed}
            if not (shares := share_trials(tasks, int(trials))):
                break
            self._round(shares, budget)
        return self._report()

    def _has_time_for_a_round(self, budget: Budget) -> bool:
        return not self._spent_s or (budget.seconds or math.inf) - self._spent_s > _MIN_ROUND_S

    def _round(self, shares: Mapping[Workload, int | None], budget: Budget) -> None:
        jobs: dict[Workload, Job] = {}
        seconds = budget.seconds and budget.seconds - self._spent_s
        try:
            for workload, trials in shares.items():
                try:
                    jobs[workload] = self._submit(
                        workload, replace(budget, trials=trials, seconds=seconds), self._target
                    )
                except InputError as error:
                    self._states[workload].failure, self._states[workload].closed = str(error), True
                    if all(one.failure for one in self._states.values()):
                        raise
            infos = self._await(jobs, budget)
        except KeyboardInterrupt:
            for job in jobs.values():
                with contextlib.suppress(TunefarmError):
                    job.cancel()
            raise
        for workload, info in infos.items():
            self._note(self._states[workload], info)

    def _await(self, jobs: Mapping[Workload, Job], budget: Budget) -> dict[Workload, JobInfo]:
        infos = {workload: job.info() for workload, job in jobs.items()}
        while running := [workload for workload, info in infos.items() if info.state not in ENDED_STATES]:
            started = time.monotonic()
            with contextlib.suppress(TimeoutError, JobFailedError):
                jobs[running[0]].wait(_POLL_S)
            with contextlib.suppress(UnreachableError):  # Waiting gives up on a tracker that stays away.
                infos |= {workload: jobs[workload].info() for workload in running}
            first = infos[running[0]]
            if not first.message.startswith(("waiting", "starting")):
                self._spent_s += time.monotonic() - started
            if self._progress:
                outcomes = sum((Counter(info.outcomes) for info in infos.values()), self._outcomes)
                whole = {"trials": budget.trials, "seconds": budget.seconds, "spent_s": self._spent_s}
                self._progress(replace(first, outcomes=outcomes, best=None, **whole))  # type: ignore[arg-type]
        return infos

    def _note(self, state: _WorkloadState, info: JobInfo) -> None:
        made = sum(info.outcomes.values())
        self._outcomes.update(info.outcomes)
        self._cancelled |= info.state == "cancelled"
        state.jobs += [info.job] if info.job else []
        state.trials += made
        state.closed = info.state != "done" or made < (info.trials or 0)
        state.failure = info.message if info.state == "failed" else ""
        if info.state == "done" and info.best:
            state.last_gain = max(0.0, 1 - _speed_up(state.best) / _speed_up(info.best))
            state.best, self._target = info.best, info.best.target

    def _report(self) -> NetworkInfo:
        tuned = [(own.count, own.best) for own in self._states.values() if own.best]
        after_us = sum(count * (best.latency_us or 0) for count, best in tuned)
        workloads = [
            WorkloadInfo(
                workload=str(workload),
                count=own.count,
                before_us=own.best.default_latency_us if own.best else None,
                after_us=own.best.latency_us if own.best else None,
                share=own.task.total_us / after_us if own.best else None,
                best=own.best,
                jobs=tuple(own.jobs),
                message=own.failure or ("" if own.best else "the budget did not reach it"),
            )
            for workload, own in self._states.items()
        ]
        failed = any(own.failure and not own.best for own in self._states.values())
        return NetworkInfo(
            state="cancelled" if self._cancelled else "failed" if failed else "done",
            outcomes=dict(self._outcomes),
            before_us=sum(count * (best.latency_us or 0) * _speed_up(best) for count, best in tuned),
            after_us=after_us,
            workloads=sorted(workloads, key=lambda one: -(one.share or 0)),
            left_out=self._network.left_out,
        )


def _speed_up(schedule: ScheduleInfo | None) -> float:
    """Returns the speedup over the default, which was timed beside it. Times of different rounds compare badly."""
    if schedule and schedule.default_latency_us and schedule.latency_us:
        return schedule.default_latency_us / schedule.latency_us
    return 1.0
