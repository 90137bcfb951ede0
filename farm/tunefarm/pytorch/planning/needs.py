"""Turns a site whose sizes vary into a range to tune, and says when a tuned range serves it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import NotTakenError, Site
from tunefarm.core.index import Index, Variable, bounds, divisor_of, largest, next_power_of_two
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.ranges import sizes_within
from tunefarm.core.sizes import BATCH, KEYS, QUERIES, ROWS
from tunefarm.core.workload import Workload
from tunefarm.formats.graphs.sites import CANNOT_VARY
from tunefarm.pytorch.graph.ranged_sizes import RangedSizes

_DEFAULT_UPPER_ENDS = {BATCH: 64, ROWS: 16384, QUERIES: 2048, KEYS: 2048}
"""The upper ends for sizes that PyTorch knows no bound for. A call that is larger gets twice its own."""
_DECODING_UPPER_ENDS = {BATCH: 16, KEYS: 8192}
_MAX_GUESSED_FLOPS = 1e11
"""Rows that are fixed in this graph are widened on a guess, so only as far as verifying them stays quick."""
_MAX_BYTES = 512 << 20
"""A range is verified at its upper ends, so those are lowered until its tensors fit this."""
Limit = tuple[int, int, int]
"""One of a graph's sizes, and the two ends between which it lies."""


def extents_of(workload: Workload) -> dict[str, int]:
    return {name: largest(size) for name, size in workload.rangeable.items()}


def pinned_symbols(sites: Iterable[Site], sizes: RangedSizes) -> set[Any]:
    """Returns the symbols that only occur in sizes with no range, such as a width. Each of their values gets a plan.

    The keys of an attention that is not fused grow at each step, so they stay free, and it stays with PyTorch. They
    are the columns of one product of activations, and the sum of another.
    """
    ranged, others, columns, sums = set[Any](), set[Any](), set[Any](), set[Any]()
    for workload in (site.workload for site in sites):
        ranged.update(*map(sizes.symbols_in, extents_of(workload).values()))
        others.update(*map(sizes.symbols_in, workload.fixed_extents))
        if isinstance(workload, Contraction) and not workload.constant:
            own_columns, own_sum = map(sizes.symbols_in, workload.extents[2:])
            columns, sums = columns | (own_columns - own_sum), sums | (own_sum - own_columns)
    return others - ranged - (columns & sums)


def kernel_sizes(tuned: Workload, workload: Workload) -> list[int] | None:
    """The sizes at which a kernel computes the workload, whether or not they lie in its ranges."""
    if not tuned.ranges:
        return [] if tuned.digest == workload.digest else None
    if tuned.range_variant != workload.range_variant:
        return None
    own = extents_of(workload)
    sizes = [own[one.name] // divisor_of(tuned.rangeable[one.name]) for one in tuned.ranges]
    return sizes if all(sizes) and tuned.at(sizes).digest == workload.digest else None


def sizes_served(tuned: Workload, workload: Workload) -> list[Limit] | None:
    """Where a kernel serves a site whose sizes vary. None if it never does."""
    if tuned.ranges:
        sizes = kernel_sizes(tuned, workload)
        return None if sizes is None else [(size, *bounds(one)) for size, one in zip(sizes, tuned.ranges, strict=True)]
    if tuned.range_variant != workload.range_variant:
        return None
    own = extents_of(workload)
    return [(own[name], size, size) for name, size in extents_of(tuned).items()]


class FixedNeed:
    """What a site of fixed sizes needs of a kernel."""

    def __init__(self, workload: Workload) -> None:
        self.now = self.wanted = workload.simplified()

    def is_met_by(self, tuned: Workload) -> bool:
        return sizes_within(tuned, self.now) is not None if tuned.ranges else tuned.digest == self.now.digest


class Need:
    """What a site needs of a kernel: `now` for this call, and `wanted` for the calls to come."""

    def __init__(self, workload: Workload, sizes: RangedSizes, specialised: bool) -> None:
        """`specialised` says that a size of 1 is fixed in this graph, and may be free in the model's other graphs."""
        if any(map(sizes.symbols_in, workload.fixed_extents)):
            raise NotTakenError(CANNOT_VARY)
        self._workload, self._sizes, self._factors = workload, sizes, sizes.factors(sizes.values)
        extents = extents_of(workload)
        self._varying = [name for name, size in extents.items() if sizes.symbols_in(size)]
        self._now = {name: sizes.reader(size)(self._factors) for name, size in extents.items()}
        if min(self._now.values()) < 1:
            raise NotTakenError("it has a shape that is empty")
        self.now = workload.over(self._now).simplified()
        may_vary = [ROWS] if ROWS in extents else []
        self._decoding: Mapping[str, int] = {}
        if isinstance(workload, Attention):
            may_vary = [name for name, size in extents.items() if size == 1 or name == BATCH]
            if extents[QUERIES] == 1 and KEYS in self._varying:  # A prefill has a graph of its own.
                may_vary, self._decoding = [BATCH], _DECODING_UPPER_ENDS
        try:
            self.wanted = self._widened([*self._varying, *may_vary], specialised)
        except InputError:  # Its rows are a constant's, or are scattered.
            self.wanted = self._widened(self._varying, specialised)

    def is_met_by(self, tuned: Workload) -> bool:
        """Whether that kernel computes the site at any sizes that lie in its ranges, as this call's do."""
        if (sizes := kernel_sizes(tuned, self._workload)) is None:
            return False
        pairs = zip(tuned.ranges, sizes, strict=True)
        return all(one.low <= self._sizes.reader(size)(self._factors) <= one.high for one, size in pairs)

    def _widened(self, names: Iterable[str], specialised: bool) -> Workload:
        extents, lows, highs = extents_of(self._workload), dict[str, int](), dict[str, int]()
        for name in dict.fromkeys(names):
            lows[name], bound = self._sizes.bounds(extents[name])
            if name not in self._varying or (specialised and name in (ROWS, *self._decoding)):
                lows[name], bound = 1, math.inf
            default_end = max(
                self._decoding.get(name, _DEFAULT_UPPER_ENDS[name]), next_power_of_two(2 * self._now[name])
            )
            highs[name] = default_end if bound == math.inf else int(bound)
        tied = QUERIES in highs and extents[QUERIES] == extents[KEYS]
        if tied:
            del highs[KEYS]
        while True:
            wanted = self._over(lows, highs, tied)
            widest = max(highs, key=lambda name: highs[name] / self._now[name], default="")
            ranged_bytes = sum(one.size_bytes for one in wanted.arguments if one.ranged_shape)
            quick = widest != ROWS or ROWS in self._varying or wanted.flops <= _MAX_GUESSED_FLOPS
            if (ranged_bytes <= _MAX_BYTES and quick) or highs[widest] // 2 < self._now[widest] * 3 // 2:
                return wanted
            highs[widest] //= 2

    def _over(self, lows: Mapping[str, int], highs: Mapping[str, int], tied: bool) -> Workload:
        extents: dict[str, Index] = {
            name: Variable(name, lows[name], high) if lows[name] < high else high for name, high in highs.items()
        }
        return self._workload.over(extents | ({KEYS: extents[QUERIES]} if tied else {})).simplified()
