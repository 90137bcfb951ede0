"""Draws kernels under their roofs. Each kernel has its own, since its data lies in a cache of its own speed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.core.explanation import Roofline
from tunefarm.core.reports import ScheduleInfo
from tunefarm.explaining.limits import roofline_of
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.web.charts import Axis, Caption, Chart
from tunefarm_tracker.web.rendering import rate

_PLOT_PX = {"wide": (920, 280), "narrow": (230, 220)}
"""The least width and the height of a plot in each kind of window, as style.css gives them."""
_LETTER_PX, _LINE_PX, _GAP_PX, _DOT_PX = 7, 14, 6, 5
_MAX_NAME = 48
_MAX_NAMED = 12
"""Among more kernels than this, a name would lie beside several dots, so each has only its number."""
_SIDES = ("right below", "left below", "right above", "left above")
_SEGMENT = 0.025
"""A kernel's own roof is drawn for this share of the chart's width on each side of it."""

_Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Roof:
    peak_gflops: float
    bandwidth_gbs: float

    @property
    def ridge(self) -> float:
        return self.peak_gflops / self.bandwidth_gbs

    def gflops_at(self, intensity: float) -> float:
        return min(self.peak_gflops, intensity * self.bandwidth_gbs)

    def points(self, low: float, high: float) -> list[tuple[float, float]]:
        return [(x, self.gflops_at(x)) for x in (low, self.ridge, high) if low <= x <= high]


@dataclass(frozen=True)
class PlacedKernel:
    """A tuned kernel that has all that a roofline needs."""

    entry: Entry
    info: ScheduleInfo
    limits: Roofline
    intensity: float
    gflops: float
    roof: Roof

    @classmethod
    def of(cls, entry: Entry) -> "PlacedKernel | None":
        info, workload = entry.describe(), entry.problem.workload
        if not (info.gflops and info.peak_gflops and info.memory_floor_us):
            return None
        roof = Roof(info.peak_gflops, workload.moved_bytes / info.memory_floor_us / 1e3)
        limits = roofline_of(entry.problem, info, ())
        return cls(entry, info, limits, limits.flops / limits.moved_bytes, info.gflops, roof)

    @property
    def roof_gflops(self) -> float:
        return self.roof.gflops_at(self.intensity)


def roofline(kernels: Sequence[PlacedKernel], numbered: bool) -> Chart:
    """Draws the highest roof that was measured beside any of the kernels, and above each a piece of its own."""
    top = Roof(max(one.roof.peak_gflops for one in kernels), max(one.roof.bandwidth_gbs for one in kernels))
    intensities = [one.intensity for one in kernels]
    span = [min(*intensities, top.ridge / 4), max(*intensities, top.ridge * 4)]
    x = Axis("Arithmetic intensity (FLOP/byte)", span, "{:,g}".format)
    low, high = x.ends
    rates = [value for one in kernels for value in (one.gflops, one.roof_gflops)]
    y = Axis("GFLOP/s", [*rates, min(rates) / 1.2, top.peak_gflops * 1.2, top.gflops_at(low)], "{:,g}".format)
    chart = Chart(f"{len(kernels)} kernels under their roofs" if numbered else "The kernel under its roof", x, y)
    chart.line(top.points(low, high), "roof")
    chart.caption(high, top.peak_gflops, f"arithmetic: {rate(top.peak_gflops)} GFLOP/s", "left above strong")
    slope, bandwidth = low * (top.ridge / low) ** 0.85, f"{rate(top.bandwidth_gbs)} GB/s"
    # A single kernel's chart has only half of a wide window.
    for window, text in (("wide", f"memory: {bandwidth}" if numbered else bandwidth), ("narrow", bandwidth)):
        chart.caption(slope, top.gflops_at(slope), text, f"left above strong {window}")
    reach = (high / low) ** _SEGMENT
    for one in kernels:
        chart.line([(one.intensity, one.gflops), (one.intensity, one.roof_gflops)], "stem")
        chart.line(one.roof.points(one.intensity / reach, one.intensity * reach), "own-roof")
        whole = chart.path(one.roof.points(max(low, y.ends[0] / one.roof.bandwidth_gbs), high))
        share = f"{one.limits.share:.0%} of its {one.limits.bound} roof" if one.limits.share else "above its roof"
        title, style = (
            f"{one.info.workload}: {rate(one.gflops)} GFLOP/s, {share}",
            "beaten" if one.limits.beaten else "",
        )
        link = f"/cache/{one.entry.problem.key}" if numbered else ""
        chart.dot(one.intensity, one.gflops, title, f"kernel {style}", link, [whole])
    if numbered:
        names = [_names(number, one.info.workload) for number, one in enumerate(kernels, 1)]
        numbers = [own[-1:] for own in names]
        chart.captions += _beside_dots(chart, names if len(kernels) <= _MAX_NAMED else numbers, "wide")
        chart.captions += _beside_dots(chart, numbers, "narrow")
    else:
        side = "left below" if chart.dots[0].x > 50 else "right below"
        chart.caption(kernels[0].intensity, kernels[0].gflops, f"this kernel: {rate(kernels[0].gflops)}", side)
    return chart


def _names(number: int, workload: str) -> list[str]:
    """Returns what a dot may be called, from the longest name to its number alone."""
    words = [workload, workload.split(" --")[0]]
    return [*(f"#{number} {one}" for one in words if len(one) <= _MAX_NAME), f"#{number}"]


def _beside_dots(chart: Chart, names: Sequence[Sequence[str]], window: str) -> list[Caption]:
    """Gives each dot the first of its names that fits beside it. In a crowd, a dot may get none."""
    width, height = _PLOT_PX[window]

    def box(caption: Caption) -> _Box:
        x, y, length = caption.x * width / 100, caption.y * height / 100, _LETTER_PX * len(caption.text)
        left = x - _GAP_PX - length if "left" in caption.style else x + _GAP_PX
        upper = y - _GAP_PX - _LINE_PX if "above" in caption.style else y + _GAP_PX
        return left, upper, left + length, upper + _LINE_PX

    others = (one for one in chart.captions if one.style.split()[-1] not in _PLOT_PX.keys() - {window})
    centres = [(dot.x * width / 100, dot.y * height / 100) for dot in chart.dots]
    taken = [*map(box, others), *((x - _DOT_PX, y - _DOT_PX, x + _DOT_PX, y + _DOT_PX) for x, y in centres)]
    placed = []
    for dot, own in zip(chart.dots, names, strict=True):
        for text, side in itertools.product(own, _SIDES):
            left, upper, right, lower = wanted = box(caption := Caption(dot.x, dot.y, text, f"{side} {window}"))
            if (
                left >= 0
                and right <= width + 2 * _GAP_PX
                and not any(
                    left < other[2] and other[0] < right and upper < other[3] and other[1] < lower for other in taken
                )
            ):
                taken.append(wanted)
                placed.append(caption)
                break
    return placed
