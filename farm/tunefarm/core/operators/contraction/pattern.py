"""Finds a matrix product, with the transposes before it and the bias, activation and residual after it."""

import math
import string
from collections.abc import Collection

from tunefarm.core.graph.layouts import fold_input, fold_output
from tunefarm.core.graph.nodes import Node, NotTakenError, Operand, Options, Site
from tunefarm.core.operators.contraction.epilogue_pattern import Epilogue, epilogue_after
from tunefarm.core.operators.contraction.equations import ELLIPSIS, spelt_out, split_equation
from tunefarm.core.operators.contraction.workload import einsum, matmul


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
    epilogue = epilogue_after(Epilogue(node), taken)
    steps, added, covered, result = epilogue.steps, epilogue.operands, list(epilogue.covered), epilogue.result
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
    epilogue, depth = epilogue_after(Epilogue(node), taken), x.sizes[-1]
    own = node.attributes | options(node)
    workload = matmul(x.count // depth, node.sizes[-1], depth, epilogue=epilogue.steps, **own)
    sources = {"a": x, "b": weight, **epilogue.operands}
    operands = [Operand(sources[one.name], one.shape) for one in workload.arguments[:-1]]
    return Site(workload, operands, [node, *epilogue.covered], epilogue.result)


def _terms(node: Node) -> tuple[str, ...]:
    a, b = (len(one.sizes) for one in node.inputs)
    if node.op == "einsum":
        terms = split_equation(node.attributes["equation"])
        return spelt_out(
            terms, [rank - len(term.replace(ELLIPSIS, "")) for rank, term in zip((a, b), terms, strict=False)]
        )
    batch = string.ascii_uppercase[: max(a, b, 2) - 2]
    rows, columns = "m" if a > 1 else "", "n" if b > 1 else ""
    return (batch + "mk")[-a:], (batch + "k" + columns)[-b:], batch + rows + columns
