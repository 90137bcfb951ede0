"""Writes to a graph's inputs in place again. Functionalised, one new row of a KV cache would copy the cache twice."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Site
from tunefarm.pytorch.graph.constant_folding import may_alias
from tunefarm.pytorch.graph.flops import name_of
from tunefarm.pytorch.rewriting.calls import sources_of

_INDEXED = ("index_copy", "index_put", "index_add", "index_fill", "scatter", "scatter_add")
_THROUGH_VIEWS = {"slice_scatter": torch.ops.aten.slice.Tensor, "select_scatter": torch.ops.aten.select.int}


def writes_in_place(graph: fx.Graph, sites: Collection[Site]) -> dict[fx.Node, Callable[..., Any]]:
    """The function that takes the place of each partial write to an input, and of the copy back that follows."""
    found: dict[fx.Node, Callable[..., Any]] = {}
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        given, last, writes = copy.args[0], copy.args[1], []
        while name_of(last) in (*_INDEXED, *_THROUGH_VIEWS) and last.op == "call_function":
            writes.append(last)
            last = last.args[0]
        if last is given and all(_is_last_use(write, copy, sites) for write in writes):
            found |= {write: _in_place(write) for write in writes} | {copy: _already_written}
    return found


def _is_last_use(write: Any, copy: fx.Node, sites: Collection[Site]) -> bool:
    """Whether nothing reads the old values from then on. A kernel reads its operands where its result stands."""
    aliases, waiting = set[fx.Node](), [write.args[0]]
    while waiting:
        aliases.add(one := waiting.pop())
        waiting += [user for user in one.users if user.op == "call_function" and may_alias(user)]
    readers = {user for one in aliases for user in one.users} - {write, copy}
    readers |= {site.result.origin for site in sites if not aliases.isdisjoint(sources_of(site))}
    others: list[fx.Node] = []
    fx.map_arg((write.args[1:], write.kwargs), others.append)
    return aliases.isdisjoint(others) and all(reader < write for reader in readers)


def _in_place(write: Any) -> Callable[..., Any]:
    if (view := _THROUGH_VIEWS.get(name_of(write))) is None:
        return getattr(getattr(torch.ops.aten, f"{name_of(write)}_"), write.target._overloadname)  # type: ignore[no-any-return]

    def write_through_view(tensor: torch.Tensor, values: torch.Tensor, *place: Any, **named: Any) -> torch.Tensor:
        view(tensor, *place, **named).copy_(values)
        return tensor

    return write_through_view


def _already_written(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return tensor
