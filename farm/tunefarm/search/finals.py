"""Decides a job's final round, in which sample i of every contender comes from round i."""

import math
import statistics
from collections.abc import Mapping, Sequence

_MIN_SPEEDUP = 0.01
_STANDARD_ERRORS = 3.0
# A median's standard error is 1.2533 sigma / sqrt(n), and sigma is 1.4826 median absolute deviations.
_ERROR_PER_DEVIATION = 1.2533 * 1.4826


def choose_winner(samples_us: Mapping[int, Sequence[float]], incumbent: int | None = None) -> int:
    """Returns the fastest contender, except that an incumbent stays unless it is beaten by more than the noise."""
    typical = [statistics.median(one_round) for one_round in zip(*samples_us.values(), strict=False)]
    fastest = max(samples_us, key=lambda contender: statistics.median(_log_speedups(samples_us[contender], typical)))
    if incumbent is None or incumbent not in samples_us:
        return fastest
    speedups = _log_speedups(samples_us[fastest], samples_us[incumbent])
    speedup = statistics.median(speedups)
    error = _ERROR_PER_DEVIATION * statistics.median(abs(one - speedup) for one in speedups) / math.sqrt(len(speedups))
    return fastest if speedup > _MIN_SPEEDUP + _STANDARD_ERRORS * error else incumbent


def _log_speedups(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Returns the log speedup in each round. A ratio within a round cancels whatever slowed the whole round."""
    return [math.log(other / own) for own, other in zip(ours, theirs, strict=False)]
