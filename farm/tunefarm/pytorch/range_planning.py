"""Plans a graph once for all the sizes that its kernels' ranges hold."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tunefarm.core.graph.nodes import Site
from tunefarm.core.index import next_power_of_two
from tunefarm.core.workload import Workload
from tunefarm.pytorch.capture import Capture
from tunefarm.pytorch.planning import by_device, choose, known_values, sites_of
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.pytorch.ranged_sizes import RangedSizes, size_symbols
from tunefarm.pytorch.ranges import Need, kernel_sizes, pinned_symbols
from tunefarm.pytorch.rewriting import rewrite
from tunefarm.pytorch.sizes import Factors, Symbols, example_of
from tunefarm.runtime.kernel import Kernel


@dataclass(frozen=True)
class RangePlan:
    sizes: RangedSizes
    limits: Sequence[tuple[Callable[[Factors], int], int, int]]
    """The plan holds while each of these sizes lies between its two ends."""
    body: Callable[..., Any] | None
    """It is None if no kernel would run."""
    misses: int

    def factors(self, values: Sequence[Any]) -> Factors | None:
        """None unless the plan holds for a call with these values."""
        factors = self.sizes.factors(values)
        for read, low, high in self.limits:
            if not low <= read(factors) <= high:
                return None
        return factors


class RangePlanner:
    def __init__(self, capture: Capture, symbols: Symbols, provider: KernelProvider) -> None:
        self._capture, self._symbols, self._provider = capture, symbols, provider
        self._free: set[Any] | None = None
        self._pinned: list[int] = []

    def pinned(self, values: Sequence[Any], floats: Callable[[], Mapping[int, float]]) -> tuple[Any, ...]:
        """The values that a plan cannot vary in."""
        if self._free is None:
            every = RangedSizes(self._capture.module.graph, self._symbols, values, size_symbols(self._symbols))
            sites, _ = sites_of(self._capture, every, known_values(self._capture, every, floats()))
            free = size_symbols(self._symbols).keys() - pinned_symbols(sites, every)
            symbolic = ((place, one) for place, one in enumerate(self._symbols.listed) if not isinstance(one, int))
            self._pinned = [place for place, one in symbolic if one.node.expr.free_symbols.isdisjoint(free)]
            self._free = free
        return tuple([values[place] for place in self._pinned])

    def plan(self, values: Sequence[Any], floats: Mapping[int, float]) -> RangePlan | None:
        """None if the call is better served by a plan for its own sizes."""
        capture, provider = self._capture, self._provider
        sizes = RangedSizes(capture.module.graph, self._symbols, values, self._free or ())
        known, need_of = (
            known_values(capture, sizes, floats),
            functools.cache(lambda one: Need(one, sizes, self._specialised)),
        )
        sites, left = sites_of(capture, sizes, known, lambda site: need_of(site.workload))
        needs, found = {site: need_of(site.workload) for site in sites}, dict[Site, Kernel]()
        if not any(need.wanted.ranges for need in needs.values()):
            return None
        for device, own in by_device(sites).items():
            kernels = provider.ranges(dict.fromkeys(needs[site] for site in own), device)
            found |= {site: kernels[needs[site]] for site in own if needs[site] in kernels}
            missed = dict.fromkeys(needs[site].now for site in own if site not in found)
            if missed and not provider.tunes and provider.kernels(missed, device):
                return None
        if not (provider.tunes or any(kernel.workload.ranges for kernel in found.values())):
            return None
        named = {site: found[site].workload if site in found else need.wanted for site, need in needs.items()}
        chosen = choose(named, found, left, sizes, provider)
        body = rewrite(capture, sizes, known, chosen) if chosen else None
        limits = {limit for site in sites for limit in self._limits(site, named[site], site in found, sizes)}
        return RangePlan(sizes, [(sizes.reader(size), *ends) for size, *ends in limits], body, len(sites) - len(found))  # type: ignore[misc]

    def _limits(self, site: Site, workload: Workload, found: bool, sizes: RangedSizes) -> list[tuple[int, int, int]]:
        """After a plain miss, the cache is asked again at sizes of another power of two, which some range may hold."""
        pairs = zip(kernel_sizes(workload, site.workload) or (), workload.ranges, strict=False)
        if found or self._provider.tunes:
            return [(size, one.low, one.high) for size, one in pairs]
        factors = sizes.factors(sizes.values)
        tops = {size: next_power_of_two(sizes.reader(size)(factors)) for size, _ in pairs}
        return [(size, top // 2 + 1, top) for size, top in tops.items()]

    @functools.cached_property
    def _specialised(self) -> bool:
        """Whether Dynamo has fixed an input's batch size or length at 1."""
        given = (example_of(one) for one in self._capture.inputs if one not in self._capture.weights)
        shapes = (one.shape[: 2 if one.dim() <= 3 else 1] for one in given if isinstance(one, torch.Tensor))
        return any(isinstance(size, int) and size == 1 for shape in shapes for size in shape)
