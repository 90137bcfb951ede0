"""Sees through reshapes and transposes to the order in which a tensor's axes lie in memory."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tunefarm.core.graph.nodes import RESHAPES, VIEWS, Node

_Axes = list[list[tuple[int, int]]]
"""For each axis, the sizes and strides of its parts, outermost first."""


@dataclass(frozen=True)
class Fold:
    """A tensor that lies in `other`'s memory, with its axes in `order`, outermost first."""

    other: Node
    order: tuple[int, ...]
    covered: Sequence[Node] = ()
    factor: float = 1.0


def unfolded(node: Node) -> Fold:
    return Fold(node, tuple(range(len(node.sizes))))


def lies_as(shape: Sequence[int], order: Sequence[int], wanted: Sequence[int]) -> bool:
    """Axes of size 1 may be anywhere."""
    return [axis for axis in order if shape[axis] > 1] == [axis for axis in wanted if shape[axis] > 1]


def fold_input(node: Node, taken: Collection[Node], scaled: bool = False) -> Fold:
    """Goes back as far as there is a transpose or a weight to reach, or with `scaled` a factor."""
    path, factors = [node], [1.0]
    while (last := path[-1]) not in taken and not last.refusal:
        if last.op not in VIEWS and not (scaled and last.scaling() and all(one.only_user for one in path)):
            break
        before, factor = last.scaling() or (last.inputs[0], 1.0)
        path.append(before)
        factors.append(factors[-1] * factor)
    for end in range(len(path) - 1, 0, -1):
        if path[end].weight or path[end - 1].op not in RESHAPES:
            steps = [(one.attributes.get("order"), one.sizes) for one in reversed(path[:end])]
            if (order := _order_after(path[end].sizes, steps)) is not None:
                return Fold(path[end], order, path[:end], factors[end])
    return unfolded(node)


def fold_output(node: Node, taken: Collection[Node]) -> Fold:
    """Goes on through transposes, as far as a reshape that would have to copy them."""
    path = [node]
    while (user := path[-1].only_user) and user.op in VIEWS and user not in taken:
        path.append(user)
    for end in range(len(path) - 1, 0, -1):
        if path[end].op == "reshape" and any(one.op == "transpose" for one in path[1:end]):
            steps = [(_inverse(path[at].attributes.get("order")), path[at - 1].sizes) for at in range(end, 0, -1)]
            if (order := _order_after(path[end].sizes, steps)) is not None:
                return Fold(path[end], order, path[1 : end + 1])
    return unfolded(node)


def _inverse(order: Sequence[int] | None) -> list[int] | None:
    return None if order is None else [order.index(axis) for axis in range(len(order))]


def _order_after(
    shape: Sequence[int], steps: Sequence[tuple[Sequence[int] | None, Sequence[int]]]
) -> tuple[int, ...] | None:
    """Each step is a transpose's order, or else a new shape. None if some axis ends up in pieces."""
    axes: _Axes | None = [[(size, math.prod(shape[axis + 1 :]))] for axis, size in enumerate(shape)]
    for order, sizes in steps:
        if axes is not None:
            axes = _reshaped(axes, sizes) if order is None else [axes[axis] for axis in order]
    if axes is None or any(len(_joined(parts)) > 1 for parts in axes):
        return None
    strides = {axis: parts[0][1] for axis, parts in enumerate(map(_joined, axes)) if parts}
    longer = iter(sorted(strides, key=lambda axis: -strides[axis]))
    return tuple(next(longer) if axis in strides else axis for axis in range(len(axes)))


def _joined(parts: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for size, stride in parts:
        if joined and joined[-1][1] == size * stride:
            joined[-1] = (joined[-1][0] * size, stride)
        elif size > 1:
            joined.append((size, stride))
    return joined


def _reshaped(axes: _Axes, shape: Sequence[int]) -> _Axes | None:
    rest, result = _joined([part for parts in axes for part in parts if part[0] > 1]), list[list[tuple[int, int]]]()
    for wanted in shape:
        result.append([])
        while wanted > 1:
            size, stride = rest.pop(0)
            if size % wanted and wanted % size:
                return None
            if size > wanted:
                rest.insert(0, (size // wanted, stride))
                size, stride = wanted, stride * (size // wanted)
            result[-1].append((size, stride))
            wanted //= size
    return result
