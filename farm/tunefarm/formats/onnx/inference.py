"""Works out every shape in a model for given sizes. Exporters compute shapes with operators, so those are run."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto

from tunefarm.core.graph.nodes import NotTakenError
from tunefarm.formats.onnx.graphs import STANDARD, all_graphs, kind_of, opset_of, reads_of, subgraphs
from tunefarm.formats.onnx.node_shapes import outputs_of
from tunefarm.formats.onnx.schemas import is_known, refusal_of
from tunefarm.formats.onnx.tensors import Tensor, in_common, stored, typed
from tunefarm.formats.onnx.unfusing import decomposed, is_fused

FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, LookupError, TypeError)
"""What a graph raises if it cannot run at some sizes."""
_MAX_SKIPPED = 256
_OVERRIDABLE_IR = 4


@dataclass(frozen=True)
class Step:
    """One of a graph's nodes, or one of those that a fused node is decomposed into."""

    node: NodeProto
    fused: NodeProto | None = None
    refusal: str = ""


class Model:
    """A loaded model, with what is known of it at all sizes."""

    def __init__(self, proto: onnx.ModelProto, path: Path) -> None:
        self.proto, self.path, self.opset = proto, path, opset_of(proto)
        self.graphs = {graph.name: graph for graph in all_graphs(proto.graph)}
        self.nodes = [node for graph in self.graphs.values() for node in graph.node]
        self.read = {name for node in self.nodes for name in node.input}
        self.read |= {one.name for graph in self.graphs.values() for one in graph.output}
        self.initializers = {one.name: one for graph in self.graphs.values() for one in graph.initializer}
        self.inputs = [one for one in proto.graph.input if one.name not in self.initializers]

    @functools.cached_property
    def stored(self) -> dict[str, Tensor]:
        constants = (node for node in self.nodes if node.op_type == "Constant" and node.attribute[0].name == "value")
        protos = self.initializers | {node.output[0]: node.attribute[0].t for node in constants}
        fed = {one.name for one in self.proto.graph.input} if self.proto.ir_version >= _OVERRIDABLE_IR else set()
        return {name: replace(stored(one, self.path.parent), overridable=name in fed) for name, one in protos.items()}


class Inference:
    """The model's shapes for some inputs. Making it raises one of `FAILURES` if the model cannot run on those."""

    def __init__(self, model: Model, inputs: Mapping[str, Tensor], sizes: Mapping[str, int]) -> None:
        self._model, self.tensors = model, {**model.stored, **inputs}
        self.steps: dict[str, list[Step]] = {}
        """The steps of each graph that may run at these sizes, by the graph's name."""
        values = (one for graph in model.graphs.values() for one in (*graph.value_info, *graph.input, *graph.output))
        self._noted = {one.name: typed(one.type, sizes) for one in values}
        self._makers: dict[str, NodeProto] = {}
        self._walk(model.proto.graph)

    def makes(self, name: str) -> bool:
        """Whether a node that may run at these sizes has this output."""
        return name in self._made

    @functools.cached_property
    def _made(self) -> set[str]:
        return {name for steps in self.steps.values() for step in steps for name in step.node.output}

    def _walk(self, graph: GraphProto) -> list[Tensor]:
        steps = []
        for node in graph.node:
            for step in self._steps_of(node):
                self._infer(step.node)
                steps.append(step)
        self.steps[graph.name] = steps
        return [self.tensors.get(one.name, Tensor()) for one in graph.output]

    def _steps_of(self, node: NodeProto) -> list[Step]:
        refusal = refusal_of(node) if is_known(node) else ""
        if refusal or not is_fused(node, self.tensors):
            return [Step(node, refusal=refusal)]
        try:
            parts = decomposed(node, self.tensors, self._model.opset)
        except NotTakenError as error:
            return [Step(node, refusal=str(error))]
        if self._model.read.intersection(node.output) - {"", *(name for one in parts for name in one.output)}:
            return [Step(node, refusal="it has several outputs")]
        return [Step(one, node) for one in parts]

    def _infer(self, node: NodeProto) -> None:
        outputs = [name for name in node.output if name]
        if outputs and outputs[0] in self._model.stored:
            return
        if subgraphs(node):
            found = dict(zip(node.output, self._control_flow(node), strict=False))
        else:
            found = outputs_of(node, self.tensors, self._model.opset)
        for name in outputs:
            tensor = found.get(name, Tensor())
            self.tensors[name] = tensor if tensor.shape is not None else self._completed(tensor, name, node)
            self._makers[name] = node
        self._infer_rows(node)

    def _completed(self, tensor: Tensor, name: str, node: NodeProto) -> Tensor:
        """Fills in what inference could not tell, so that one unknown operator does not hide all that follows it."""
        noted, inputs = self._noted.get(name, Tensor()), [self.tensors.get(one, Tensor()) for one in node.input]
        dims = noted.dims if tensor.dims is None else tensor.dims
        if dims and noted.dims and len(dims) == len(noted.dims):
            dims = tuple(theirs if ours is None else ours for ours, theirs in zip(dims, noted.dims, strict=True))
        if dims is None and kind_of(node) == (STANDARD, "Add"):
            skipped = (one for one, other in (node.input, node.input[::-1]) if self._is_skip_connection(one, other))
            dims = self.tensors.get(next(skipped, ""), Tensor()).dims
        return Tensor(dims, tensor.kind or noted.kind or (inputs[0].kind if inputs and not subgraphs(node) else 0))

    def _is_skip_connection(self, name: str, branch: str) -> bool:
        """Whether the branch is worked out from the tensor. Their sum is then taken to have the tensor's shape."""
        tensor, waiting = self.tensors.get(name, Tensor()), [branch]
        if tensor.shape is None or tensor.weight or tensor.values is not None:
            return False
        for one in waiting:
            if one in self._makers and len(waiting) < _MAX_SKIPPED:
                waiting += [other for other in reads_of(self._makers[one]) if other not in waiting]
        return name in waiting

    def _infer_rows(self, node: NodeProto) -> None:
        """A product with a matrix whose result is noted in the file also tells its other operand's shape."""
        if kind_of(node) == (STANDARD, "MatMul"):
            a, b, out = (self.tensors.get(name, Tensor()) for name in (*node.input, *node.output))
            if a.shape is None and b.shape and len(b.shape) == 2 and out.shape:
                self.tensors[node.input[0]] = Tensor((*out.shape[:-1], b.shape[0]), b.kind)

    def _control_flow(self, node: NodeProto) -> list[Tensor]:
        inputs = [self.tensors.get(name, Tensor()) for name in node.input]
        if kind_of(node) == (STANDARD, "If"):
            return self._if({one.name: one.g for one in node.attribute}, inputs[0])
        if kind_of(node) == (STANDARD, "Loop"):
            return self._loop(subgraphs(node)[0], inputs)
        for graph in subgraphs(node):
            self._try(graph, [self._noted[one.name] for one in graph.input])
        return []

    def _try(self, graph: GraphProto, inputs: Sequence[Tensor] = ()) -> list[Tensor] | None:
        """Infers a subgraph. Returns None if it cannot run at these sizes, where the model may never enter it."""
        self.tensors.update(zip((one.name for one in graph.input), inputs, strict=False))
        try:
            return self._walk(graph)
        except FAILURES:
            for inner in all_graphs(graph):
                self.steps.pop(inner.name, None)
            return None

    def _if(self, branches: Mapping[str, GraphProto], condition: Tensor) -> list[Tensor]:
        if condition.values is not None and not condition.overridable:
            taken = branches["then_branch" if condition.values.item() else "else_branch"]
            return [replace(one, weight=False) for one in self._walk(taken)]
        possible = [outputs for graph in branches.values() if (outputs := self._try(graph)) is not None]
        return [in_common(own) for own in zip(*possible, strict=True)]

    def _loop(self, body: GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]:
        """A carried tensor keeps the sizes that no turn changes."""
        counters = [Tensor((), onnx.TensorProto.INT64), self._noted[body.input[1].name]]
        carried = [in_common([one]) for one in inputs[2:]]
        while (outputs := self._try(body, [*counters, *carried])) is not None:
            after = [in_common(pair) for pair in zip(carried, outputs[1:], strict=False)]
            if after == carried:
                stays_true = outputs[0].values is not None and outputs[0].values.all()
                endless = not inputs[1].kind or (inputs[1].values is not None and inputs[1].values.all() and stays_true)
                turns = int(inputs[0].values.item()) if endless and inputs[0].values is not None else None
                stacked = outputs[1 + len(carried) :]
                return [
                    *carried,
                    *(Tensor(None if one.dims is None else (turns, *one.dims), one.kind) for one in stacked),
                ]
            carried = after
        return []
