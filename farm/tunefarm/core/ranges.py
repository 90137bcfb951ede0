"""Which workloads a range holds, and at which of its sizes it is timed and verified."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any

from tunefarm.core.dispatch import Dispatch, look_up
from tunefarm.core.index import Index, Variable, bounds, divisor_of, evaluator, largest, round_up
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.sizes import BATCH, ROWS
from tunefarm.core.workload import Workload

Sizes = tuple[int, ...]
"""A value for each of a workload's ranges."""

_MAX_FLOPS = {False: 2.5e9, True: 2e11}
_MAX_BYTES = {False: 16 << 20, True: 128 << 20}
_MAX_ROWS = {False: 1024, True: math.inf}
"""Past these, on a thread of a CPU and on a GPU, no finalist is timed, since a job would take too long."""
_STEPS = {1: 11, 2: 4}
_STEPS_BESIDE_A_BATCH = {0: 11, 1: 8, 2: 3}
"""How many values each of the other ranges is timed at, by their number. A batch that is alone has the first."""
_CPU_BATCHES = 4
"""On a CPU a batch is only shared among threads, so it is timed up to so many for each."""
_ALIGNED = 16
_COMPANIONS = 3
"""While one size goes through its remainders, each other goes round so many values."""


class RangeUse(StrEnum):
    """Whether a tuned range that holds a workload may answer a query for it."""

    NEVER = ""
    ALLOWED = "allowed"
    ONLY = "only"


def corners(workload: Workload) -> list[Sizes]:
    return list(itertools.product(*map(bounds, workload.ranges)))


def breadth(workload: Workload) -> float:
    """The product of its ranges' ratios."""
    return math.prod(size.high / size.low for size in workload.ranges)


def sizes_within(tuned: Workload, asked: Workload) -> tuple[Index, ...] | None:
    """The sizes to give a simplified range's kernel, in terms of `asked`'s own, if the range holds all of that."""
    if not tuned.ranges or tuned.range_variant != asked.range_variant:
        return None
    ours, theirs = tuned.rangeable, asked.rangeable
    sizes = tuple(theirs[one.name] // divisor_of(ours[one.name]) for one in tuned.ranges)
    for corner in corners(asked):
        values = [evaluator(size, asked.ranges)(corner) for size in sizes]
        inside = all(one.low <= value <= one.high for one, value in zip(tuned.ranges, values, strict=True))
        if not inside or tuned.at(values).digest != asked.at(corner).digest:
            return None
    return sizes


def schedule_within(info: ScheduleInfo, tuned: Workload, asked: Workload) -> ScheduleInfo:
    """A range's schedule, as the answer for a size or a narrower range that it holds."""
    sizes, whole = sizes_within(tuned, asked), info.range
    assert sizes is not None and whole
    untimed: dict[str, Any] = dict.fromkeys(("latency_us", "default_latency_us", "library_latency_us", "gflops"))
    answer = replace(info, match="range" if info.verified else info.match, workload=str(asked), **untimed)
    if asked.ranges:
        return answer
    values = tuple(map(largest, sizes))
    timed = next((one for one in whole.timings if one.sizes == values), None)
    figures: dict[str, Any] = {name: getattr(timed, name, None) for name in untimed}
    return replace(answer, config=whole.variants[look_up(whole.table, values) or 0], **figures)


def load_of(workload: Workload, sizes: Sequence[int], accelerator: bool) -> float:
    """A call's work, as a share of the most that is timed."""
    own = workload.at(sizes)
    pairs = zip(own.arguments, workload.arguments, strict=True)
    varying_bytes = sum(one.size_bytes for one, ranged in pairs if ranged.ranged_shape)
    rows = dict(zip(map(str, workload.ranges), sizes, strict=True)).get(ROWS, 1)
    shared = max(own.flops / _MAX_FLOPS[accelerator], rows / _MAX_ROWS[accelerator]) / own.threads
    return max(shared, varying_bytes / _MAX_BYTES[accelerator])


def timed_sizes(workload: Workload, accelerator: bool) -> list[Sizes]:
    """The sizes at which a range's finalists are timed: a geometric grid with ragged values, the least work first."""
    ranges, smallest = workload.ranges, corners(workload)[0]

    def top(place: int) -> int:
        def load(value: int) -> float:
            return load_of(workload, [*smallest[:place], value, *smallest[place + 1 :]], accelerator)

        values = range(ranges[place].low, ranges[place].high + 1)
        return values[max(0, bisect.bisect_right(values, 1.0, key=load) - 1)]

    batched = ranges[0].name == BATCH
    count = _STEPS_BESIDE_A_BATCH[len(ranges) - 1] if batched else _STEPS[len(ranges)]
    axes = [_spread(one, top(place), count) for place, one in enumerate(ranges)]
    if batched and ranges[1:]:
        most = top(0) if accelerator else min(top(0), max(ranges[0].low, _CPU_BATCHES * workload.threads))
        axes[0] = _spread(ranges[0], most, 3 if accelerator else 2)
    grid = [one for one in itertools.product(*axes) if one == smallest or load_of(workload, one, accelerator) <= 1]
    return sorted(grid, key=lambda sizes: (workload.at(sizes).flops, sizes))


def _spread(size: Variable, top: int, count: int) -> list[int]:
    """From the lower end to `top`, at steps of equal ratio. Two of every three between the ends are made odd."""
    count = min(count, 2 + math.floor(2 * math.log2(top / size.low)))
    values = {size.low, top}
    for step in range(1, count - 1):
        value = round(size.low * (top / size.low) ** (step / (count - 1)))
        values.add(value | 1 if step % 3 or value < 2 * _ALIGNED else round(value / _ALIGNED) * _ALIGNED)
    return sorted(value for value in values if size.low <= value <= top)


def edge_sizes(dispatch: Dispatch) -> list[Sizes]:
    """The sizes that reach both ends of each row of the table, and each remainder and block edge of each variant."""
    found: dict[Sizes, None] = {}
    seen: set[tuple[int, int, int]] = set()
    for row in dispatch.table:
        lows, tiles = dispatch.lower_ends(row), dispatch.variants[row.variant].tiles
        found |= dict.fromkeys([lows, row.up_to])
        for axis, (low, high, (tile, *blocks)) in enumerate(zip(lows, row.up_to, tiles, strict=True)):
            period = tile * (2 if tile <= _ALIGNED else 1)  # Small tiles also share out rows two at a time.
            values = [
                one for one in range(low, min(high, low + period) + 1) if (row.variant, axis, one % period) not in seen
            ]
            seen.update((row.variant, axis, one % period) for one in values)
            edges = (round_up(low, block) + step for block in blocks for step in (-1, 0, 1))
            for turn, value in enumerate([*values, *(one for one in edges if low <= one <= high)]):
                others = [min(start + turn % _COMPANIONS, end) for start, end in zip(lows, row.up_to, strict=True)]
                found[(*others[:axis], value, *others[axis + 1 :])] = None
    return list(found)
