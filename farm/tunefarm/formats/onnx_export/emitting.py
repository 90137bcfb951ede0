"""Writes the nodes that stand for a site: its operator, and what brings tensors to and from the kernel's form."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.graph.nodes import BatchNorm, Node
from tunefarm.core.workload import Argument
from tunefarm.formats.onnx.graphs import NodeWriter
from tunefarm.formats.onnx.tensors import KINDS
from tunefarm.formats.onnx_export.calls import Call, Shape, is_mask
from tunefarm.formats.onnx_export.formulas import Formula


class Emitter:
    """Writes the nodes of one graph. ONNX Runtime folds those that only read weights as the session starts."""

    def __init__(self, prefix: str, opset: int, domain: str) -> None:
        self.add, self._domain = NodeWriter(prefix, opset), domain

    def call(self, call: Call, operator: str) -> None:
        site, add = call.site, self.add
        arguments, sources = site.workload.arguments, [(one.source.origin, one.source.dtype) for one in site.operands]
        if site.norm:
            sources[1:3] = [(name, FLOAT32) for name in self._folded(site.operands[1].source, site.norm)]
        inputs = [self._operand(call, place, *source) for place, source in enumerate(sources)]
        if call.measured:
            inputs.append(self._joined([add("Shape", name) for name in call.measured]))
        name = add.new_name()
        add.nodes.append(helper.make_node(operator, inputs, [name, f"{name}_workspace"], name, domain=self._domain))
        self._result(call, name, arguments[-1])

    def _result(self, call: Call, name: str, written: Argument) -> None:
        """Each step is noted as one that can be undone, so that the next operator may read what this one wrote."""
        site, add = call.site, self.add
        steps: list[tuple[str, Sequence[str], dict[str, object], dict[str, object]]] = []
        if site.order:
            steps.append(("Transpose", (), {"perm": site.order}, {"perm": tuple(np.argsort(site.order).tolist())}))
            if tuple(call.output[axis] for axis in site.order) != call.result:
                steps.append(("Reshape", (self.shape(call.result),), {}, {}))
        if written.dtype != site.result.dtype:
            steps.append(("Cast", (), {"to": KINDS[site.result.dtype]}, {"to": KINDS[written.dtype]}))
        if not steps:
            add.nodes[-1].output[0] = site.result.origin
        for number, (kind, more, attributes, inverse) in enumerate(steps, 1):
            output = site.result.origin if number == len(steps) else add.new_name()
            add.nodes.append(helper.make_node(kind, [name, *more], [output], **attributes))  # type: ignore[arg-type]
            if inverse:
                add.undoes(kind, output, name, **inverse)
            name = output

    def _operand(self, call: Call, place: int, name: str, dtype: str) -> str:
        operand, argument, add = call.site.operands[place], call.site.workload.arguments[place], self.add
        if argument.holds:
            return call.joined
        if operand.masking:
            with np.errstate(over="ignore"):
                values = np.array(operand.masking).astype(argument.dtype.numpy).astype(float)
            name, dtype = add("Where", name, *(add.constant(one, KINDS[FLOAT32]) for one in values)), FLOAT32
        name = self._cast(name, dtype, argument.dtype)
        if place in call.shapes:
            name = add("Expand" if is_mask(call.site, place) else "Reshape", name, self.shape(call.shapes[place]))
        if operand.order:
            return add("Transpose", name, perm=operand.order)
        if argument.pack_order and argument.pack_order != tuple(sorted(argument.pack_order)):
            return add("Transpose", add("Reshape", name, add.constant(operand.shape)), perm=argument.pack_order)
        return name

    def _cast(self, name: str, dtype: str, wanted: str) -> str:
        return name if dtype == wanted else self.add("Cast", name, to=KINDS[wanted])

    def _folded(self, filters: Node, norm: BatchNorm) -> list[str]:
        add, tensors = self.add, {**norm.tensors, "filters": filters}
        wide = {name: self._cast(one.origin, one.dtype, FLOAT32) for name, one in tensors.items()}
        root = add("Sqrt", add("Add", wide["variance"], add.constant(norm.eps, KINDS[FLOAT32])))
        factor = add("Div", wide["scale"], root)
        centred = add("Sub", wide["bias"], wide["mean"]) if "bias" in wide else add("Neg", wide["mean"])
        scaled = add("Mul", wide["filters"], add.unsqueeze(factor, *range(1, len(filters.sizes))))
        return [scaled, add("Add", add("Mul", centred, factor), wide["shift"])]

    def shape(self, shape: Shape) -> str:
        if not any(one.axes for one in shape):
            return self.add.constant([int(one.coefficient) for one in shape])
        return self._joined(list(map(self._size, shape)))

    def _size(self, formula: Formula) -> str:
        add, (above, below) = self.add, formula.coefficient.as_integer_ratio()
        factors = [add("Gather", add("Shape", name), add.constant([axis])) for name, axis in formula.axes]
        factors += [add.constant([above])] if above != 1 or not factors else []
        product = functools.reduce(functools.partial(add, "Mul"), factors)
        return product if below == 1 else add("Div", product, add.constant([below]))

    def _joined(self, vectors: Sequence[str]) -> str:
        return self.add("Concat", *vectors, axis=0) if vectors[1:] else vectors[0]


def noted_result(call: Call, names: Mapping[tuple[str, int], str]) -> onnx.ValueInfoProto:
    """Tells ONNX Runtime's optimiser the shape, as far as that is numbers and the model's own sizes."""

    def dim(formula: Formula) -> int | str | None:
        if not formula.axes:
            return int(formula.coefficient)
        return names.get(formula.axes[0]) if formula == Formula(formula.coefficient**0, formula.axes[:1]) else None

    result = call.site.result
    return helper.make_tensor_value_info(result.origin, KINDS[result.dtype], list(map(dim, call.result)))
