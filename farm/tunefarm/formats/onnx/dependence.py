"""Finds the values that are worked out from ranged sizes, such as a factor of 1 / length. No kernel may fix those."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from tunefarm.core.workload import Array
from tunefarm.formats.onnx.graphs import attributes_of, subgraphs
from tunefarm.formats.onnx.inference import Inference
from tunefarm.formats.onnx.node_shapes import outputs_of
from tunefarm.formats.onnx.tensors import Tensor

_DATA_MOVEMENT = ("Gather", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Cast")
"""Their elements stay apart, so a head dimension that is picked from a shape does not vary with its other sizes."""


def varying_values(inferences: Sequence[Inference], opset: int) -> set[str]:
    """An axis varies if it differs between any two of the inferences, and a value if it descends from such an axis."""
    found: set[str] = set()
    for inference in inferences:
        makers = {name: step.node for steps in inference.steps.values() for step in steps for name in step.node.output}
        marks: dict[str, Array] = {}
        for name, tensor in inference.tensors.items():  # They are in the order in which they were worked out.
            if tensor.values is None or tensor.weight or (node := makers.get(name)) is None:
                continue
            if node.op_type in ("Shape", "Size"):
                own = _measured(node, [one.tensors[node.input[0]].dims for one in inferences if one.makes(name)])
            else:
                own = _propagated(node, name, marks, inference.tensors, opset)
            if own.any():
                marks[name] = np.broadcast_to(own, tensor.values.shape)
        found.update(marks)
    return found


def _measured(node: onnx.NodeProto, shapes: Sequence[tuple[int | None, ...] | None]) -> Array:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        return np.array(True)
    axes, attributes = np.array([len(set(own)) > 1 for own in zip(*known, strict=True)]), attributes_of(node)
    return np.array(axes.any()) if node.op_type == "Size" else axes[attributes.get("start") : attributes.get("end")]


def _propagated(
    node: onnx.NodeProto, name: str, marks: Mapping[str, Array], tensors: Mapping[str, Tensor], opset: int
) -> Array:
    read = [*node.input, *(one.name for graph in subgraphs(node) for one in graph.output)]
    data = list(node.input if node.op_type == "Concat" else node.input[:1])
    varying = {one for one in read if one in marks}
    if not varying or node.op_type not in _DATA_MOVEMENT or not varying <= set(data):
        return np.array(bool(varying))
    if node.op_type == "Cast":
        return marks[data[0]]
    masks = {one: np.broadcast_to(marks.get(one, False), tensors[one].shape or ()).astype(np.int64) for one in data}
    given = {one: tensors[one] for one in node.input if one}
    given |= {one: replace(given[one], kind=onnx.TensorProto.INT64, values=mask) for one, mask in masks.items()}
    moved = outputs_of(node, given, opset).get(name, Tensor()).values
    return np.array(True) if moved is None else np.asarray(moved > 0)
