"""Decides, for one graph at one set of sizes, which kernels run in the place of PyTorch's operators."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Node, NotTakenError, Site
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.operators.convolution.workload import Convolution
from tunefarm.core.workload import Workload
from tunefarm.formats.graphs.sites import Left, find_sites, network_of
from tunefarm.pytorch import coverage
from tunefarm.pytorch.graph.capture import Capture
from tunefarm.pytorch.graph.constant_folding import KnownValues
from tunefarm.pytorch.graph.flops import flops_of, name_of
from tunefarm.pytorch.graph.lowering import Lowering
from tunefarm.pytorch.graph.sizes import Sizes, example_of
from tunefarm.pytorch.planning.racing import race_key, speed_up
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.pytorch.rewriting.calls import is_contiguous, sources_of
from tunefarm.pytorch.rewriting.graph import rewrite
from tunefarm.pytorch.rewriting.layouts import freely_strided
from tunefarm.pytorch.state import STATE, GraphReport, KernelUse
from tunefarm.runtime.kernel import Kernel

_Choice = tuple[str, float | None]
"""A site's status and its kernel's speed-up, as in `KernelUse`."""


def plan(
    capture: Capture, sizes: Sizes, floats: Mapping[int, float], provider: KernelProvider
) -> Callable[..., Any] | None:
    """Reports the choices, and returns the graph with its kernels, or None if no kernel would run."""
    known = known_values(capture, sizes, floats)
    sites, left = sites_of(capture, sizes, known)
    found: dict[Site, Kernel] = {}
    for device, own in by_device(sites).items():
        kernels = provider.kernels(dict.fromkeys(site.workload for site in own), device)
        found |= {site: kernels[site.workload] for site in own if site.workload in kernels}
    chosen = choose({site: site.workload for site in sites}, found, left, sizes, provider)
    return (
        functools.partial(capture.call, functools.partial(rewrite(capture, sizes, known, chosen), ()))
        if chosen
        else None
    )


def known_values(capture: Capture, sizes: Sizes, floats: Mapping[int, float]) -> KnownValues:
    return KnownValues(capture.module, sizes, {capture.inputs[place]: value for place, value in floats.items()})


def by_device(sites: Iterable[Site]) -> dict[torch.device, list[Site]]:
    groups: dict[torch.device, list[Site]] = {}
    for site in sites:
        groups.setdefault(_device(site), []).append(site)
    return groups


def choose(
    named: Mapping[Site, Workload], found: Mapping[Site, Kernel], left: Left, sizes: Sizes, provider: KernelProvider
) -> dict[Site, Kernel]:
    """Keeps the kernels that beat PyTorch, and reports each site under the workload that `named` has for it."""
    free = freely_strided(next(iter(found)).result.origin.graph, found, sizes) if found else set()
    race = functools.partial(speed_up, sizes=sizes, kernels_in_graph=len(found), free=free)
    choices = {site: _choose(site, found.get(site), sizes, race if provider.compare else None) for site in named}
    _report(choices, named, left, provider.miss_reason())
    return {site: found[site] for site, (status, _) in choices.items() if status == "hit"}


def report_refusal(graph: fx.Graph, sizes: Sizes, reason: str) -> None:
    """Records that one of Dynamo's graphs runs as it is."""
    calls = (one for one in graph.nodes if one.op in ("call_function", "call_method"))
    nodes = (Node("other", label=name_of(one), flops=flops_of(one, sizes)) for one in calls)
    _report({}, {}, {node: reason for node in nodes if node.flops}, "")


def sites_of(
    capture: Capture, sizes: Sizes, known: KnownValues, check: Callable[[Site], object] = lambda _: None
) -> tuple[list[Site], Left]:
    """`check` may refuse more sites, as `find_sites` has it."""

    def options(node: Node) -> dict[str, Any]:
        on_cpu = example_of(node.origin or node.users[0].origin).is_cpu
        return {"dtype": node.dtype, "threads": torch.get_num_threads() if on_cpu else 1}

    def check_site(site: Site) -> None:
        _check_callable(site, sizes)
        check(site)

    capture.check_strides(sizes)
    nodes = Lowering(capture.module.graph, sizes, capture.weights, known).nodes
    return find_sites(nodes, options, check_site, sizes.ranged)


def _check_callable(site: Site, sizes: Sizes) -> None:
    """Some operands may be strided, and are then copied: attention's, a convolution's, and a product's with a weight.

    An epilogue's may be too, or its product would be lost with it.
    """
    sources = sources_of(site)
    if not all((site.result.origin, *sources)):
        raise NotTakenError("its bias is broadcast in another way than along the last axis")
    for place, source in enumerate(sources):
        shape, strides = sizes.of(example_of(source).shape), sizes.strides(source)
        if strides is None or example_of(source).device != _device(site):
            raise NotTakenError("its tensors are on several devices")
        may_be_strided = site.workload.constant_place is not None or isinstance(site.workload, Attention | Convolution)
        may_be_strided |= isinstance(site.workload, Contraction) and place > 1
        if not (may_be_strided or is_contiguous(shape, strides)):
            raise NotTakenError("an input is not contiguous")


def _device(site: Site) -> torch.device:
    device: torch.device = example_of(site.result.origin).device
    return device


def _choose(site: Site, kernel: Kernel | None, sizes: Sizes, race: Callable[[Site, Kernel], float] | None) -> _Choice:
    if kernel is None or race is None:
        return "hit" if kernel else "miss", None
    if (key := race_key(site, kernel, sizes)) not in STATE.speed_ups:
        STATE.speed_ups[key] = race(site, kernel)
    return "hit" if STATE.speed_ups[key] > 1 else "slower", STATE.speed_ups[key]


def _report(choices: Mapping[Site, _Choice], named: Mapping[Site, Workload], left: Left, miss_reason: str) -> None:
    by_status, by_reason = Counter[str](), Counter[str]()
    for site, (status, _) in choices.items():
        by_status[status] += _flops(site.covered)
    for node, reason in left.items():
        by_reason[f"{node.label} stays with PyTorch, since {reason}"] += node.flops
    by_reason += Counter({miss_reason: by_status["miss"], "its kernels are slower than PyTorch": by_status["slower"]})
    uses = Counter((named[site].simplified(), *choice) for site, choice in choices.items())
    report = GraphReport(
        kernels=tuple(
            KernelUse(workload=str(workload), count=count, status=status, speed_up=gain)
            for (workload, status, gain), count in uses.items()
        ),
        left_out=tuple(network_of([], left).left_out),
        flops=by_status["hit"] + by_reason.total(),
        kernel_flops=by_status["hit"],
    )
    STATE.note(report)
    coverage.note(report, by_reason, miss_reason)


def _flops(nodes: Sequence[Node]) -> int:
    return sum(node.flops for node in set(nodes))
