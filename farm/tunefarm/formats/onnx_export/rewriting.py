"""Copies a model with operators in the place of some sites, and without what only those sites needed."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx
from onnx import GraphProto, NodeProto, helper

from tunefarm.core.graph.nodes import NotTakenError
from tunefarm.formats.onnx.graphs import STANDARD, all_graphs, in_order, kind_of, opset_of, set_nodes, subgraphs
from tunefarm.formats.onnx.reading import Point
from tunefarm.formats.onnx_export.calls import Call, sources_of
from tunefarm.formats.onnx_export.emitting import Emitter, noted_result
from tunefarm.formats.onnx_export.formulas import Axis, fit_shape
from tunefarm.formats.onnx_export.library import Library

_SHAPE_OPS = ((STANDARD, "Shape"), (STANDARD, "Size"))


class Rewriter:
    def __init__(self, library: Library, axes: Mapping[str, Axis], points: Sequence[Point]) -> None:
        self._library, self._axes, self._points = library, axes, points

    def rewrite(self, original: onnx.ModelProto, calls: Iterable[Call], decomposed: bool = False) -> onnx.ModelProto:
        """`decomposed` says that the model already has fused nodes' parts in their place."""
        model = onnx.ModelProto()
        model.CopyFrom(original)
        if ending := {call.site.result.origin: call for call in calls}:
            model.opset_import.append(helper.make_opsetid(self._library.domain, 1))
            opset, before = opset_of(model), _needed(model.graph, for_shapes=False)
            self._replace(model.graph, ending, {} if decomposed else _decompositions(ending.values()), opset)
            after = _needed(model.graph, for_shapes=False)
            self._replace_shape_ops(model.graph, before - after, after, _makers(model.graph), opset)
        _prune(model.graph, _needed(model.graph, for_shapes=True))
        return model

    def _replace(
        self, graph: GraphProto, ending: Mapping[str, Call], decompositions: Mapping[str, list[NodeProto]], opset: int
    ) -> None:
        nodes, emitter = [], Emitter(f"{graph.name}/calls", opset, self._library.domain)
        noted, names = (
            {one.name for one in (*graph.value_info, *graph.output)},
            {axis: name for name, axis in self._axes.items()},
        )
        for node in graph.node:
            for inner in subgraphs(node):
                self._replace(inner, ending, decompositions, opset)
            for part in decompositions.get(node.output[0], [node]) if node.output else [node]:
                if call := next((ending[name] for name in part.output if name in ending), None):
                    emitter.call(call, self._library.names[call])
                    graph.value_info.extend([] if call.site.result.origin in noted else [noted_result(call, names)])
                else:
                    nodes.append(part)
        set_nodes(graph, in_order([*nodes, *emitter.add.nodes]))

    def _replace_shape_ops(
        self,
        graph: GraphProto,
        gone: Collection[str],
        kept: Collection[str],
        makers: Mapping[str, list[str]],
        opset: int,
    ) -> None:
        """Exporters ask for the shapes of tensors that a kernel no longer makes. Formulas then give those."""
        nodes, emitter = [], Emitter(f"{graph.name}/shapes", opset, self._library.domain)
        for node in graph.node:
            for inner in subgraphs(node):
                self._replace_shape_ops(inner, gone, kept, makers, opset)
            nodes.append(node)
            if kind_of(node) in _SHAPE_OPS and node.input[0] in gone and node.output[0] in kept:
                with contextlib.suppress(NotTakenError):  # The tensor is then made after all.
                    near = _ancestors_among(node.input[0], kept, makers)
                    vector = emitter.shape(fit_shape(self._values_of(node.output[0]), self._axes.values(), near))
                    emitter.add("Identity" if node.op_type == "Shape" else "Squeeze", vector, output=node.output[0])
                    nodes.pop()
        set_nodes(graph, in_order([*nodes, *emitter.add.nodes]))

    def _values_of(self, name: str) -> dict[Point, list[int]]:
        found = {point: point.inference.tensors[name].values for point in self._points if point.inference.makes(name)}
        if not found or any(values is None for values in found.values()):
            raise NotTakenError
        return {point: values.ravel().tolist() for point, values in found.items() if values is not None}


def _decompositions(calls: Iterable[Call]) -> dict[str, list[NodeProto]]:
    """The parts of each fused node that a kernel takes any of, by its first output. The others stay fused."""
    found: dict[str, list[NodeProto]] = {}
    for point in {call.points[-1] for call in calls}:
        sites = [call.site for call in calls if call.points[-1] is point]
        covered = {one.origin for site in sites for one in site.covered}
        read = {name for site in sites for name in sources_of(site)}
        parts: dict[str, list[NodeProto]] = {}
        for step in (step for steps in point.inference.steps.values() for step in steps if step.fused):
            parts.setdefault(step.fused.output[0] if step.fused else "", []).append(step.node)
        for name, own in parts.items():
            made = {output for part in own for output in part.output}
            found |= {name: own} if made & covered or (made - {name}) & read else {}
    return found


def _makers(main: GraphProto) -> dict[str, list[str]]:
    """What each tensor is made from. An `If` or a `Loop` needs the outputs of the graphs inside it."""
    return {
        name: [*filter(None, node.input), *(one.name for inner in subgraphs(node) for one in inner.output)]
        for graph in all_graphs(main)
        for node in graph.node
        for name in filter(None, node.output)
    }


def _needed(main: GraphProto, for_shapes: bool) -> set[str]:
    """The tensors that the outputs need: for their values or, with `for_shapes`, only for their shapes too."""
    makers, waiting = _makers(main), [one.name for one in main.output]
    if not for_shapes:
        nodes = (node for graph in all_graphs(main) for node in graph.node)
        makers |= {node.output[0]: [] for node in nodes if kind_of(node) in _SHAPE_OPS}
    needed = set(waiting)
    while waiting:
        new = set(makers.get(waiting.pop(), ())) - needed
        needed |= new
        waiting += new
    return needed


def _ancestors_among(name: str, kept: Collection[str], makers: Mapping[str, list[str]]) -> list[str]:
    seen = [name]
    for one in seen:
        seen += [] if one in kept else [other for other in makers.get(one, ()) if other not in seen]
    return [one for one in seen if one in kept]


def _prune(graph: GraphProto, needed: Collection[str]) -> None:
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        _prune(inner, needed)
    inputs = {one.name for one in graph.input}
    for listed in (graph.initializer, graph.value_info):
        for place in reversed(range(len(listed))):
            if listed[place].name not in needed and listed[place].name not in inputs:
                del listed[place]
    for place in reversed(range(len(graph.node))):
        if not any(name in needed for name in graph.node[place].output):
            del graph.node[place]
