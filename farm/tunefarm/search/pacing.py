"""When a search asks for trials, for how many, and when it stops early. Jobs and replays share these."""

import statistics
from collections.abc import Sequence

_PATIENCE, _GUIDED_PATIENCE = 48, 24
_MIN_IMPROVEMENT, _CLEAR_IMPROVEMENT = 1.02, 1.06
_NEAR_PEAK = 0.96
_LEADERS = 3


def trials_wanted(known: int, pending: int, left: int, devices: int = 1, workers: int = 1) -> int:
    """Returns how many trials to propose now: enough to keep devices and compilers busy, and early on no more."""
    compilers = min(workers, 4 * max(1, devices))
    if devices <= 1 < compilers:  # A compile takes longer than a trial, so the device would wait for most of the time.
        return max(0, min(left, compilers + 1 + min(known // 32, 8)) - pending)
    depth = min(8, 2 + 2 * (known // (16 * max(1, devices))))  # Late in a long job, leases may be fuller.
    window = depth * max(0, devices - 1) + compilers // 3 + max(1, min(known // 8, 8 + 2 * compilers))
    count = min(left, window) - pending
    batch = window // 4 if devices > 1 else (window + 1) // 2  # Many devices would run dry while half is made.
    return count if count >= max(1, min(batch, left - pending)) else 0


def patience(trials: int, guided: bool) -> int:
    """Returns how many trials may pass without a gain. A `guided` search tries the likeliest schedules first."""
    return max(_GUIDED_PATIENCE, trials // 3) if guided else max(_PATIENCE, trials // 2)


def has_plateaued(latencies_us: Sequence[float | None], guided: bool = False) -> bool:
    """Decides early stopping: whether the best time has gone long without improving.

    A guided search measures many near the best, so one of them is sure to be lucky. Unless it is far ahead, the
    runner-up's time counts.
    """
    before = latencies_us[: -patience(len(latencies_us), guided)]
    earlier, now = (sorted(filter(None, part))[: _LEADERS if guided else 1] for part in (before, latencies_us))
    if not earlier or earlier[0] > _CLEAR_IMPROVEMENT * now[0]:
        return False
    return statistics.median(earlier) <= _MIN_IMPROVEMENT * statistics.median(now)


def is_near_peak(shares_of_peak: Sequence[float]) -> bool:
    """Decides early stopping: whether two trials agree that there is almost nothing left to gain."""
    return sum(share >= _NEAR_PEAK for share in shares_of_peak) >= 2
