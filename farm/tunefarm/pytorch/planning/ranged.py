"""Plans a graph once for all the sizes that its kernels' ranges hold."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from tunefarm.core.graph.nodes import Site
from tunefarm.pytorch.graph.capture import Capture
from tunefarm.pytorch.graph.ranged_sizes import RangedSizes, size_symbols
from tunefarm.pytorch.graph.sizes import Factors, Symbols, example_of
from tunefarm.pytorch.planning.fixed import by_device, choose, known_values, sites_of
from tunefarm.pytorch.planning.needs import Limit, Need, pinned_symbols, sizes_served
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.pytorch.rewriting.graph import rewrite
from tunefarm.runtime.kernel import Kernel


@dataclass(frozen=True)
class Region:
    """The calls in which each of some sizes lies between two ends."""

    limits: Sequence[tuple[Callable[[Factors], int], int, int]]

    @classmethod
    def of(cls, limits: Iterable[Limit], sizes: RangedSizes) -> Self:
        return cls([(sizes.reader(size), low, high) for size, low, high in set(limits)])

    def __contains__(self, factors: Factors) -> bool:
        return all(low <= read(factors) <= high for read, low, high in self.limits)


@dataclass(frozen=True)
class RangePlan:
    sizes: RangedSizes
    region: Region
    better_served: Sequence[Region]
    """The regions for which a kernel that this plan lacks has been tuned."""
    body: Callable[..., Any] | None
    """The rewritten graph, or None if no kernel would run."""
    misses: int

    def factors(self, values: Sequence[Any]) -> Factors | None:
        """Returns the factors of a call with these values, or None unless the plan holds for it."""
        if (factors := self.sizes.factors_if_valid(values)) is None or factors not in self.region:
            return None
        return None if any(factors in one for one in self.better_served) else factors


class RangePlanner:
    def __init__(self, capture: Capture, symbols: Symbols, provider: KernelProvider) -> None:
        self._capture, self._symbols, self._provider = capture, symbols, provider
        self._free: set[Any] | None = None
        self._pinned: list[int] = []

    def pinned(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The values that a plan cannot vary in. They are known once `plan` has been called."""
        return tuple([values[place] for place in self._pinned])

    def _free_symbols(self, values: Sequence[Any], floats: Mapping[int, float]) -> set[Any]:
        if self._free is None:
            every = RangedSizes(self._capture.module.graph, self._symbols, values, size_symbols(self._symbols))
            sites, _ = sites_of(self._capture, every, known_values(self._capture, every, floats))
            free = size_symbols(self._symbols).keys() - pinned_symbols(sites, every)
            symbolic = ((place, one) for place, one in enumerate(self._symbols.listed) if not isinstance(one, int))
            self._pinned = [place for place, one in symbolic if one.node.expr.free_symbols.isdisjoint(free)]
            self._free = free
        return self._free

    def plan(self, values: Sequence[Any], floats: Mapping[int, float]) -> RangePlan | None:
        """Plans for a range around this call. Returns None if a plan for its own sizes serves it better."""
        capture, provider = self._capture, self._provider
        sizes = RangedSizes(capture.module.graph, self._symbols, values, self._free_symbols(values, floats))
        known = known_values(capture, sizes, floats)
        need_of = functools.cache(lambda one: Need(one, sizes, self._specialised))
        sites, left = sites_of(capture, sizes, known, lambda site: need_of(site.workload))
        needs, found = {site: need_of(site.workload) for site in sites}, dict[Site, Kernel]()
        if not any(need.wanted.ranges for need in needs.values()):
            return None
        elsewhere: list[Region] = []
        for device, own in by_device(sites).items():
            kernels = provider.ranges(dict.fromkeys(needs[site] for site in own), device)
            found |= {site: kernels[needs[site]] for site in own if needs[site] in kernels}
            missed = {site.workload: needs[site] for site in own if site not in found and not provider.trials}
            if missed and provider.kernels([need.now for need in missed.values()], device):
                return None
            for workload, need in missed.items():
                served = (sizes_served(one, workload) for one in provider.relatives(need.now, device))
                elsewhere += [Region.of(limits, sizes) for limits in served if limits is not None]
        if not (provider.tunes or any(kernel.workload.ranges for kernel in found.values())):
            return None
        named = {site: found[site].workload if site in found else need.wanted for site, need in needs.items()}
        chosen = choose(named, found, left, sizes, provider)
        body = rewrite(capture, sizes, known, chosen) if chosen else None
        limits = (one for site, workload in named.items() for one in sizes_served(workload, site.workload) or ())
        # A kernel that is tuned for this very call, and yet is missing, cannot be used here.
        elsewhere = [one for one in elsewhere if sizes.factors(values) not in one]
        return RangePlan(sizes, Region.of(limits, sizes), elsewhere, body, len(sites) - len(found))

    @functools.cached_property
    def _specialised(self) -> bool:
        """Whether Dynamo has fixed an input's batch size or length at 1."""
        given = (example_of(one) for one in self._capture.inputs if one not in self._capture.weights)
        shapes = (one.shape[: 2 if one.dim() <= 3 else 1] for one in given if isinstance(one, torch.Tensor))
        return any(isinstance(size, int) and size == 1 for shape in shapes for size in shape)
