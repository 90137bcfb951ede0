"""What the model learns: each schedule's speed as a share of the best one's, for the same workload and target."""

from collections.abc import Iterable, Sequence

import numpy as np

from tunefarm.core.workload import Array
from tunefarm.model.booster import Booster, Features


def relative_speeds(latencies_us: Sequence[float | None]) -> Array:
    """1 for the fastest and 0 for a failure, so that problems of any size and on any device can be pooled."""
    best = min((latency for latency in latencies_us if latency), default=0.0)
    return np.array([best / latency if latency else 0.0 for latency in latencies_us])


def importance(speeds: Array) -> Array:
    """Errors among fast schedules cost the most, since only those are ever chosen."""
    return np.asarray(0.2 + speeds**2)


def train_shared(problems: Iterable[tuple[Sequence[Features], Sequence[float | None]]]) -> Booster:
    """One model from the features and latencies of several problems."""
    rows: list[Features] = []
    labels = []
    for features, latencies_us in problems:
        rows += features
        labels.append(relative_speeds(latencies_us))
    speeds = np.concatenate(labels)
    return Booster.fit(rows, speeds, importance(speeds), rounds=80, depth=6)
