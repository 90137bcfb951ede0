"""Times some of a job's kernels in turns on one device, beside probes of its limits."""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tunefarm.core.explanation import beats
from tunefarm.core.ranges import Sizes
from tunefarm.core.schedule import Binary
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Observation, run_limit_s
from tunefarm.kernels import backends
from tunefarm.search.finals import MAX_SLOWDOWN, slowdown
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet.dispatch import Report
from tunefarm_tracker.fleet.leases import Queue, Work
from tunefarm_tracker.store.tables.jobs import JobSpec

_ATTEMPTS = 3
_PAUSE_S = 0.5
_RANGE_LIMITS = 4
"""Verifying every edge of a range may take so many times as long as a trial at its upper end."""


@dataclass(frozen=True)
class _Probes:
    peak: Binary | None = None
    flops: int = 0
    memory: Binary | None = None


@dataclass(frozen=True)
class Round:
    device: str
    report: Report
    slowdown: float | None = None
    """If every attempt was disturbed, this one took so many times as long as the trials."""


class Rounds:
    def __init__(self, context: TrackerContext, spec: JobSpec, problem: Problem) -> None:
        self._context, self._spec, self._problem = context, spec, problem
        self._probes: _Probes | None = None

    async def run(
        self,
        binaries: Mapping[int, Binary],
        trials: Mapping[int, Observation],
        *,
        baseline: Binary | None = None,
        timed: Sequence[Sizes] = (),
        without_library: bool = False,
    ) -> Round:
        """A round that is much slower than its kernels' `trials` is run again, and the least disturbed one counts."""
        probes, attempts = await self._built_probes(), []
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt * _PAUSE_S)
            queue = Queue(self._problem, self._limit_s, self._spec.claim, None, baseline)
            queue.timed_sizes = dict.fromkeys(timed)
            try:
                work = Work(binaries, True, probes.peak, probes.memory, without_library)
                finished = await self._context.fleet.run(queue, work)
            finally:
                self._context.fleet.scheduler.withdraw(queue)
            assert finished
            results: Mapping[int, Measurement] = finished.report.results
            # A failure is never timed away, so the kernel that failed ends the attempts.
            if (slower := slowdown(results, trials)) <= MAX_SLOWDOWN or not all(
                results[number].samples_us for number in binaries
            ):
                return Round(finished.device, finished.report)
            attempts.append(Round(finished.device, finished.report, slower))
        return min(attempts, key=lambda one: one.slowdown or 0)

    async def limits(
        self, report: Report, binary: Binary, result: Measurement, baseline: Binary | None = None
    ) -> dict[str, float | None]:
        """Returns the device's limits from a round's probes, which are timed once more if the winner has beaten one.

        A probe's fastest sample counts, since other work on the host only adds time.
        """
        workload, reports = self._problem.workload, [report]
        runs = [(workload.at(one.sizes).flops, one.latency_us) for one in result.by_size]
        peak_gflops, memory_us = self._limits_in(reports)
        floors = [
            (latency_us, max(flops / (peak_gflops or math.inf) / 1e3, memory_us or 0))
            for flops, latency_us in runs or [(workload.flops, result.latency_us or 0)]
        ]
        if any(beats(*one) for one in floors):
            timed = [one.sizes for one in result.by_size[:1]]
            reports.append(
                (await self.run({0: binary}, {}, baseline=baseline, timed=timed, without_library=True)).report
            )
        return dict(zip(("peak_gflops", "memory_floor_us"), self._limits_in(reports), strict=True))

    def _limits_in(self, reports: Sequence[Report]) -> tuple[float | None, float | None]:
        peak_us = _fastest_us(one.peak_probe for one in reports)
        return self._peak_gflops(peak_us), _fastest_us(one.memory_probe for one in reports)

    def _peak_gflops(self, peak_us: float | None) -> float | None:
        return self._probes.flops / peak_us / 1e3 if self._probes and self._probes.peak and peak_us else None

    async def share_of_peak(self, binary: Binary) -> float:
        """Returns the kernel's speed as a fraction of the device's arithmetic peak, or 0 if either is unknown."""
        report = (await self.run({0: binary}, {}, without_library=True)).report
        latency_us = report.results[0].latency_us
        peak_gflops = self._peak_gflops(report.peak_probe.latency_us if report.peak_probe else None)
        return self._problem.workload.flops / latency_us / 1e3 / peak_gflops if latency_us and peak_gflops else 0.0

    @property
    def _limit_s(self) -> float:
        given_s, usual_s = self._spec.budget.run_timeout_s, run_limit_s(self._problem.workload)
        return max(given_s or 0, _RANGE_LIMITS * usual_s) if self._problem.workload.ranges else given_s or usual_s

    async def _built_probes(self) -> _Probes:
        problem = self._problem
        if self._probes is None and not problem.target.recorded:
            source, flops = backends.peak_probe(problem)
            sources = [source] if problem.workload.ranges else [source, backends.memory_probe(problem)]
            builds = (self._context.workers.run(backends.build_source, problem.target, one) for one in sources)
            peak, *memory = [build.binary for build in await asyncio.gather(*builds)]
            self._probes = _Probes(peak, flops, *memory)
        return self._probes or _Probes()


def _fastest_us(probes: Iterable[Measurement | None]) -> float | None:
    return min((sample for one in probes if one for sample in one.samples_us), default=None)
