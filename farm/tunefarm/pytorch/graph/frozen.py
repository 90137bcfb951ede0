"""Cuts a training graph where gradients begin, so that a frozen backbone still runs on kernels.

AOTAutograd's own training graphs have no second derivative, so what follows the cut stays with eager autograd.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.pytorch.graph.capture import needs_gradient
from tunefarm.pytorch.graph.flops import name_of
from tunefarm.pytorch.graph.sizes import example_of


def with_frozen_start(
    module: fx.GraphModule, compile_start: Callable[[fx.GraphModule], Callable[..., Any]]
) -> fx.GraphModule:
    """The same graph, with one call in the place of the operators that come before any gradient."""
    inputs = module.graph.find_nodes(op="placeholder")
    body = [one for one in module.graph.nodes if one.op != "placeholder"]
    if not (cut := _cut(body)):
        return module
    live = _live(body[:cut], body[cut:])
    start, copies = _copied(inputs, body[:cut])
    start.output(tuple(copies[one] for one in live))
    compiled = compile_start(fx.GraphModule(module, start))

    def frozen_start(*arguments: Any) -> Any:
        return compiled(*arguments)

    rest, copies = _copied(inputs, [])
    results = rest.call_function(frozen_start, tuple(copies.values()))
    copies |= {one: rest.call_function(operator.getitem, (results, place)) for place, one in enumerate(live)}
    for source in body[cut:]:
        copies[source] = rest.node_copy(source, copies.__getitem__)
    return fx.GraphModule(module, rest)


def _cut(body: Sequence[fx.Node]) -> int:
    """The last place before any gradient at which only tensors and sizes cross, and gradients are recorded."""
    first = next((place for place, one in enumerate(body) if needs_gradient(one)), 0)
    if any("requires_grad" in name_of(one) or "nesting" in name_of(one) for one in body[:first]):
        return 0
    for cut in range(first, 0, -1):
        switches = [one.args[0] for one in body[:cut] if name_of(one) == "_set_grad_enabled"]
        live = [example_of(one) for one in _live(body[:cut], body[cut:])]
        if switches[-1:] != [False] and all(isinstance(one, torch.Tensor | torch.SymInt) for one in live):
            return cut if any(isinstance(one, torch.Tensor) for one in live) else 0
    return 0


def _live(before: Sequence[fx.Node], after: Sequence[fx.Node]) -> list[fx.Node]:
    later = set(after)
    return [one for one in before if not later.isdisjoint(one.users)]


def _copied(inputs: Sequence[fx.Node], body: Sequence[fx.Node]) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for source in (*inputs, *body):
        copies[source] = graph.node_copy(source, copies.__getitem__)
    return graph, copies
