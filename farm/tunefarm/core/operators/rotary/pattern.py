"""Finds `x * cos + rotate_half(x) * sin`, where all of a position's heads share its angles."""

from collections.abc import Collection, Sequence

from tunefarm.core.graph.layouts import fold_input, lies_as
from tunefarm.core.graph.nodes import Node, NotTakenError, Operand, Options, Site, either_way
from tunefarm.core.operators.rotary.workload import rotary

_ORDERS = {1: (0, 2, 1, 3), 2: (0, 1, 2, 3)}
"""For each axis that the heads may have, the order in memory that a kernel takes."""


def fuse_rotaries(nodes: Sequence[Node]) -> None:
    """Makes the sum that ends each into the whole embedding. The other nodes stay only if they have more users."""
    for node in nodes:
        for plain, rotated in either_way(node, "add"):
            halves = ((_before_rotate_half(one), sin) for one, sin in either_way(rotated, "mul"))
            found = [[x, cos, sin] for x, sin in halves for own, cos in either_way(plain, "mul") if own is x]
            if found and found[0][0].shape == node.shape and {one.dtype for one in found[0]} == {node.dtype}:
                node.op, node.inputs, node.label, node.flops = "rotary", found[0], "rotary", 3 * node.flops


def _before_rotate_half(node: Node) -> Node | None:
    """Returns x if the node is `rotate_half(x)`: its second half negated, and then its first half."""
    if node.op != "join" or len(node.inputs) != 2 or node.inputs[0].op != "negate":
        return None
    second, first = node.inputs[0].inputs[0], node.inputs[1]
    if not (first.op == second.op == "slice" and first.inputs[0] is second.inputs[0] and first.shape == second.shape):
        return None
    x, starts = first.inputs[0], (first.attributes["start"], second.attributes["start"])
    return x if x.shape == node.shape and starts == (0, first.sizes[-1]) else None


def rotary_at(node: Node, taken: Collection[Node], options: Options) -> Site:
    x, *angles = node.inputs
    fold = fold_input(x, taken)
    for axis, order in _ORDERS.items() if len(x.sizes) == 4 else ():
        shared = (*x.sizes[:axis], 1, *x.sizes[axis + 1 :])
        fits = all((1,) * (4 - len(one.sizes)) + one.sizes in (shared, (1, *shared[1:])) for one in angles)
        if fits and lies_as(x.sizes, fold.order, order):
            heads, depth = x.sizes[axis], x.sizes[-1]
            workload = rotary(x.count // (heads * depth), heads, depth, **options(node))
            operands = [Operand(fold.other, workload.arguments[0].shape)]
            for one in angles:  # A batch may share one sequence's.
                rows = one.count // depth
                operands.append(Operand(_before_reshapes(one), (rows, depth), repeats=workload.rows // rows))
            return Site(workload, operands, [node, *fold.covered], node, order, tuple(x.sizes[one] for one in order))
    raise NotTakenError("a position's heads do not lie side by side, or its angles are not one row for each position")


def _before_reshapes(node: Node) -> Node:
    while node.op == "reshape":
        node = node.inputs[0]
    return node
