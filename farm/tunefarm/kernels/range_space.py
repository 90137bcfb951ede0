"""The schedules of a range. Each is one variant: a template's config, rendered with its sizes left to run time."""

import functools
import itertools
from collections.abc import Sequence

from tunefarm.core.dispatch import TableRow
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.ranges import Sizes, corners, load_of, timed_sizes
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.sizes import ROWS
from tunefarm.core.target import Problem
from tunefarm.kernels.space import Source, Space
from tunefarm.kernels.toolchain import Toolchain

_BANDS = 3
_MAX_TRIAL_LOAD = 0.55
_FEW_ROWS = 128
"""With fewer, a wide product is bound by reading its other operand, and its time says little of larger sizes."""


class RangeSpace(Space):
    """The template's own space for the range says what is legal. How fast that is depends on the size."""

    def __init__(self, problem: Problem, toolchain: Toolchain) -> None:
        self.workload, self._target, self._toolchain = problem.workload.simplified(), problem.target, toolchain
        self._whole = whole = toolchain.space(Problem(self.workload, self._target))
        self.template, self.version, self.knobs, self.words = whole.template, whole.version, whole.knobs, whole.words
        self.guided = whole.guided
        self.timed = timed_sizes(self.workload, accelerator := self._target.kind.accelerator)
        cheap = (one for one in self.timed[1:] if load_of(self.workload, one, accelerator) <= _MAX_TRIAL_LOAD)
        self.tried = [self.timed[0], *cheap]
        """The sizes at which trials are timed. The largest cost as much as all others, so only finalists get them."""
        cuts = sorted({round(len(self.tried) * band / _BANDS) for band in range(_BANDS + 1)})
        self.bands = [self.tried[first:end] for first, end in itertools.pairwise(cuts)]
        """The timed sizes in a few groups of like work, for each of which the search looks for the best variant."""
        self.middles = [band[len(band) // 2] for band in self.bands]
        self.typical = self.middles[-1]
        """The size that stands for the range, where only one can."""
        self.beyond = self._beyond()
        """If the timed sizes cannot speak for the largest, this one stands for those, and the default serves them."""
        self._sized = functools.lru_cache(maxsize=32)(self._space_at)

    def _beyond(self) -> Sizes | None:
        (*others, rows), last = max(self.timed, key=lambda sizes: sizes[-1]), self.workload.ranges[-1]
        few = isinstance(self.workload, Contraction) and last.name == ROWS and rows < _FEW_ROWS
        return (*others, 4 * rows) if few and 4 * rows <= last.high else None

    def at(self, sizes: Sizes) -> "SizedSpace":
        return self._sized(sizes)

    def _space_at(self, sizes: Sizes) -> "SizedSpace":
        return SizedSpace(self, self._toolchain.space(Problem(self.workload.at(sizes), self._target)))

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        """The default must serve the whole range by itself."""
        config, top = self.at(self.typical).default(), corners(self.workload)[-1]
        return config if self.serves(config, top) and not self.beyond else self.at(top).default()

    def repair(self, config: Config) -> Config:
        return self._whole.repair(config)

    def serves(self, config: Config, sizes: Sequence[int]) -> bool:
        return self._whole.serves(config, sizes)

    def estimate(self, config: Config) -> float:
        return self.at(self.typical).estimate(config)

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        return self.at(self.typical).features(config, resources)

    def describe(self, config: Config) -> list[str]:
        return self.at(self.typical).describe(config)

    def render(self, config: Config) -> Source:
        """A kernel of this variant alone, for as much of the range as it serves."""
        return self.join([config], [TableRow(self._reach(config, corners(self.workload)[-1]), 0)])

    def render_trial(self, config: Config) -> Source:
        """Renders the variant with a table that ends at the largest sizes that are timed."""
        return self.join([config], [TableRow(self._reach(config, tuple(map(max, *self.timed, self.timed[0]))), 0)])

    def join(self, variants: Sequence[Config], table: Sequence[TableRow]) -> Source:
        return self._toolchain.join(self.workload, [(one, self._whole.render(one)) for one in variants], table)

    def _reach(self, config: Config, top: Sizes) -> Sizes:
        """Halves the sizes that are furthest above their lower ends until the variant serves them.

        A size that was not in the way then gets its upper end back.
        """
        sizes, lows = list(top), corners(self.workload)[0]
        while not self.serves(config, sizes) and tuple(sizes) != lows:
            place = max(range(len(sizes)), key=lambda one: sizes[one] / lows[one])
            sizes[place] = max(lows[place], sizes[place] // 2)
        for place, high in enumerate(top):
            if self.serves(config, [*sizes[:place], high, *sizes[place + 1 :]]):
                sizes[place] = high
        return tuple(sizes)


class SizedSpace(Space):
    """A range's variants, judged at one size as that size's own schedules are. So the pool's trials speak of them."""

    def __init__(self, whole: RangeSpace, fixed: Space) -> None:
        self._whole, self.fixed, self.guided = whole, fixed, whole.guided
        self.template, self.version, self.knobs, self.words = whole.template, whole.version, whole.knobs, whole.words

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        return self.adapt(self.fixed.default())

    def repair(self, config: Config) -> Config:
        return self._whole.repair(config)

    def estimate(self, config: Config) -> float:
        return self.fixed.estimate(self.fixed.adapt(config))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        return self.fixed.features(self.fixed.adapt(config), resources)

    def describe(self, config: Config) -> list[str]:
        return self.fixed.describe(self.fixed.adapt(config))

    def render(self, config: Config) -> Source:
        return self._whole.render(config)
