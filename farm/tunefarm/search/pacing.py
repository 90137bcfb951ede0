"""When a search asks for trials, for how many, and when it stops early. Jobs and replays share these."""

from collections.abc import Sequence

_PATIENCE = 48
_REAL_GAIN = 1.02


def trials_wanted(known: int, pending: int, left: int, devices: int = 1, workers: int = 1) -> int:
    """Returns how many trials to propose now: enough to keep devices and compilers busy, and early on no more."""
    compilers = min(workers, 4 * max(1, devices))
    depth = min(8, 2 + 2 * (known // (16 * max(1, devices))))  # Late in a long job, leases may be fuller.
    window = depth * max(0, devices - 1) + compilers // 3 + max(1, min(known // 8, 8 + 2 * compilers))
    count = min(left, window) - pending
    batch = window // 4 if devices > 1 else (window + 1) // 2  # Many devices would run dry while half is made.
    return count if count >= max(1, min(batch, left - pending)) else 0


def has_plateaued(latencies_us: Sequence[float | None]) -> bool:
    """Decides early stopping: whether the best time has gone long without improving."""
    patience = max(_PATIENCE, len(latencies_us) // 2)
    earlier, lately = (list(filter(None, part)) for part in (latencies_us[:-patience], latencies_us[-patience:]))
    return bool(earlier) and min(earlier) <= _REAL_GAIN * min(lately, default=min(earlier))
