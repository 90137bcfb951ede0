"""Lays charts out. Positions are percentages, so that a chart fits any width and its text keeps its size."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tunefarm.core.dispatch import look_up
from tunefarm.core.reports import RangeInfo
from tunefarm.core.wording import duration
from tunefarm_tracker.store.queries.job_insights import JobTimes

_MARGIN = 0.05
_MAX_TICKS = 5
_VARIANT_COLOURS = 6


class Axis:
    def __init__(self, title: str, values: Sequence[float], words: Callable[[float], object], log: bool = True) -> None:
        self.title, self._words, self._scale = title, words, math.log10 if log else float
        low, high = (self._scale(pick(values)) for pick in (min, max))
        margin = _MARGIN * (high - low or 1)
        self._low, self._high, self._log = low - margin if log else low, high + margin, log

    def __call__(self, value: float) -> float:
        return round(100 * (self._scale(value) - self._low) / (self._high - self._low), 2)

    @property
    def ends(self) -> tuple[float, float]:
        return (10**self._low, 10**self._high) if self._log else (self._low, self._high)

    @property
    def ticks(self) -> list[tuple[float, object]]:
        low, high = self.ends
        if self._log and high > 6 * low:
            powers = range(math.floor(self._low), math.ceil(self._high) + 1)
            choices = [
                [step * 10.0**power for power in powers for step in steps] for steps in ((1, 2, 5), (1, 3), (1,))
            ]
            choices.append(choices[-1][:: len(powers) // _MAX_TICKS + 1])
        else:
            unit = 10.0 ** math.floor(math.log10((high - low) / _MAX_TICKS))
            choices = [
                [step * n for n in range(math.ceil(low / step), int(high / step) + 1)]
                for step in (unit, 2 * unit, 5 * unit, 10 * unit)
            ]
        inside = [[value for value in values if low <= value <= high] for values in choices]
        return [
            (self(value), self._words(value)) for value in next((one for one in inside if len(one) <= _MAX_TICKS), [])
        ]


class Dot(NamedTuple):
    x: float
    y: float
    title: str
    style: str
    link: str
    lines: Sequence[str]
    """These are drawn while the dot is pointed at, or has the focus."""


class Caption(NamedTuple):
    x: float
    y: float
    text: str
    style: str
    """It is `left` or `right` of its point and `above` or `below` it. It may be only for `wide` or `narrow` windows."""


@dataclass
class Chart:
    summary: str
    """The summary is the chart's alternative text, for screen readers."""
    x: Axis
    y: Axis
    lines: list[tuple[str, str]] = field(default_factory=list)
    """Each line has its points and its style."""
    dots: list[Dot] = field(default_factory=list)
    captions: list[Caption] = field(default_factory=list)

    def place(self, x: float, y: float) -> tuple[float, float]:
        """Returns a point's distance from the left and from the top."""
        return self.x(x), round(100 - self.y(y), 2)

    def path(self, points: Sequence[tuple[float, float]]) -> str:
        return " ".join("{},{}".format(*self.place(x, y)) for x, y in points)

    def line(self, points: Sequence[tuple[float, float]], style: str = "curve") -> None:
        self.lines.append((self.path(points), style))

    def dot(
        self, x: float, y: float, title: str, style: str = "trial", link: str = "", lines: Sequence[str] = ()
    ) -> None:
        self.dots.append(Dot(*self.place(x, y), title, style, link, lines))

    def caption(self, x: float, y: float, text: str, style: str) -> None:
        self.captions.append(Caption(*self.place(x, y), text, style))


def _short(latency_us: float) -> str:
    number, unit = str(duration(latency_us)).rsplit(maxsplit=1)
    return f"{number.rstrip('0').rstrip('.') if '.' in number else number} {unit}"


def tuning_curve(times: JobTimes, final_us: float | None, detailed: bool) -> Chart | None:
    """Draws the best time so far. It ends at the job's best time, which is the final round's once there is one."""
    if not times.trials:
        return None
    first, last = times.trials[0], times.trials[-1]
    steps = [(first.ended_s, first.latency_us)]
    for trial in times.trials:
        if trial.latency_us < steps[-1][1]:
            steps += [(trial.ended_s, steps[-1][1]), (trial.ended_s, trial.latency_us)]
    end_s = max(last.ended_s, times.ended_s if final_us else 0, first.ended_s + 0.1)
    steps += [(end_s, steps[-1][1]), *([(end_s, final_us)] if final_us else [])]
    shown = [latency_us for _, latency_us in steps]
    if detailed:
        shown += [min(max(one.latency_us for one in times.trials), 2 * max(shown)), times.default_us or shown[0]]
    middle_us = math.sqrt(min(shown) * max(shown))
    waited = not detailed or first.ended_s > end_s / 2
    chart = Chart(
        f"The best time went from {duration(first.latency_us)} to {duration(steps[-1][1])}",
        Axis("Seconds since it was submitted", [first.ended_s if waited else 0, end_s], "{:,.10g}".format, log=False),
        Axis("Time of one call", [*shown, middle_us / 1.01, middle_us * 1.01], _short),
    )
    chart.line(steps)
    if not detailed:
        return chart
    if times.default_us:
        chart.line([(end, times.default_us) for end in chart.x.ends], "guide")
        chart.caption(chart.x.ends[0], times.default_us, f"default {duration(times.default_us)}", "right above")
    for trial in times.trials:
        if trial.latency_us <= max(shown):
            chart.dot(trial.ended_s, trial.latency_us, str(duration(trial.latency_us)))
    if final_us:
        chart.dot(end_s, final_us, text := f"final round {duration(final_us)}", "final")
        chart.caption(end_s, final_us, text, "left above strong")
    return chart


def predicted_against_measured(predicted_us: Sequence[float], measured_us: Sequence[float]) -> Chart | None:
    if not measured_us:
        return None
    both = [*predicted_us, *measured_us]
    summary = f"Predicted against measured times of {len(measured_us)} held-out trials"
    chart = Chart(summary, Axis("Predicted", both, _short), Axis("Measured", both, _short))
    chart.line([(end, end) for end in chart.x.ends], "guide")
    for predicted, measured in zip(predicted_us, measured_us, strict=True):
        chart.dot(predicted, measured, f"predicted {duration(predicted)}, measured {duration(measured)}")
    return chart


def variant_style(variant: int) -> str:
    return f"variant-{variant % _VARIANT_COLOURS}"


def speed_by_size(whole: RangeInfo) -> list[tuple[str, Chart]]:
    """Draws speed against the last size, with a line wherever the variant changes, for each value of the others."""
    found = []
    for others, timings in itertools.groupby(whole.timings, lambda one: one.sizes[:-1]):
        points, name = [(one.sizes[-1], one.gflops, one) for one in timings], whole.sizes[-1]
        x = Axis(name, [whole.lows[-1], max(size for size, _, _ in points)], "{:,g}".format)
        y = Axis("GFLOP/s", [0, max(one.gflops for one in whole.timings)], "{:,g}".format, log=False)
        chart = Chart(f"Speed against {name}, at {len(points)} sizes", x, y)
        chart.line([(size, gflops) for size, gflops, _ in points])
        for end in sorted({row.up_to[-1] for row in whole.table if row.up_to[-1] < points[-1][0]}):
            if look_up(whole.table, (*others, end)) != look_up(whole.table, (*others, end + 1)):
                chart.line([(end + 0.5, speed) for speed in y.ends], "guide")
        for size, gflops, one in points:
            title = f"{name} {size}: {duration(one.latency_us)}, {gflops:.4g} GFLOP/s, variant {one.variant}"
            chart.dot(size, gflops, title, variant_style(one.variant))
        found.append((", ".join(f"{own} {size}" for own, size in zip(whole.sizes, others, strict=False)), chart))
    return found
