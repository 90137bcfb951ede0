"""Decides a job's final round, in which sample i of every contender comes from round i."""

import math
import statistics
from collections.abc import Mapping, Sequence

from tunefarm.core.schedule import Config
from tunefarm.core.speedups import Speedup, fastest_of
from tunefarm.core.trial import Measurement, Observation

MAX_FINALISTS = 8
_FINALIST_MARGIN = 1.15
_STANDARD_ERRORS_OVER_DEFAULT = 1.5
MAX_SLOWDOWN = 1.35
"""A final round that is slower than the trials by more than this was disturbed."""


def contenders(history: Sequence[Observation]) -> list[Config]:
    """Returns the fastest trials' schedules. The runner-up is always among them, in case the fastest fails."""
    ranked = sorted(((one.latency_us, one.config) for one in history if one.latency_us), key=lambda pair: pair[0])
    return [config for own_us, config in ranked[:MAX_FINALISTS] if own_us <= _FINALIST_MARGIN * ranked[:2][-1][0]]


def choose_winner(
    samples_us: Mapping[int, Sequence[float]], incumbent: int | None = None, default: int | None = None
) -> int:
    """Returns the fastest contender, if the default or an incumbent is not within the noise of it.

    An incumbent is harder to replace, since its users have it already. It does not stay if the default beats it.
    """

    def beats(one: int, other: int) -> bool:
        speedup = Speedup.of(samples_us[one], samples_us[other])
        return speedup.log > _STANDARD_ERRORS_OVER_DEFAULT * speedup.standard_error

    winner = fastest_of(samples_us)
    default = default if default in samples_us else None
    if default is not None and not beats(winner, default):
        winner = default
    if incumbent is None or incumbent not in samples_us or (default is not None and beats(default, incumbent)):
        return winner
    return winner if Speedup.of(samples_us[winner], samples_us[incumbent]).is_clear else incumbent


def paired_latency_us(own: Measurement, winner: Measurement) -> float | None:
    """Returns a contender's time on the winner's scale, which its own median is not if it left the round early."""
    if not (own.samples_us and winner.latency_us):
        return None
    return winner.latency_us * math.exp(Speedup.of(winner.samples_us, own.samples_us).log)


def slowdown(results: Mapping[int, Measurement], trials: Mapping[int, Observation]) -> float:
    """Returns how many times longer the contenders took in a final round than in their trials."""
    ratios = []
    for number in results.keys() & trials.keys():
        result, trial = results[number], trials[number]
        tried_us = {one.sizes: one.latency_us for one in trial.by_size}
        ratios += [one.latency_us / tried_us[one.sizes] for one in result.by_size if one.sizes in tried_us]
        if result.latency_us and trial.latency_us and not trial.by_size:
            ratios.append(result.latency_us / trial.latency_us)
    return statistics.median(ratios or [1.0])
