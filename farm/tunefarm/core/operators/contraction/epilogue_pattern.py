"""Finds the steps after a product or a convolution that its kernel's epilogue can take."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunefarm.core.dtypes import STORAGE
from tunefarm.core.graph.nodes import RESHAPES, Node
from tunefarm.core.operators.contraction.epilogue import Step, apply_exactly
from tunefarm.core.operators.contraction.steps import ACTIVATIONS
from tunefarm.core.workload import Array

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
}
_ACTIVATION_OF = {"erf": "gelu", "tanh": "gelu_tanh", "sigmoid": "silu"}
"""The activation that a function may be part of."""
_PROBES = np.array([sign * 1.5**power for sign in (1, -1) for power in range(-8, 12)])
_MAX_NODES = 16
_MAX_STEPS = 8


@dataclass(frozen=True)
class Epilogue:
    result: Node
    steps: tuple[str, ...] = ()
    operands: Mapping[str, Node] = field(default_factory=dict)
    covered: tuple[Node, ...] = ()


def epilogue_after(found: Epilogue, taken: Collection[Node], channel_axis: int = -1) -> Epilogue:
    """Fuses as many more steps as it can. A bias lies along `channel_axis`; only the last axis outlasts a reshape."""
    product, views = found.result, RESHAPES if channel_axis == -1 else ("identity",)
    passed, node = list[Node](), product
    while len(found.steps) < _MAX_STEPS:
        user = node.only_user
        if user and user.op in views and user not in taken:
            passed.append(node := user)
            continue
        step, nodes = _next_step(node, product, found.operands, channel_axis)
        if not step or any(
            one in taken or one.refusal or one.shape != node.shape or one.dtype != node.dtype for one in nodes
        ):
            break
        reads = step in ("bias", "residual", "gate")
        added = {step: next(one for one in nodes[0].inputs if one is not node)} if reads else {}
        covered, passed, node = (*found.covered, *passed, *nodes), [], nodes[-1]
        found = Epilogue(node, (*found.steps, step), {**found.operands, **added}, covered)
    return found


def _is_along(other: Node, node: Node, product: Node, axis: int) -> bool:
    """Whether it has one value for each of the product's positions on that axis, and is broadcast along the rest."""
    from_end = axis if axis < 0 else axis - len(node.sizes)
    return all(
        one.sizes[from_end:][:1] == (other.count,) and len(one.sizes) >= -from_end for one in (other, node, product)
    )


def _next_step(node: Node, product: Node, added: Collection[str], channel_axis: int) -> tuple[str, list[Node]]:
    user = node.only_user
    if user and user.op in ACTIVATIONS:
        return user.op, [user]
    if user and (scaling := user.scaling()) and 1e-30 < abs(scaling[1]) < 1e30:
        return f"scale={scaling[1]}", [user]
    if user and user.op == "add":
        other = next(one for one in user.inputs if one is not node)
        per_channel = _is_along(other, node, product, channel_axis)
        whole = other.count == node.count and other.follows_inputs
        if node.ranged and whole and other.sizes[1:]:  # It is one row here, and may be many in another graph.
            per_channel = False
        name = "bias" if per_channel and "bias" not in added else "residual" if whole else ""
        fits = other.dtype == node.dtype and other.origin is not None and name not in added
        return name if fits else "", [user]
    if user and user.op == "mul" and "gate" not in added and _is_gate(user, node):
        return "gate", [user]
    return _decomposed_activation(node)


def _is_gate(product: Node, node: Node) -> bool:
    """Of two projections that meet in a gated MLP, the later takes the multiplication."""
    other = next((one for one in product.inputs if one is not node), node)
    fits = (other.shape, other.dtype) == (node.shape, node.dtype) and other.origin is not None
    return fits and other.follows_inputs and other.position < node.position


def _decomposed_activation(node: Node) -> tuple[str, list[Node]]:
    """Exporters and models write an activation in many ways, so it is known by its values and not by its form."""
    values: dict[Node, Array] = {node: _PROBES}
    while len(values) <= _MAX_NODES:
        outside = sorted({user for one in values for user in one.users} - set(values), key=lambda one: one.position)
        ready = (
            one
            for one in outside
            if one.op in _ELEMENTWISE and all(x in values or x.number is not None for x in one.inputs)
        )
        if (last := next(ready, None)) is None:
            break
        with np.errstate(all="ignore"):
            values[last] = _ELEMENTWISE[last.op](*(values.get(one, one.number) for one in last.inputs))
        name = next((_ACTIVATION_OF[one.op] for one in values if one.op in _ACTIVATION_OF), "")
        if name and all(set(one.users) <= set(values) for one in values if one is not last):
            tolerance = max(1e-6, STORAGE[node.dtype].epsilon)  # An exporter rounds the constants.
            exact, _ = apply_exactly([Step(name)], _PROBES.copy(), np.zeros(1), {})
            if np.allclose(values[last], exact, tolerance, tolerance):
                return name, list(values)[1:]
    return "", []
