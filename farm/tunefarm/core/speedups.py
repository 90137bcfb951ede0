"""Compares kernels that were timed in turns. A ratio within a round cancels whatever slowed the whole round."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

# A median's standard error is 1.2533 sigma / sqrt(n), and sigma is 1.4826 median absolute deviations.
_ERROR_PER_DEVIATION = 1.2533 * 1.4826
_MIN_SPEEDUP = 0.01
_STANDARD_ERRORS = 3.0


@dataclass(frozen=True)
class Speedup:
    log: float
    """This is the median, over the rounds that both took part in, of the logarithm of the speedup."""
    standard_error: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> Self:
        logs = [math.log(other / own) for own, other in zip(ours, theirs, strict=False)]
        median = statistics.median(logs)
        deviation = statistics.median(abs(one - median) for one in logs)
        return cls(median, _ERROR_PER_DEVIATION * deviation / math.sqrt(len(logs)))

    @property
    def is_clear(self) -> bool:
        return self.log > _MIN_SPEEDUP + _STANDARD_ERRORS * self.standard_error


def fastest_of(samples_us: Mapping[int, Sequence[float]]) -> int:
    """Returns the fastest of the contenders that lasted the most rounds."""
    rounds = max(map(len, samples_us.values()))
    lasted = {contender: own for contender, own in samples_us.items() if len(own) == rounds}
    typical = [statistics.geometric_mean(one_round) for one_round in zip(*lasted.values(), strict=True)]
    return max(lasted, key=lambda contender: Speedup.of(lasted[contender], typical).log)
