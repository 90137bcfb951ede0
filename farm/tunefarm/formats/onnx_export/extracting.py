"""Cuts one site out of a model, with its real weights, and makes up inputs, so that it can be run alone."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunefarm.core.dtypes import STORAGE
from tunefarm.core.operators.convolution.workload import Convolution
from tunefarm.core.workload import Array
from tunefarm.formats.onnx.graphs import all_graphs, in_order
from tunefarm.formats.onnx.reading import Point
from tunefarm.formats.onnx.tensors import Tensor
from tunefarm.formats.onnx_export.calls import Call, sources_of

_TRANSPOSED = "/tunefarm_turned"


def random_input(name: str, tensor: Tensor) -> Array:
    """Integers are likely to be indices, or a mask that hides nothing."""
    shape, dtype = (
        tensor.shape or (),
        np.dtype(STORAGE[tensor.dtype].numpy if tensor.dtype in STORAGE else tensor.dtype),
    )
    if dtype.kind in "iub":
        return np.full(shape, "mask" in name.lower(), dtype)
    return np.asarray(np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32), dtype)


class Extract:
    """One site as a model of its own, with `feeds` to run it on."""

    def __init__(self, whole: onnx.ModelProto, call: Call, point: Point) -> None:
        self._whole, self._call, self._tensors = whole, call, point.inference.tensors
        self._stored = {one.name: one for graph in all_graphs(whole.graph) for one in graph.initializer}
        self._makers = {
            name: step.node for steps in point.inference.steps.values() for step in steps for name in step.node.output
        }
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._initializers: list[onnx.TensorProto] = []
        self.feeds: dict[str, Array] = {}
        site, sources = call.site, sources_of(call.site)
        seen = list(
            dict.fromkeys(
                [
                    site.result.origin,
                    *sources,
                    *call.measured,
                    *(name for own in call.shapes.values() for one in own for name, _ in one.axes),
                ]
            )
        )
        given = set(seen[1:])
        for name in seen:
            seen += [one for one in self._include(name, name in given) if one and one not in seen]
        self._initializers += [self._stored[call.joined]] if call.joined else []
        for operand in site.operands:
            if operand.masking and operand.source.origin in self.feeds:
                self.feeds[operand.source.origin].fill(operand.masking[0] > operand.masking[1])

    def _include(self, name: str, given: bool) -> list[str]:
        """Adds a tensor as a weight, a node or a feed, and returns the tensors that it needs."""
        tensor, maker = self._tensors[name], self._makers.get(name)
        if name in self._stored:
            self._initializers.append(self._stored[name])
        elif not tensor.weight and tensor.values is not None:
            values = tensor.values.astype(STORAGE[tensor.dtype].numpy) if tensor.dtype in STORAGE else tensor.values
            self._initializers.append(numpy_helper.from_array(values, name))
        elif maker and (tensor.weight or not given):
            self._nodes[maker.output[0]] = maker
            return list(maker.input)
        else:
            self.feeds[name] = random_input(name, tensor)
        return []

    def model(self, transposed: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
        """The tensors in `transposed` enter and leave it with their axes in those orders."""
        nodes, result = list(self._nodes.values()), self._call.site.result.origin
        inputs = [self._value(name, transposed.get(name)) for name in self.feeds]
        for name, order in transposed.items():
            ends = (
                (name, name + _TRANSPOSED, order)
                if name == result
                else (name + _TRANSPOSED, name, np.argsort(order).tolist())
            )
            nodes.append(helper.make_node("Transpose", ends[:1], ends[1:2], perm=ends[2]))
        outputs = [self._value(result, transposed.get(result))]
        graph = helper.make_graph(in_order(nodes), "site", inputs, outputs, self._initializers)
        return helper.make_model(
            graph, opset_imports=self._whole.opset_import, ir_version=max(4, self._whole.ir_version)
        )

    def _value(self, name: str, order: tuple[int, ...] | None) -> onnx.ValueInfoProto:
        tensor = self._tensors[name]
        shape = tensor.shape or ()
        transposed = [shape[axis] for axis in order or range(len(shape))]
        return helper.make_tensor_value_info(name + _TRANSPOSED if order else name, tensor.kind, transposed)

    def kernel_layouts(self) -> dict[str, tuple[int, ...]]:
        """Convolutions pass their tensors to each other with the channels last, and so need not transpose them."""
        site = self._call.site
        if not (isinstance(site.workload, Convolution) and (order := site.operands[0].order)):
            return {}
        fed = (one.source.origin for one in site.operands if one.order and one.source.origin in self.feeds)
        return dict.fromkeys((*fed, site.result.origin), order)

    def feeds_for(self, transposed: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        return {
            name + _TRANSPOSED if name in transposed else name: np.ascontiguousarray(one.transpose(transposed[name]))
            if name in transposed
            else one
            for name, one in self.feeds.items()
        }
