"""How well scores rank trials, and whether a model has earned promotion."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tunefarm.core.reports import ModelReport, Quality
from tunefarm.core.workload import Array

_NOISE = 1.02
_MAX_TRIALS = 1500
MIN_SPEEDUPS = (1.03, 1.06, 1.1, 1.15, 1.25, 1.5)
_MIN_SHAPES = 3
_REGRESSION = 0.97
_MAX_REGRESSED_SHARE = 0.05


def ranking_quality(problems: Iterable[tuple[Array, Array]]) -> Quality | None:
    """Scores a ranking from each problem's scores and true speeds. Returns None if no two trials differ."""
    counts, pairs, firsts = [], [], []
    for all_scores, all_speeds in problems:
        stride = 1 + len(all_speeds) // _MAX_TRIALS
        scores, speeds = all_scores[::stride], all_speeds[::stride]
        faster = speeds[:, None] > _NOISE * speeds
        if faster.any():
            counts.append(len(speeds))
            pairs.append((1 + np.sign(scores[:, None] - scores)[faster].mean()) / 2)
            firsts.append(speeds[scores == scores.max()].mean() / speeds.max())
    return Quality(sum(counts), float(np.average(pairs, weights=counts)), float(np.mean(firsts))) if counts else None


def trusted_speedup(held_out: Sequence[tuple[float, float]]) -> float:
    """Returns the least predicted speedup over the default that has proved real, or infinity.

    Each held-out shape gives the predicted and the measured speedup of the model's first choice.
    """
    for least in MIN_SPEEDUPS:
        measured = np.array([real for predicted, real in held_out if predicted > least])
        if (
            len(measured) >= _MIN_SHAPES
            and np.median(measured) > _NOISE
            and np.mean(measured < _REGRESSION) <= _MAX_REGRESSED_SHARE
        ):
            return least
    return math.inf


def deserves_promotion(report: ModelReport) -> bool:
    """Says whether a model ranks no worse than the promoted one or, for the first, than the analytic policy."""
    ours, theirs = report.held_out, report.incumbent or report.analytic
    return ours is None or theirs is None or ours.pairs_in_order >= theirs.pairs_in_order
