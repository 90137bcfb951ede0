"""Copies the functionalised graph with kernels in the place of some nodes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from tunefarm.core.graph.nodes import Site
from tunefarm.pytorch.calling import MASK_PLACE, has_mask, kernel_call, mask_call, sources_of
from tunefarm.pytorch.capture import Capture
from tunefarm.pytorch.in_place import writes_in_place
from tunefarm.pytorch.known import KnownValues
from tunefarm.pytorch.sizes import Sizes, example_of
from tunefarm.runtime.kernel import Kernel


def rewrite(capture: Capture, sizes: Sizes, known: KnownValues, chosen: Mapping[Site, Kernel]) -> Callable[..., Any]:
    graph, copies, masks = fx.Graph(), dict[fx.Node, Any](), dict[object, fx.Node]()
    ending = {site.result.origin: site for site in chosen}
    in_place = writes_in_place(capture.module.graph, chosen)
    stored = capture.module.graph.find_nodes(op="get_attr")
    attributes = {one.target: operator.attrgetter(one.target)(capture.module) for one in stored}
    for source in capture.module.graph.nodes:
        if source.op == "output":
            for view in capture.false_views() - ending.keys():
                copies[view] = graph.call_method("detach", (copies[view],))
        if site := ending.get(source):
            inputs = _kernel_inputs(graph, site, copies, masks)
            copies[source] = graph.call_function(kernel_call(site, chosen[site], sizes), inputs)
        elif (tensor := known.foldable(source)) is not None:
            attributes[source.name], copies[source] = tensor, graph.get_attr(source.name)
        else:
            copies[source] = copy_node(graph, source, sizes, copies, in_place.get(source))
    for source in reversed(capture.module.graph.nodes):  # What never had a user is there for its effect, and stays.
        if (
            source.users
            and source.op != "placeholder"
            and isinstance(node := copies[source], fx.Node)
            and not node.users
        ):
            graph.erase_node(node)
    return fx.GraphModule(attributes, graph).forward


def _kernel_inputs(
    graph: fx.Graph, site: Site, copies: Mapping[fx.Node, Any], masks: dict[object, fx.Node]
) -> tuple[fx.Node, ...]:
    """`masks` keeps those that have been made additive, for later layers."""
    inputs = [copies[one] for one in sources_of(site)]
    if has_mask(site):
        kind = site.operands[MASK_PLACE], site.workload.arguments[MASK_PLACE]
        if kind not in masks:
            masks[kind] = graph.call_function(mask_call(site), (inputs[MASK_PLACE],))
        inputs[MASK_PLACE] = masks[kind]
    return tuple(inputs)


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
