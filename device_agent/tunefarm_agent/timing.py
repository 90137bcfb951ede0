"""Timing as a measurement: warm up, sample until stable or clearly slower, and keep the samples."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tunefarm.core.speedups import Speedup, fastest_of
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.workload import Workload

Sampler = Callable[[int], float]
"""A sampler runs a kernel the given number of times, and returns the microseconds per call."""

WARM_UP_S = 0.25
OVERHEAD_S = 1.0
"""Warming up and sampling may add this much to a trial, however fast its kernel."""
FINAL_ROUND_S = 2.5
BRIEF = 0.01
"""This share of a trial's time is for a finalist that is being verified. Its real times come from the race."""
_COLD_AFTER_S = 1.0
_SAMPLE_S = 5e-4
_TURN_S = 4e-3
_WAKING_S = 8e-3
_MIN_ROUNDS, _MAX_ROUNDS = 7, 500
_PRECISE = 0.005
"""A median is precise enough with this standard error, as a fraction of it."""
_CONTENDING = 0.02
_ROUNDS_A_CUT = 12
_MIN_FINAL_S = 0.3
_REFERENCES_SHARE = 0.25
_MIN_REFERENCE_TURNS = 3
_SHORT_CALL_US = 1000


@dataclass(frozen=True)
class Race:
    """A final round's times."""

    kernels: Sequence[Measurement]
    probes: Sequence[Measurement]
    library: Measurement | None
    library_name: str


def has_enough_samples(samples: Sequence[float], spent_s: float, best: float | None) -> bool:
    """Decides whether to stop sampling. The samples and the best so far are times, or ratios to one baseline.

    Only a contender for the best is sampled until its median is precise.
    """
    count = len(samples)
    if best and min(samples) > 1.15 * best and (count >= 3 or spent_s > 0.05):
        return True
    if spent_s > 2 or (spent_s > 0.15 and count >= 3) or count >= 100:
        return True
    if count < _MIN_ROUNDS or spent_s < 0.02:
        return False
    behind = Speedup.of([best or 1.0] * count, samples)
    return behind.standard_error <= _PRECISE or (bool(best) and behind.log > _CONTENDING + 3 * behind.standard_error)


def still_contending(samples_us: Mapping[int, Sequence[float]]) -> list[int]:
    """Returns the fastest of a final round's kernels, and those that more rounds may yet tell apart from it."""
    leader = fastest_of(samples_us)
    leads = {number: Speedup.of(samples_us[leader], own) for number, own in samples_us.items()}
    close = [number for number, lead in leads.items() if not lead.is_clear]
    return close if any(leads[number].standard_error > _PRECISE / 2 for number in close) else [leader]


def _is_out_of_time(rounds: int, spent_s: float, seconds: float) -> bool:
    """A race runs over its time to get enough rounds, and makes do with fewer for very slow kernels."""
    return spent_s > seconds and rounds >= (_MIN_ROUNDS if spent_s < 10 * seconds else 3)


def on_host(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> Sampler:
    def sample(repeats: int) -> float:
        started = clock()
        for _ in range(repeats):
            call()
        return (clock() - started) * 1e6 / repeats

    return sample


def restoring(sampler: Sampler, restore: Callable[[], None], workload: Workload) -> Sampler:
    """Restores a kernel's `inout` arguments before each sample, so that their values drift only within one."""

    def sample(repeats: int) -> float:
        restore()
        return sampler(repeats)

    return sample if any(argument.role == "inout" for argument in workload.arguments) else sampler


def await_quiet(max_s: float = 0.4) -> None:
    """Waits for this process's other threads to sleep. Thread pools spin for a while after their last call."""
    give_up = time.monotonic() + max_s
    while time.monotonic() < give_up:
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


class Timer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._last_used = clock, -math.inf

    def measure(
        self, kernel: Sampler, baseline: Sampler | None = None, best_ratio: float | None = None, share: float = 1.0
    ) -> Measurement:
        """Times a kernel, interleaved with the baseline. The caller has made one call, which warmed the caches.

        A range's trial gives each of its sizes a `share` of the usual time.
        """
        self._warm_up(kernel)
        started, repeats = self._clock(), self._repeats(kernel, _SAMPLE_S)
        samples_us: list[float] = []
        ratios: list[float] = []
        best = best_ratio if baseline else None
        while not ratios or not has_enough_samples(ratios, (self._clock() - started) / share, best):
            samples_us.append(self._sample(kernel, repeats))
            ratios.append(samples_us[-1] / (self._sample(baseline, repeats) if baseline else 1))
        baseline_us = statistics.median(samples_us) / statistics.median(ratios) if baseline else None
        return Measurement(Outcome.OK, tuple(samples_us), baseline_us=baseline_us)

    def race(
        self, kernels: Sequence[Sampler], seconds: float, settle: Callable[[], None] | None = None
    ) -> list[Measurement]:
        """Times the kernels interleaved, so that drift affects all alike. Each gets one sample in each round."""
        self._warm_up(kernels[0])
        share = min(1, seconds / FINAL_ROUND_S)
        repeats = [self._repeats(kernel, max(_SAMPLE_S, _TURN_S * share)) for kernel in kernels]
        samples: list[list[float]] = [[] for _ in kernels]
        started, order = self._clock(), list(range(len(kernels)))
        for rounds in range(1, _MAX_ROUNDS + 1):
            random.Random(rounds).shuffle(order)
            for index in order:
                if settle:
                    self._hand_over(settle, kernels[index])
                    repeats[index] = self._repeats(kernels[index], _TURN_S) if rounds == 1 else repeats[index]
                elif not samples[index] or samples[index][-1] < 5e4 * share:
                    self._sample(kernels[index], repeats[index])  # The previous turn left its own data in the caches.
                samples[index].append(self._sample(kernels[index], repeats[index]))
            if _is_out_of_time(rounds, self._clock() - started, seconds):
                break
        return [Measurement(Outcome.OK, tuple(samples_us)) for samples_us in samples]

    def knock_out(
        self,
        kernels: Sequence[Sampler],
        references: Sequence[Sampler],
        seconds: float,
        settle: Callable[[], None] | None,
    ) -> list[Measurement]:
        """A race in which a kernel that is clearly slower drops out, and which ends once it is decided.

        Turns are as short as a trial's samples, so that few are cut into by other work. The `references`, which are
        only reported, take turns between the rounds, and other thread pools `settle` around each.
        """
        self._warm_up(kernels[0])
        repeats = [self._repeats(kernel, _SAMPLE_S) for kernel in kernels]
        samples: list[list[float]] = [[] for _ in kernels]
        beside: list[list[float]] = [[] for _ in references]
        started, contending, aside_s = self._clock(), list(range(len(kernels))), 0.0
        for rounds in range(1, _MAX_ROUNDS + 1):
            for index in random.Random(rounds).sample(contending, len(contending)):
                if not samples[index] or samples[index][-1] < _SHORT_CALL_US:
                    self._sample(kernels[index], 1)  # The previous turn left its own data in the caches.
                samples[index].append(self._sample(kernels[index], repeats[index]))
            spent_s = (now := self._clock()) - started
            if references and (rounds <= _MIN_REFERENCE_TURNS or aside_s < _REFERENCES_SHARE * spent_s):
                for reference, own in zip(references, beside, strict=True):
                    self._hand_over(settle, reference)
                    own.append(self._sample(reference, self._repeats(reference, _SAMPLE_S)))
                self._hand_over(settle, kernels[contending[0]])
                aside_s += self._clock() - now
            if rounds % _ROUNDS_A_CUT == 0 and spent_s > min(seconds, _MIN_FINAL_S):
                contending = still_contending({index: samples[index] for index in contending})
                if len(contending) == 1:
                    break
            if _is_out_of_time(rounds, spent_s, seconds):
                break
        return [Measurement(Outcome.OK, tuple(samples_us)) for samples_us in (*samples, *beside)]

    def _hand_over(self, settle: Callable[[], None] | None, kernel: Sampler) -> None:
        """Lets other thread pools fall asleep, and wakes the kernel's. Cores that slept are slow at first."""
        if settle:
            settle()
        started = self._clock()
        self._sample(kernel, 1)
        while settle and self._clock() - started < _WAKING_S:
            self._sample(kernel, 1)

    def _warm_up(self, kernel: Sampler) -> None:
        """Warms up a device that has been idle, since it runs slowly at first."""
        started = self._clock()
        if started - self._last_used > _COLD_AFTER_S:
            repeats = self._repeats(kernel, _TURN_S)
            while self._clock() - started < WARM_UP_S:
                self._sample(kernel, repeats)

    def _repeats(self, kernel: Sampler, span_s: float) -> int:
        once_us = self._sample(kernel, 1)
        if once_us < 50:  # So short a time is largely the clock's own.
            once_us = self._sample(kernel, 20)
        return max(1, round(span_s * 1e6 / once_us))

    def _sample(self, kernel: Sampler, repeats: int) -> float:
        latency_us = kernel(repeats)
        self._last_used = self._clock()
        return max(latency_us, 1e-3)
