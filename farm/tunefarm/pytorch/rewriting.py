"""Copies the functionalised graph with kernels in the place of some nodes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Site
from tunefarm.pytorch.calling import MASK_PLACE, has_mask, kernel_call, mask_call, sources_of
from tunefarm.pytorch.capture import Capture
from tunefarm.pytorch.known import is_pure
from tunefarm.pytorch.sizes import Sizes, example_of
from tunefarm.runtime.kernel import Kernel


def rewrite(capture: Capture, sizes: Sizes, chosen: Mapping[Site, Kernel]) -> Callable[..., Any]:
    graph, copies, masks = fx.Graph(), dict[fx.Node, Any](), dict[object, fx.Node]()
    ending = {site.result.origin: site for site in chosen}
    for source in capture.module.graph.nodes:
        if source.op == "output":
            for view in capture.false_views() - ending.keys():
                copies[view] = graph.call_method("detach", (copies[view],))
        if (site := ending.get(source)) is None:
            copies[source] = copy_node(graph, source, sizes, copies)
            continue
        inputs = [copies[one] for one in sources_of(site)]
        if has_mask(site):
            kind = site.operands[MASK_PLACE], site.workload.arguments[MASK_PLACE]
            if kind not in masks:
                masks[kind] = graph.call_function(mask_call(site), (inputs[MASK_PLACE],))
            inputs[MASK_PLACE] = masks[kind]
        copies[source] = graph.call_function(kernel_call(site, chosen[site], sizes), tuple(inputs))
    for node in reversed(graph.nodes):
        if not node.users and is_pure(node) and node.meta.get("has_result"):
            graph.erase_node(node)
    return fx.GraphModule(capture.module, graph).forward


def copy_node(graph: fx.Graph, source: fx.Node, sizes: Sizes, copies: Mapping[fx.Node, Any]) -> Any:
    """Sizes become numbers, so that asking for a tensor's size does not keep it in the graph."""
    example = example_of(source)
    if source.op not in ("placeholder", "output") and (value := sizes.of(example)) is not None:
        return value
    args, kwargs = fx.map_arg(sizes.fixed((source.args, source.kwargs)), copies.__getitem__)
    node = graph.create_node(source.op, source.target, args, kwargs, source.name)
    node.meta["has_result"] = isinstance(example, torch.Tensor | tuple | list)  # An assertion has none, and must stay.
    return node
