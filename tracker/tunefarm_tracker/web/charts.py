"""Lays charts out. Positions are percentages, so that a chart fits any width and its text keeps its size."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tunefarm.core.dispatch import look_up
from tunefarm.core.reports import RangeInfo, ScheduleInfo
from tunefarm.core.wording import duration
from tunefarm.core.workload import Workload

_MARGIN = 0.05
_MAX_TICKS = 5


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


@dataclass
class Chart:
    summary: str
    """The summary is the chart's alternative text, for screen readers."""
    x: Axis
    y: Axis
    lines: list[tuple[str, str]] = field(default_factory=list)
    """Each line has its points and its style."""
    dots: list[tuple[float, float, str, str]] = field(default_factory=list)
    """Each dot has its position, its title and its link."""

    def line(self, points: Sequence[tuple[float, float]], style: str = "curve") -> None:
        self.lines.append((" ".join(f"{self.x(x)},{100 - self.y(y):.2f}" for x, y in points), style))

    def dot(self, x: float, y: float, title: str = "", link: str = "") -> None:
        self.dots.append((self.x(x), round(100 - self.y(y), 2), title, link))


def _short(latency_us: float) -> str:
    number, unit = str(duration(latency_us)).split()
    return f"{float(number):g} {unit}"


def best_so_far(
    times: Sequence[tuple[float, float]], started_unix_s: float, spent_s: float, dots: bool
) -> Chart | None:
    """Draws the tuning curve, from when each trial ended and its time."""
    if not times:
        return None
    moments, latencies = [max(0, at - started_unix_s) for at, _ in times], [latency for _, latency in times]
    bests, end = list(itertools.accumulate(latencies, min)), max(moments[-1], spent_s, 1)
    ceiling = max(bests[0], min(max(latencies), 2 * bests[0])) if dots else bests[0]
    chart = Chart(
        f"The best time went from {duration(bests[0])} to {duration(bests[-1])}",
        Axis("Seconds since it was submitted", [0 if dots else moments[0], end], "{:,g}".format, log=False),
        Axis("Time of one call", [bests[-1], ceiling], _short),
    )
    steps = [(moments[0], bests[0])]
    for moment, best in zip(moments, bests, strict=True):
        if best < steps[-1][1]:
            steps += [(moment, steps[-1][1]), (moment, best)]
    chart.line([*steps, (end, bests[-1])])
    for moment, latency in zip(moments, latencies, strict=True):
        if dots and latency <= ceiling:
            chart.dot(moment, latency, str(duration(latency)))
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
            chart.dot(
                size, gflops, f"{name} {size}: {duration(one.latency_us)}, {gflops:.4g} GFLOP/s, variant {one.variant}"
            )
        found.append((", ".join(f"{own} {size}" for own, size in zip(whole.sizes, others, strict=False)), chart))
    return found


@dataclass(frozen=True)
class RooflinePoint:
    """A tuned kernel that has all that a roofline needs."""

    key: str
    workload: Workload
    info: ScheduleInfo

    @property
    def intensity(self) -> float:
        return self.workload.flops / self.workload.moved_bytes

    @property
    def bandwidth_gbs(self) -> float:
        return self.workload.moved_bytes / (self.info.memory_floor_us or math.inf) / 1e3


def roofline(kernels: Sequence[RooflinePoint]) -> tuple[Chart, float, float]:
    """Returns the chart and its roof's GFLOP/s and GB/s, the highest that were measured beside any kernel."""
    peak, bandwidth = max(one.info.peak_gflops or 0 for one in kernels), max(one.bandwidth_gbs for one in kernels)
    ridge, intensities = peak / bandwidth, [one.intensity for one in kernels]
    x = Axis(
        "Arithmetic intensity (FLOP/byte)", [min(*intensities, ridge / 4), max(*intensities, ridge * 4)], "{:,g}".format
    )
    y = Axis("GFLOP/s", [*(one.info.gflops or 1 for one in kernels), peak, x.ends[0] * bandwidth], "{:,g}".format)
    chart = Chart(f"{len(kernels)} kernels under the device's roofline", x, y)
    chart.line([(x.ends[0], x.ends[0] * bandwidth), (ridge, peak), (x.ends[1], peak)], "roof")
    for one in kernels:
        chart.dot(
            one.intensity,
            one.info.gflops or 1,
            f"{one.info.workload}: {one.info.gflops:.4g} GFLOP/s",
            f"/cache/{one.key}",
        )
    return chart, peak, bandwidth
