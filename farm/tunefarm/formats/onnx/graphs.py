"""Walks, orders and adds to ONNX graphs, with those that lie inside an `If` or a `Loop`."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

STANDARD, MICROSOFT = "", "com.microsoft"


def kind_of(node: NodeProto) -> tuple[str, str]:
    return STANDARD if node.domain == "ai.onnx" else node.domain, node.op_type


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def opset_of(model: onnx.ModelProto) -> int:
    return next((one.version for one in model.opset_import if one.domain in (STANDARD, "ai.onnx")), 1)


def at(names: Sequence[str], place: int) -> str:
    """An optional input or output, which is left out either by an empty name or by a short list."""
    return names[place] if place < len(names) else ""


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for one in node.attribute for graph in ([one.g] if one.HasField("g") else one.graphs)]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def defined_in(graph: GraphProto) -> list[str]:
    given: list[Any] = [*graph.input, *graph.initializer, *(one.values for one in graph.sparse_initializer)]
    return [*(one.name for one in given), *(name for node in graph.node for name in node.output if name)]


def reads_of(node: NodeProto) -> list[str]:
    """Its inputs, and what the graphs inside it read from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = set(defined_in(graph))
        inner = [*(name for one in graph.node for name in reads_of(one)), *(one.name for one in graph.output)]
        names += [name for name in inner if name not in own]
    return names


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Sorts the nodes topologically, and otherwise keeps their order. Raises `ValueError` if they form a cycle."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    waits = [{makers[name] for name in reads_of(node) if name in makers} for node in nodes]
    users, ready, ordered = defaultdict[int, list[int]](list), [], []
    for place, own in enumerate(waits):
        ready += [] if own else [place]
        for maker in own:
            users[maker].append(place)
    while ready:
        ordered.append(nodes[place := heapq.heappop(ready)])
        for user in users[place]:
            waits[user].remove(place)
            if not waits[user]:
                heapq.heappush(ready, user)
    if len(ordered) < len(nodes):
        raise ValueError("its nodes form a cycle")
    return ordered


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    copies = GraphProto(node=nodes)  # They may be the graph's own.
    del graph.node[:]
    graph.node.extend(copies.node)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Renames tensors in the graph and in those inside it."""
    for own in all_graphs(graph):
        named: list[Any] = [*own.input, *own.output, *own.value_info, *own.initializer]
        for one in named:
            one.name = names.get(one.name, one.name)
        for listed in (side for node in own.node for side in (node.input, node.output)):
            listed[:] = [names.get(name, name) for name in listed]


class NodeWriter:
    """Makes nodes for one version of ONNX's operators. Asked for the same twice, it gives the first one's output."""

    def __init__(self, prefix: str, opset: int) -> None:
        self._prefix, self.opset = prefix, opset
        self.nodes: list[NodeProto] = []
        self._made: dict[str, str] = {}

    def __call__(self, kind: str, *inputs: str, output: str = "", domain: str = STANDARD, **attributes: Any) -> str:
        key = repr((kind, inputs, attributes))
        if output or key not in self._made:
            self._made[key] = output or self.new_name()
            self.nodes.append(helper.make_node(kind, inputs, [self._made[key]], domain=domain, **attributes))
        return self._made[key]

    def new_name(self) -> str:
        return f"{self._prefix}/tunefarm_{len(self.nodes)}"

    def undoes(self, kind: str, given: str, result: str, **attributes: Any) -> None:
        """Notes that such a node of `given` would only give `result` back."""
        self._made[repr((kind, (given,), attributes))] = result

    def constant(self, values: float | Sequence[float], kind: int = onnx.TensorProto.INT64) -> str:
        with np.errstate(over="ignore"):
            return self("Constant", value=helper.make_tensor("", kind, np.shape(values), np.ravel(values).tolist()))

    def slice(self, tensor: str, axis: int, start: int, end: int) -> str:
        if self.opset < 10:
            return self("Slice", tensor, starts=[start], ends=[end], axes=[axis])
        return self("Slice", tensor, *(self.constant([one]) for one in (start, end, axis)))

    def unsqueeze(self, tensor: str, *axes: int) -> str:
        if self.opset < 13:
            return self("Unsqueeze", tensor, axes=axes)
        return self("Unsqueeze", tensor, self.constant(axes))
