"""The task scheduler, which gives each trial of a model's budget to the workload where it should save most time."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")

FIRST_TRIALS = 4
_MIN_TRIALS = 4
_MAX_STEPS_EACH = 256
_HALF_GAIN_TRIALS = 16
"""A search finds about half of the possible gain in this many trials."""
_MIN_HEADROOM, _MAX_HEADROOM = 0.02, 0.5


@dataclass(frozen=True)
class TuningTask:
    total_us: float
    """This is the workload's time, summed over all of its calls."""
    trials: int
    share_of_peak: float = 0.0
    last_gain: float = 0.0
    """This is the fraction of the workload's time that its latest job saved."""

    def gain_us(self, more: int) -> float:
        """Returns the time that one trial is expected to save, once `more` others have run."""
        headroom = min(max(1 - self.share_of_peak, _MIN_HEADROOM), _MAX_HEADROOM) + self.last_gain
        return self.total_us * headroom * _HALF_GAIN_TRIALS / (_HALF_GAIN_TRIALS + self.trials + more) ** 2


def share_trials(tasks: Mapping[Key, TuningTask], trials: int) -> dict[Key, int]:
    """Splits trials greedily among workloads. A job has a fixed cost, so each gets a few trials or none."""
    keys, shares = list(tasks), dict.fromkeys(tasks, 0)
    best_first = [(-tasks[key].gain_us(0), place) for place, key in enumerate(keys)]
    heapq.heapify(best_first)
    step = max(_MIN_TRIALS, trials // (_MAX_STEPS_EACH * len(keys) or 1))
    while trials > 0 and keys:
        key, count = keys[place := best_first[0][1]], min(trials, step)
        shares[key], trials = shares[key] + count, trials - count
        heapq.heapreplace(best_first, (-tasks[key].gain_us(shares[key]), place))
    return {key: count for key, count in shares.items() if count}
