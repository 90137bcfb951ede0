"""Copies a graph with kernels in the place of some nodes, and times a kernel against those nodes."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Node, Site
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.pytorch.calling import kernel_call, mask_call
from tunefarm.pytorch.sizes import Sizes, example_of
from tunefarm.runtime.kernel import Kernel

_MIN_ROUNDS, _MAX_ROUNDS = 5, 50
_RACE_S, _LOSING_RACE_S = 0.1, 1.0


def rewrite(
    module: fx.GraphModule, sizes: Sizes, nodes: Sequence[Node], chosen: Mapping[Site, Kernel]
) -> Callable[..., Any]:
    graph, copies, masks = fx.Graph(), dict[fx.Node, fx.Node](), dict[object, fx.Node]()
    ending, effects = {site.result.origin: site for site in chosen}, {one.origin for one in nodes if one.op == "effect"}
    for source in module.graph.nodes:
        if source in effects:
            masks.clear()
        if (site := ending.get(source)) is None:
            copies[source] = _copy(graph, source, sizes, copies)
            continue
        inputs = [copies[one.source.origin] for one in site.operands]
        if _has_mask(site):
            kind = site.operands[3], site.workload.arguments[3]
            inputs[3] = masks[kind] = masks.get(kind) or graph.call_function(mask_call(kind[0], site), (inputs[3],))
        copies[source] = graph.call_function(_call(site, chosen[site], sizes), tuple(inputs))
    for source in sorted({one.origin for site in chosen for one in site.covered if one.origin}, reverse=True):
        if not copies[source].users:
            graph.erase_node(copies[source])
    return fx.GraphModule(module, graph).forward


def speed_up(site: Site, kernel: Kernel, sizes: Sizes) -> float:
    """PyTorch's time over the kernel's, on made-up tensors with the real ones' strides."""
    graph, covered = fx.Graph(), sorted({one.origin for one in site.covered if one.origin})
    read = (one for source in covered for one in source.all_input_nodes if one not in covered)
    given = {one: _made_up(one, sizes) for one in read if sizes.of(example_of(one)) is None}
    copies = {one: graph.placeholder(f"given{number}") for number, one in enumerate(given)}
    for source in covered:
        copies[source] = _copy(graph, source, sizes, copies)
    graph.output(copies[site.result.origin])
    inputs = [given[one.source.origin] for one in site.operands]
    if _has_mask(site):
        inputs[3] = mask_call(site.operands[3], site)(inputs[3])
    theirs = functools.partial(fx.GraphModule(torch.nn.Module(), graph).forward, *given.values())
    ours = functools.partial(_call(site, kernel, sizes), *inputs)
    wait = functools.partial(torch.cuda.synchronize, inputs[0].device) if inputs[0].is_cuda else lambda: None
    times: tuple[list[float], list[float]] = [], []
    with torch.no_grad():
        while not _is_settled(*times):
            for call, own in zip((theirs, ours), times, strict=True):
                own.append(_seconds(call, wait, repeats=8 if inputs[0].is_cuda else 1))
    return min(times[0]) / min(times[1])


def _is_settled(theirs: list[float], ours: list[float]) -> bool:
    """A kernel that seems slower races on, since the farm that has just tuned it may still be busy on these cores."""
    if len(ours) < _MIN_ROUNDS:
        return False
    limit_s = _RACE_S if min(ours) < min(theirs) else _LOSING_RACE_S
    return len(ours) >= _MAX_ROUNDS or sum(theirs) + sum(ours) >= limit_s


def _seconds(call: Callable[[], object], wait: Callable[[], object], repeats: int) -> float:
    """On a GPU, calls in a row overlap their launches with their work, as in a model."""
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return time.perf_counter() - started


def _has_mask(site: Site) -> bool:
    return isinstance(site.workload, Attention) and site.workload.mask


def _call(site: Site, kernel: Kernel, sizes: Sizes) -> Callable[..., torch.Tensor]:
    return kernel_call(site, kernel, sizes.strides(site.result.origin) or ())


def _copy(graph: fx.Graph, source: fx.Node, sizes: Sizes, copies: Mapping[fx.Node, fx.Node]) -> fx.Node:
    """Sizes become numbers, so that asking for a tensor's size does not keep it in the graph."""
    if source.op not in ("placeholder", "output") and (value := sizes.of(example_of(source))) is not None:
        return torch.Size(value) if isinstance(example_of(source), torch.Size) else value  # type: ignore[return-value]
    args, kwargs = fx.map_arg(sizes.fixed((source.args, source.kwargs)), copies.__getitem__)
    return graph.create_node(source.op, source.target, args, kwargs, source.name)


def _made_up(source: fx.Node, sizes: Sizes) -> torch.Tensor:
    """It leaves the user's random numbers alone."""
    example = example_of(source)
    shape, strides = sizes.of(example.shape), sizes.strides(source) or ()
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.rand(count, generator=torch.Generator().manual_seed(0), device="cpu") + 0.01
    return values.to(example.device, example.dtype).as_strided(shape, strides)
