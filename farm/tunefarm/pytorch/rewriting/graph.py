"""Copies the functionalised graph with kernels in the place of some nodes."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Site
from tunefarm.core.operators.attention.workload import MASK_PLACE
from tunefarm.pytorch.graph.capture import Capture
from tunefarm.pytorch.graph.constant_folding import KnownValues, is_pure
from tunefarm.pytorch.graph.flops import name_of
from tunefarm.pytorch.graph.sizes import Sizes, example_of
from tunefarm.pytorch.rewriting.calls import (
    SiteCall,
    Step,
    has_mask,
    is_contiguous,
    mask_call,
    norm_sources,
    sources_of,
)
from tunefarm.pytorch.rewriting.chains import join_chains
from tunefarm.pytorch.rewriting.in_place import writes_in_place
from tunefarm.pytorch.rewriting.layouts import freely_strided
from tunefarm.runtime.kernel import Kernel

_SAME_BYTES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "alias", "clone", "detach", "slice")
_TRANSPOSES = ("transpose", "permute")


def rewrite(capture: Capture, sizes: Sizes, known: KnownValues, chosen: Mapping[Site, Kernel]) -> Callable[..., Any]:
    """The result takes the factors of the call's sizes, and then the graph's inputs."""
    graph, copies, masks = fx.Graph(), dict[fx.Node, Any](), dict[object, fx.Node]()
    factors, calls = graph.placeholder("tunefarm_factors"), dict[fx.Node, SiteCall]()
    ending = {site.result.origin: site for site in chosen}
    in_place, free = writes_in_place(capture.module.graph, chosen), freely_strided(capture.module.graph, chosen, sizes)
    stored = capture.module.graph.find_nodes(op="get_attr")
    attributes = {one.target: operator.attrgetter(one.target)(capture.module) for one in stored}
    for source in capture.module.graph.nodes:
        if source.op == "output":
            for view in capture.spurious_views() - ending.keys():
                copies[view] = graph.call_method("detach", (copies[view],))
        if site := ending.get(source):
            call, inputs = (
                SiteCall(site, chosen[site], sizes, source in free),
                [copies[one] for one in sources_of(site)],
            )
            if has_mask(site):  # Layers share one that has been made additive.
                kind = site.operands[MASK_PLACE], site.workload.arguments[MASK_PLACE]
                if kind not in masks:
                    masks[kind] = graph.call_function(mask_call(site, sizes), (factors, inputs[MASK_PLACE]))
                inputs[MASK_PLACE] = masks[kind]
            if site.norm:
                inputs[1:3] = _folded(
                    graph, call, factors, inputs[1], *(copies[one] for one in norm_sources(site.norm))
                )
            elif call.on_cpu and (place := site.workload.constant_place) is not None:
                inputs[place] = _packed_first(graph, call.copies[place], factors, inputs[place])
            copies[source] = graph.call_function(_named(call.tunefarm_kernel, "tunefarm_kernel"), (factors, *inputs))
            calls[copies[source]] = call
        elif (tensor := known.foldable(source)) is not None:
            attributes[source.name], copies[source] = tensor, graph.get_attr(source.name)
        elif source.op == "call_function" and sizes.varies(source) and sizes.of(example_of(source)) is not None:
            copies[source] = graph.call_function(_named(sizes.node_reader(source), "tunefarm_size"), (factors,))
        else:
            copies[source] = copy_node(graph, source, sizes, copies, in_place.get(source))
    nodes = {source: copy for source, copy in copies.items() if isinstance(copy, fx.Node)}
    _erase_unused(graph, nodes)
    pure = {copy for source, copy in nodes.items() if _changes_nothing(source) and source not in in_place}
    views = {copy for source, copy in nodes.items() if _is_same_bytes(source, sizes) and source not in ending}
    views -= {nodes[source] for source in nodes if not free.isdisjoint(source.all_input_nodes)}
    join_chains(graph, calls, views, pure | set(masks.values()), sizes)
    _erase_unused(graph, nodes)
    return fx.GraphModule(attributes, graph).forward


def _packed_first(graph: fx.Graph, pack: Step | None, factors: fx.Node, weight: fx.Node) -> fx.Node:
    """Weights are checked together as the graph starts. After a kernel, that code would have left the CPU's caches."""
    if pack is None or weight.op != "placeholder":
        return weight
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        return graph.call_function(_named(pack, "tunefarm_weight"), (factors, weight))


def _folded(graph: fx.Graph, call: SiteCall, factors: fx.Node, *weights: fx.Node) -> list[fx.Node]:
    """The operands that a batch norm is folded into. As with other weights, that is checked as the graph starts."""
    first = all(one.op == "placeholder" for one in weights)
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next if first else None):
        both = graph.call_function(_named(call.folded, "tunefarm_folded"), (factors, *weights))
        return [graph.call_function(operator.getitem, (both, place)) for place in (0, 1)]


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A graph's code calls a function by its name."""
    own: Any = functools.partial(function)
    own.__name__, own.__module__ = name, __name__
    return own  # type: ignore[no-any-return]


def _erase_unused(graph: fx.Graph, nodes: Mapping[fx.Node, fx.Node]) -> None:
    """What never had a user is there for its effect, and stays."""
    for source, node in reversed(list(nodes.items())):
        if source.users and source.op != "placeholder" and not node.users and not node._erased:
            graph.erase_node(node)


def _changes_nothing(source: fx.Node) -> bool:
    return is_pure(source) or source.op in ("placeholder", "get_attr") or isinstance(example_of(source), torch.SymInt)


def _is_same_bytes(source: fx.Node, sizes: Sizes) -> bool:
    """Whether it and its input are contiguous, and hold the same."""
    if not (
        is_pure(source)
        and name_of(source) in _SAME_BYTES + _TRANSPOSES
        and isinstance(before := source.args[0], fx.Node)
    ):
        return False
    forms = set()
    for node in (source, before):
        shape, strides = sizes.of(example_of(node).shape), sizes.strides(node)
        if shape is None or strides is None or not is_contiguous(shape, strides):
            return False
        forms.add((math.prod(shape), example_of(node).dtype))
    return len(forms) == 1


def copy_node(
    graph: fx.Graph,
    source: fx.Node,
    sizes: Sizes,
    copies: Mapping[fx.Node, Any],
    target: Callable[..., Any] | None = None,
) -> Any:
    """Sizes become numbers, so that asking for a tensor's size does not keep it in the graph."""
    if source.op not in ("placeholder", "output") and (value := sizes.of(example_of(source))) is not None:
        return value
    args, kwargs = fx.map_arg(sizes.fixed((source.args, source.kwargs)), copies.__getitem__)
    return graph.create_node(source.op, target or source.target, args, kwargs, source.name)
