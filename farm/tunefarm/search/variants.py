"""Decides a range's final round: its finalists, the fewest variants that serve it well, and their table."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from tunefarm.core.dispatch import TableRow
from tunefarm.core.ranges import Sizes, corners
from tunefarm.core.schedule import Config
from tunefarm.core.sizes import BATCH
from tunefarm.core.trial import Observation, relative_time
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.search.pool import interleave

Regrets = Mapping[Sizes, Mapping[int, float]]
"""At each size, the log of each contender's time over the fastest's."""

MAX_VARIANTS = 6
_MEAN_REGRET, _WORST_REGRET = 0.005, 0.025
"""No variant is added once the table is this near to the fastest finalist at every size."""
_STEPS_BETWEEN = 4
_SMOOTHING = 0.45
_BATCH_WEIGHT = 0.05
"""Where a size was too large to time, a smaller batch says more of it than a shorter sequence does."""


def finalists(space: RangeSpace, history: Sequence[Observation]) -> list[Config]:
    """Ranks the trials for the final round: each band's best, then each band's second, and so on."""

    def ranked(band: Sequence[Sizes]) -> list[Config]:
        timed = [(time, number) for number, one in enumerate(history) if (time := relative_time(one, band))]
        return [history[number].config for _, number in sorted(timed)]

    return interleave(map(ranked, space.bands[::-1]))


def regrets_of(samples_us: Mapping[Sizes, Mapping[int, Sequence[float]]]) -> Regrets:
    """Sample i of every contender comes from round i, so ratios within a round cancel what slowed all of it.

    A timed size stands for the sizes around it, so its neighbours' times count for a little too.
    """
    logs = {}
    for sizes, own in samples_us.items():
        typical = list(map(statistics.median, zip(*own.values(), strict=False)))
        logs[sizes] = {
            number: statistics.median(math.log(one / usual) for one, usual in zip(samples, typical, strict=False))
            for number, samples in own.items()
        }
    regrets = {}
    for _, line in itertools.groupby(sorted(logs), key=lambda sizes: sizes[:-1]):
        row = list(line)
        for place, sizes in enumerate(row):
            near = [logs[other] for other in row[max(0, place - 1) : place + 2]]
            smooth = {
                number: (1 - _SMOOTHING) * log + _SMOOTHING * statistics.fmean(one.get(number, log) for one in near)
                for number, log in logs[sizes].items()
            }
            regrets[sizes] = {number: log - min(smooth.values()) for number, log in smooth.items()}
    return regrets


def choose_variants(regrets: Regrets, whole: Sequence[int]) -> tuple[int, ...]:
    """Chooses the fewest variants that serve well. At least one is among `whole`, which serve the largest sizes."""
    contenders = sorted({number for own in regrets.values() for number in own})

    def losses(chosen: Sequence[int]) -> list[float]:
        return [min(own.get(number, math.inf) for number in chosen) for own in regrets.values()]

    for count in range(1, min(MAX_VARIANTS, len(contenders)) + 1):
        able = (one for one in itertools.combinations(contenders, count) if set(one) & set(whole))
        best = min(able, key=lambda one: sum(loss**2 for loss in losses(one)))
        if statistics.fmean(losses(best)) <= _MEAN_REGRET and max(losses(best)) <= _WORST_REGRET:
            break
    return best


class TableBuilder:
    """Each timed size's variant serves the sizes around it. `speed` predicts a config's relative speed at any."""

    def __init__(
        self,
        space: RangeSpace,
        configs: Mapping[int, Config],
        regrets: Regrets,
        speed: Callable[[Sizes, Config], float],
    ) -> None:
        self._space, self._configs, self._regrets, self._speed = space, configs, regrets, speed
        self._axes = [sorted(set(values)) for values in zip(*regrets, strict=True)]
        self._highs = corners(space.workload)[-1]

    def build(self) -> tuple[list[Config], list[TableRow]]:
        """The variants in the order of their first use, and the table."""
        rows = self._rows((), ())
        used = list(dict.fromkeys(number for _, number in rows))
        return [self._configs[one] for one in used], [TableRow(up_to, used.index(number)) for up_to, number in rows]

    def _rows(self, timed: Sizes, limits: Sizes) -> list[tuple[Sizes, int]]:
        """Builds the rest of each row, given the first sizes' timed values and limits. Equal neighbours are joined."""
        axis = len(timed)
        if axis == len(self._axes):
            return [((), self._best(timed, limits))]
        values, parts = self._axes[axis], list[tuple[int, list[tuple[Sizes, int]]]]()
        for value, following in itertools.zip_longest(values, values[1:]):
            end = math.isqrt(value * following) if following else self._highs[axis]
            if following and axis == len(self._axes) - 1:
                end = self._boundary((*timed, value), (*timed, following), limits, end)
            rest = self._rows((*timed, value), (*limits, end))
            if parts and parts[-1][1] == rest:
                parts.pop()
            parts.append((end, rest))
        return [((end, *up_to), number) for end, rest in parts for up_to, number in rest]

    def _regrets_near(self, sizes: Sizes) -> Mapping[int, float]:
        def apart(other: Sizes) -> float:
            pairs = zip(self._space.workload.ranges, sizes, other, strict=True)
            return sum(
                abs(math.log(one / two)) * (_BATCH_WEIGHT if size.name == BATCH else 1) for size, one, two in pairs
            )

        return self._regrets[min(self._regrets, key=apart)]

    def _best(self, timed: Sizes, limits: Sizes) -> int:
        regrets = self._regrets_near(timed)
        able = (number for number, config in self._configs.items() if self._space.serves(config, limits))
        return min(able, key=lambda number: regrets.get(number, math.inf))

    def _boundary(self, below: Sizes, above: Sizes, limits: Sizes, middle: int) -> int:
        """Where two variants' predicted times cross, once the predictions are corrected to the times at both ends."""
        one, other = (self._best(sizes, (*limits, sizes[-1])) for sizes in (below, above))
        ends = [self._regrets_near(sizes) for sizes in (below, above)]
        if one == other or not all(one in own and other in own for own in ends):
            return middle

        def predicted(value: int) -> float:
            sizes = (*below[:-1], value)
            return math.log(self._speed(sizes, self._configs[other]) / self._speed(sizes, self._configs[one]))

        first, last = below[-1], above[-1]
        errors = [own[one] - own[other] - predicted(value) for own, value in zip(ends, (first, last), strict=True)]
        shares = [(step + 0.5) / _STEPS_BETWEEN for step in range(_STEPS_BETWEEN)]
        excess = [
            predicted(round(first * (last / first) ** share)) + (1 - share) * errors[0] + share * errors[1]
            for share in shares
        ]
        kept = min(range(_STEPS_BETWEEN + 1), key=lambda steps: sum(excess[:steps]))
        return min(last - 1, math.floor(first * (last / first) ** (kept / _STEPS_BETWEEN)))
