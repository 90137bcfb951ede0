"""Restores the batch axes that `matmul` and `linear` flatten, since ATen's products have two or three axes."""

from collections.abc import Callable
from dataclasses import replace

from tunefarm.core.graph.nodes import RESHAPES, Node


def restore_batch_axes(view: Node, add: Callable[[Node], Node]) -> None:
    """If the view gives a product its batch axes back, it becomes that product of the operands as they were."""
    last = view.inputs[0]
    biased = last.op == "add" and last.inputs[0].op == "matmul" and last.inputs[0].origin is None
    product = last.inputs[0] if biased else last
    if product.op != "matmul" or len(last.origin.users) != 1 or (biased and len(last.inputs[1].sizes) > 1):
        return
    if (biased and view.sizes[-1:] != last.sizes[-1:]) or not (operands := _unflattened(product, view.sizes)):
        return
    if biased:
        whole = add(replace(product, inputs=operands, shape=view.shape))
        view.op, view.inputs, view.label = "add", [whole, last.inputs[1]], ""
    else:
        view.op, view.inputs, view.label, view.flops = "matmul", operands, product.label, product.flops


def _unflattened(product: Node, shape: tuple[int, ...]) -> list[Node]:
    a, b = product.inputs
    if a.op not in RESHAPES or a.shape is None or b.shape is None or not a.count:
        return []
    whole_a = a.inputs[0]
    if len(a.sizes) == 2 and len(b.sizes) <= 2:
        return [whole_a, b] if (*whole_a.sizes[:-1], *b.sizes[1:]) == shape and _keeps(a, 1) else []
    if len(a.sizes) != 3 or len(b.sizes) != 3 or b.op not in RESHAPES or not (_keeps(a, 2) and _keeps(b, 2)):
        return []
    if whole_a.sizes[:-2] == b.inputs[0].sizes[:-2] and shape == (*whole_a.sizes[:-1], b.sizes[-1]):
        before = [_before_broadcast(whole_a), _before_broadcast(b.inputs[0])]
        return before if shape[:-2] in (before[0].sizes[:-2], before[1].sizes[:-2]) else [whole_a, b.inputs[0]]
    return []


def _keeps(view: Node, axes: int) -> bool:
    """Whether a view leaves so many last axes as they are."""
    return view.inputs[0].sizes[-axes:] == view.sizes[-axes:]


def _before_broadcast(node: Node) -> Node:
    """`matmul` expands each operand's batch axes to those of the result, and may then copy it."""
    expanded = node.inputs[0] if node.op == "identity" else node
    return expanded.inputs[0] if expanded.op == "expand" and _keeps(expanded, 2) else node
