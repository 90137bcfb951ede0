"""Tunes a model's workloads on one budget, in rounds of jobs that each build on the last."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tunefarm.client.window import MAX_OPEN, SEARCHING_AT_ONCE, JobWindow, Start
from tunefarm.core.budget import Budget
from tunefarm.core.errors import AccessDeniedError, TunefarmError
from tunefarm.core.network import Network, NetworkInfo, WorkloadInfo
from tunefarm.core.reports import JobInfo, ScheduleInfo
from tunefarm.core.workload import Workload
from tunefarm.search.task_scheduler import FIRST_TRIALS, TuningTask, share_trials

_MIN_ROUND = 48
_MIN_ROUND_S = 3.0
_FIRST_TRIAL_ONLY_S = 1e-3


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
        prepare: Callable[[Workload, Budget, str | None], Start],
        progress: Callable[[JobInfo], object] | None,
    ) -> None:
        """`prepare` is given the target, once one is settled, so that all the workloads are tuned for the same."""
        self._network, self._prepare, self._progress = network, prepare, progress
        self._states = {one: _WorkloadState(count, cached.get(one)) for one, count in network.workloads.items()}
        self._target = next((schedule.target for schedule in cached.values()), None)
        self._window = JobWindow[Workload](self._note, self._note_refusal)
        self._refusals = 0

    def run(self, budget: Budget) -> NetworkInfo:
        """Measures every workload once, and then tunes in rounds that are each as large as all before them."""
        new = [one for one, state in self._states.items() if budget.remeasure or not state.best]
        if not budget.given:
            self._round(dict.fromkeys(new), budget)
            return self._report()
        each = max(1, min(FIRST_TRIALS, (budget.trials or math.inf) // max(1, len(new))))
        self._round(dict.fromkeys(new[: budget.trials], int(each)), budget)
        budget = replace(budget, remeasure=False)
        while not self._window.cancelled and self._has_time_for_a_round(budget):
            done, spent_s = self._window.outcomes.total(), self._window.spent_s
            trials = min(max(done, _MIN_ROUND), (budget.trials or math.inf) - done)
            if budget.seconds and done and spent_s:  # Each workload's share holds only if the round has time to finish.
                trials = min(trials, math.ceil(done / spent_s * (budget.seconds - spent_s) * 1.5))
            tasks = {one: own.task for one, own in self._states.items() if own.best and not own.closed}
            if not (shares := share_trials(tasks, int(trials))):
                break
            self._round(shares, budget)
        return self._report()

    def _has_time_for_a_round(self, budget: Budget) -> bool:
        spent_s = self._window.spent_s
        return not spent_s or (budget.seconds or math.inf) - spent_s > _MIN_ROUND_S

    def _round(self, shares: Mapping[Workload, int | None], budget: Budget) -> None:
        def show(info: JobInfo) -> None:
            if self._progress:
                self._progress(replace(info, trials=budget.trials, seconds=budget.seconds))

        self._window.run(self._starts(shares, budget), show, SEARCHING_AT_ONCE if budget.seconds else MAX_OPEN)

    def _starts(self, shares: Mapping[Workload, int | None], budget: Budget) -> Iterator[tuple[Workload, Start]]:
        """A job gets the time that is left when its turn comes. A workload's first trial runs however late."""
        for workload, trials in shares.items():
            seconds = budget.seconds and max(budget.seconds - self._window.spent_s, _FIRST_TRIAL_ONLY_S)
            if seconds != _FIRST_TRIAL_ONLY_S or budget.remeasure or not self._states[workload].best:
                yield workload, self._prepare(workload, replace(budget, trials=trials, seconds=seconds), self._target)

    def _note_refusal(self, workload: Workload, error: TunefarmError) -> None:
        self._states[workload].failure, self._states[workload].closed = str(error), True
        self._refusals += 1
        if self._refusals == len(self._states) or isinstance(error, AccessDeniedError):
            raise error

    def _note(self, workload: Workload, info: JobInfo) -> None:
        state, made = self._states[workload], sum(info.outcomes.values())
        state.jobs += [info.job] if info.job else []
        state.trials += made
        state.closed = info.state != "done" or made < (info.trials or 0)
        state.failure = info.message if info.state == "failed" else ""
        if info.state == "done" and info.best:
            state.last_gain = max(0.0, 1 - _speedup(state.best) / _speedup(info.best))
            state.best, self._target = info.best, info.best.target

    def _report(self) -> NetworkInfo:
        tuned = [(own.count, own.best) for own in self._states.values() if own.best]
        after_us = sum(count * (best.latency_us or 0) for count, best in tuned)
        unreached = "it was cancelled" if self._window.cancelled else "the budget did not reach it"
        workloads = [
            WorkloadInfo(
                workload=str(workload),
                count=own.count,
                before_us=own.best.default_latency_us if own.best else None,
                after_us=own.best.latency_us if own.best else None,
                share=own.task.total_us / after_us if own.best else None,
                best=own.best,
                jobs=tuple(own.jobs),
                message=own.failure or ("" if own.best else unreached),
            )
            for workload, own in self._states.items()
        ]
        failed = any(own.failure and not own.best for own in self._states.values())
        return NetworkInfo(
            state="cancelled" if self._window.cancelled else "failed" if failed else "done",
            outcomes=dict(self._window.outcomes),
            before_us=sum(count * (best.latency_us or 0) * _speedup(best) for count, best in tuned),
            after_us=after_us,
            workloads=sorted(workloads, key=lambda one: -(one.share or 0)),
            left_out=self._network.left_out,
        )


def _speedup(schedule: ScheduleInfo | None) -> float:
    """Returns the speedup over the default, which was timed beside it. Times of different rounds compare badly."""
    if schedule and schedule.default_latency_us and schedule.latency_us:
        return schedule.default_latency_us / schedule.latency_us
    return 1.0
