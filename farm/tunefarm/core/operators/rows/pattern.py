"""Finds the operators that work along the last axis, with the residual that is added before a norm."""

from collections.abc import Collection

from tunefarm.core.graph.nodes import Node, NotTakenError, Operand, Options, Site
from tunefarm.core.operators.rows.workload import layernorm, softmax


def softmax_at(node: Node, _: Collection[Node], options: Options) -> Site:
    if node.attributes.get("safe"):
        raise NotTakenError("it gives zeros for a row that is wholly masked")
    shape = _matrix_shape(node, node.inputs)
    return Site(softmax(*shape, **options(node)), [Operand(node.inputs[0], shape)], [node], node)


def layernorm_at(node: Node, taken: Collection[Node], options: Options) -> Site:
    (x, *vectors), shape = node.inputs, _matrix_shape(node, node.inputs)
    if [one.sizes for one in vectors] != [shape[1:]] * 2:
        raise NotTakenError("it lacks a weight or a bias along the last axis")
    operands, added = _norm_operands(x, vectors, shape, taken, [node])
    workload = layernorm(*shape, eps=node.attributes["eps"], residual=bool(added), **options(node))
    return Site(workload, operands, [node, *added], node)


def _matrix_shape(node: Node, inputs: Collection[Node]) -> tuple[int, int]:
    if not node.sizes or any(one.dtype != node.dtype for one in inputs):
        raise NotTakenError("its tensors differ in type, or have no rows")
    return node.count // node.sizes[-1], node.sizes[-1]


def _norm_operands(
    x: Node, vectors: Collection[Node], shape: tuple[int, int], taken: Collection[Node], norm: Collection[Node]
) -> tuple[list[Operand], list[Node]]:
    """A norm's operands, and the addition that it takes over if nothing else needs the sum.

    A residual goes here sooner than into the product before it, which is then the same as other products.
    """
    alone = x.op == "add" and set(x.users) <= set(norm) and not x.refusal and x not in taken
    added = alone and all((one.shape, one.dtype) == (x.shape, x.dtype) for one in x.inputs)
    first, *residual = (Operand(one, shape) for one in (x.inputs if added else [x]))
    return [first, *(Operand(one, shape[1:]) for one in vectors), *residual], [x] if added else []
