"""Timing as a measurement: warm up, sample until stable or clearly slower, and keep the samples."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

Call = Callable[[], object]

WARM_UP_S = 0.25
_COLD_AFTER_S = 1.0
_SAMPLE_S = 2e-4
_TURN_S = 4e-3
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 200


def enough(samples_us: Sequence[float], spent_s: float, best_us: float | None) -> bool:
    count = len(samples_us)
    if best_us and min(samples_us) > 1.25 * best_us and (count >= 3 or spent_s > 0.05):
        return True
    if spent_s > 2 or (spent_s > 0.12 and count >= 3) or count >= 100:
        return True
    if count < 7 or spent_s < 0.015:
        return False
    low, middle, high = statistics.quantiles(samples_us, n=4)
    return high - low <= 0.015 * middle


def await_quiet(most_s: float = 0.4) -> None:
    """Waits for this process's other threads to sleep. Thread pools spin for a while after their last call."""
    give_up = time.monotonic() + most_s
    while time.monotonic() < give_up:
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


class Timer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._last_used = clock, -math.inf

    def measure(self, call: Call, best_us: float | None = None) -> list[float]:
        """Microseconds for each call. The caller has made one call already, which warmed the caches."""
        self._wake(call)
        started = self._clock()
        first = self._sample(call, 1)
        repeats = self._repeats(call, first, _SAMPLE_S)
        samples = [first] if first > 2e4 else [self._sample(call, repeats)]
        while not enough(samples, self._clock() - started, best_us):
            samples.append(self._sample(call, repeats))
        return samples

    def race(self, calls: Sequence[Call], seconds: float, settle: Call = lambda: None) -> list[list[float]]:
        """Times the calls in turns, so that drift meets them all alike. Each gets one sample in each round."""
        self._wake(calls[0])
        repeats = [self._repeats(call, self._sample(call, 1), _TURN_S) for call in calls]
        samples: list[list[float]] = [[] for _ in calls]
        started = self._clock()
        for rounds in range(1, _MOST_ROUNDS + 1):
            for place in range(len(calls)):
                index = (place + rounds) % len(calls)
                settle()
                if not samples[index] or samples[index][-1] < 5e4:
                    self._sample(calls[index], repeats[index])  # The previous turn left its own data in the caches.
                samples[index].append(self._sample(calls[index], repeats[index]))
            spent_s = self._clock() - started
            if spent_s > seconds and rounds >= (_LEAST_ROUNDS if spent_s < 10 * seconds else 3):
                break
        return samples

    def _wake(self, call: Call) -> None:
        """A device that has been idle runs slowly at first."""
        started = self._clock()
        if started - self._last_used > _COLD_AFTER_S:
            while self._clock() - started < WARM_UP_S:
                call()

    def _repeats(self, call: Call, once_us: float, span_s: float) -> int:
        if once_us < 20:  # So short a time is mostly the clock's own.
            once_us = self._sample(call, 20)
        return max(1, round(span_s * 1e6 / once_us))

    def _sample(self, call: Call, repeats: int) -> float:
        started = self._clock()
        for _ in range(repeats):
            call()
        self._last_used = self._clock()
        return max(self._last_used - started, 1e-9) * 1e6 / repeats
