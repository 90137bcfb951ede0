"""What a problem's trials say: which knobs mattered, and why some failed."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tunefarm.core.explanation import Failures, KnobEffect
from tunefarm.core.schedule import Config, Value
from tunefarm.core.trial import Observation, Origin, drift_corrected
from tunefarm.core.wording import spelt, summary
from tunefarm.kernels.space import Space

MIN_TRIALS = 12
_MAX_KNOBS = 5
_MAX_VALUES = 24
_NOISE = 1.03
_RIDGE_PENALTY = 2.0
"""This ridge penalty shrinks a value's effect as if it had been seen in so many more trials with no effect."""
_MAX_GROUPS = 8


def measured_effects(trials: Sequence[Observation], origin: str, winners: Sequence[Config] = ()) -> list[KnobEffect]:
    """Fits all knobs' effects on log time together, by backfitting, since a search changes several at once.

    Values are compared with those of the `winners`: a tuned schedule, a range's variants, or else the fastest trial.
    """
    timed = [trial for trial in drift_corrected(trials) if trial.latency_us]
    logs = np.log([trial.latency_us or 1 for trial in timed])
    winners = winners or [timed[int(logs.argmin())].config]
    labels = {name: _labels([trial.config[name] for trial in timed]) for name in timed[0].config}
    groups = {name: _rows([own[trial.config[name]] for trial in timed]) for name, own in labels.items()}
    effects = {name: dict.fromkeys(own, 0.0) for name, own in groups.items()}
    residuals = logs - statistics.fmean(logs)
    for name in list(groups) * 8:
        for label, rows in groups[name].items():
            residuals[rows] += effects[name][label]
            effects[name][label] = float(residuals[rows].sum() / (len(rows) + _RIDGE_PENALTY))
            residuals[rows] -= effects[name][label]
    chosen = {name: [own[one[name]] for one in winners if one.get(name) in own] for name, own in labels.items()}
    return _largest(effects, chosen, origin)


def predicted_effects(space: Space, config: Config, variants: Sequence[Config] = ()) -> list[KnobEffect]:
    """Estimates, by the analytic policy, what it would cost to change one knob to a value that no variant has."""
    effects, own = {}, space.estimate(config)
    for knob in space.free_knobs:
        changed = (space.repair({**config, knob.name: value}) for value in knob.values[:_MAX_VALUES])
        costs = {spelt(one[knob.name]): math.log(own / space.estimate(one)) for one in changed}
        effects[knob.name] = {value: cost for value, cost in costs.items() if cost > 0} | {
            spelt(config[knob.name]): 0.0
        }
    chosen = {name: [spelt(one[name]) for one in (config, *variants)] for name in effects}
    return _largest(effects, chosen, Origin.PREDICTED)


def _labels(values: Sequence[Value]) -> dict[Value, str]:
    """Names each value's group: the value itself or, among very many numbers, its quartile."""
    distinct = sorted(set(values), key=lambda one: (isinstance(one, str), one))
    if len(distinct) > _MAX_VALUES and not isinstance(distinct[-1], str):
        parts = (distinct[len(distinct) * part // 4 : len(distinct) * (part + 1) // 4] for part in range(4))
        return {value: f"{part[0]} to {part[-1]}" for part in parts for value in part}
    return {value: spelt(value) for value in distinct}


def _rows(labels: Sequence[str]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, label in enumerate(labels):
        rows[label].append(row)
    return rows


def _largest(effects: dict[str, dict[str, float]], chosen: dict[str, list[str]], origin: str) -> list[KnobEffect]:
    """Compares each knob's best value among those chosen with its worst among the others."""
    found = []
    for name, own in effects.items():
        kept, others = [one for one in own if one in chosen[name]], [one for one in own if one not in chosen[name]]
        if kept and others:
            best, worst = min(kept, key=own.__getitem__), max(others, key=own.__getitem__)
            slowdown = math.exp(own[worst] - own[best])
            found.append(KnobEffect(knob=name, best=best, worst=worst, slowdown=slowdown, origin=origin))
    return sorted((one for one in found if one.slowdown > _NOISE), key=lambda one: -one.slowdown)[:_MAX_KNOBS]


def grouped_failures(failures: Iterable[tuple[str, str]]) -> list[Failures]:
    """Groups outcomes and messages that differ only in their numbers, with the largest groups first."""
    groups = defaultdict(list)
    for outcome, message in failures:
        groups[outcome, re.sub(r"-?\d[\d,. e+-]*|\bnan\b|\binf\b", "", summary(message))].append(message)
    largest = sorted(groups, key=lambda key: -len(groups[key]))
    for small in largest[_MAX_GROUPS:]:
        if (first := next(key for key in largest if key[0] == small[0])) != small:
            groups[first] += groups.pop(small)
    return [
        Failures(outcome=key[0], count=len(groups[key]), message=groups[key][0]) for key in largest if groups.get(key)
    ]
