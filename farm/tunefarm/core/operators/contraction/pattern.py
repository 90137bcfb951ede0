"""Finds a matrix product, with the transposes before it and the bias, activation and residual after it."""

import math
import string
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tunefarm.core.dtypes import STORAGE
from tunefarm.core.graph.layouts import fold_input, fold_output
from tunefarm.core.graph.nodes import Node, NotTakenError, Operand, Options, Site
from tunefarm.core.operators.contraction.epilogue import Step, apply_exactly
from tunefarm.core.operators.contraction.steps import ACTIVATIONS
from tunefarm.core.operators.contraction.workload import einsum, matmul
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
_SPELT_WITH = {"erf": "gelu", "tanh": "gelu_tanh", "sigmoid": "silu"}
"""The activation that a function may be part of."""
_PROBES = np.array([sign * 1.5**power for sign in (1, -1) for power in range(-8, 12)])
_MAX_NODES = 16
_MAX_STEPS = 8


def contraction_at(node: Node, taken: Collection[Node], options: Options) -> Site:
    *terms, out = _terms(node)
    folds, spelt, operands = [fold_input(one, taken) for one in node.inputs], [], []
    sizes = dict(zip(out, node.sizes, strict=True))
    for one, term in zip(node.inputs, terms, strict=True):
        sizes = dict(zip(term, one.sizes, strict=True)) | sizes
    for one, term, fold in zip(node.inputs, terms, folds, strict=True):
        axes = [axis for axis in fold.order if one.sizes[axis] == sizes[term[axis]]]  # The others are broadcast.
        spelt.append("".join(term[axis] for axis in axes))
        operands.append(Operand(fold.other, tuple(one.sizes[axis] for axis in axes)))
        if math.prod(operands[-1].shape) != one.count or one.dtype != node.dtype:
            raise NotTakenError("its operands differ in type, or are broadcast along the sum")
    if all(weights := [fold.other.weight for fold in folds]):
        raise NotTakenError("both of its operands are weights")
    steps, added, covered, result = _epilogue(node, taken)
    fold = fold_output(result, taken)
    keeps_bias = "bias" not in added or fold.order[-1:] == (len(out) - 1,)
    if result.shape == node.shape and keeps_bias and added.keys() <= {"bias"}:
        out, covered, result = "".join(out[axis] for axis in fold.order), [*covered, *fold.covered], fold.other
    constant = "ab"[weights.index(True)] if any(weights) else None
    workload = einsum(f"{','.join(spelt)}->{out}", sizes, epilogue=steps, constant=constant, **options(node))
    operands += [Operand(added[one.name], one.shape) for one in workload.arguments[2:-1]]
    # A range's batch and rows must each be one index, so the transposes that would scatter them stay outside.
    views = [*(view for own in folds if not own.other.weight for view in own.covered), *covered]
    scattered = node.ranged and any(group[1:] for group in workload.simplified().indices.groups.values())
    if scattered and (transposes := {one for one in views if one.op == "transpose"}):
        return contraction_at(node, {*taken, *transposes}, options)
    return Site(workload, operands, [*folds[0].covered, *folds[1].covered, node, *covered], result)


def quantized_at(node: Node, taken: Collection[Node], options: Options) -> Site:
    x, weight = node.inputs
    if not weight.weight or x.dtype != node.dtype:
        raise NotTakenError("its integers are not a weight, or its result has another type than its input")
    steps, added, covered, result = _epilogue(node, taken)
    depth = x.sizes[-1]
    workload = matmul(x.count // depth, node.sizes[-1], depth, epilogue=steps, **node.attributes, **options(node))
    sources = {"a": x, "b": weight, **added}
    operands = [Operand(sources[one.name], one.shape) for one in workload.arguments[:-1]]
    return Site(workload, operands, [node, *covered], result)


def _terms(node: Node) -> list[str]:
    if node.op == "einsum":
        left, _, out = "".join(node.attributes["equation"].split()).partition("->")
        if "." in left or "->" not in node.attributes["equation"]:
            raise NotTakenError("its equation has an ellipsis, or no output")
        return [*left.split(","), out]
    a, b = (len(one.sizes) for one in node.inputs)
    batch = string.ascii_uppercase[: max(a, b, 2) - 2]
    rows, columns = "m" if a > 1 else "", "n" if b > 1 else ""
    return [(batch + "mk")[-a:], (batch + "k" + columns)[-b:], batch + rows + columns]


def _epilogue(product: Node, taken: Collection[Node]) -> tuple[list[str], dict[str, Node], list[Node], Node]:
    """Its steps, the tensors that they add, the nodes that they cover, and the last of those."""
    steps: list[str] = []
    added: dict[str, Node] = {}
    covered, passed, node = list[Node](), list[Node](), product
    while len(steps) < _MAX_STEPS:
        user = node.only_user
        if user and user.op in ("identity", "reshape") and user not in taken:
            passed.append(node := user)
            continue
        step, nodes = _next_step(node, product, added)
        if not step or any(
            one in taken or one.refusal or one.shape != node.shape or one.dtype != node.dtype for one in nodes
        ):
            break
        if step in ("bias", "residual", "gate"):
            added[step] = next(one for one in nodes[0].inputs if one is not node)
        steps, covered, passed, node = [*steps, step], [*covered, *passed, *nodes], [], nodes[-1]
    return steps, added, covered, covered[-1] if covered else product


def _next_step(node: Node, product: Node, added: Collection[str]) -> tuple[str, list[Node]]:
    user = node.only_user
    if user and user.op in ACTIVATIONS:
        return user.op, [user]
    if user and (scaling := user.scaling()) and 1e-30 < abs(scaling[1]) < 1e30:
        return f"scale={scaling[1]}", [user]
    if user and user.op == "add":
        other = next(one for one in user.inputs if one is not node)
        along_last = other.sizes[-1:] == node.sizes[-1:] == product.sizes[-1:] == (other.count,)
        whole = other.count == node.count and other.follows_inputs
        if node.ranged and whole and other.sizes[1:]:  # It is one row here, and may be many in another graph.
            along_last = False
        name = "bias" if along_last and "bias" not in added else "residual" if whole else ""
        fits = other.dtype == node.dtype and other.origin is not None and name not in added
        return name if fits else "", [user]
    if user and user.op == "mul" and "gate" not in added and _is_gate(user, node):
        return "gate", [user]
    return _spelt_out_activation(node)


def _is_gate(product: Node, node: Node) -> bool:
    """Of two projections that meet in a gated MLP, the later takes the multiplication."""
    other = next((one for one in product.inputs if one is not node), node)
    fits = (other.shape, other.dtype) == (node.shape, node.dtype) and other.origin is not None
    return fits and other.follows_inputs and other.position < node.position


def _spelt_out_activation(node: Node) -> tuple[str, list[Node]]:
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
        name = next((_SPELT_WITH[one.op] for one in values if one.op in _SPELT_WITH), "")
        if name and all(set(one.users) <= set(values) for one in values if one is not last):
            tolerance = max(1e-6, STORAGE[node.dtype].epsilon)  # An exporter rounds the constants.
            exact, _ = apply_exactly([Step(name)], _PROBES.copy(), np.zeros(1), {})
            if np.allclose(values[last], exact, tolerance, tolerance):
                return name, list(values)[1:]
    return "", []
