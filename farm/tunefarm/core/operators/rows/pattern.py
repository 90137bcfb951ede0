"""Finds the operators that work along the last axis, with the residual that is added before a norm."""

from collections.abc import Collection, Sequence

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.graph.nodes import CONVERSIONS, Node, NotTakenError, Operand, Options, Site, either_way
from tunefarm.core.operators.rows.workload import layernorm, rmsnorm, softmax

_NORMS = {"layernorm": (layernorm, ("weight", "bias")), "rmsnorm": (rmsnorm, ("weight",))}


def softmax_at(node: Node, _: Collection[Node], options: Options) -> Site:
    if node.attributes.get("safe"):
        raise NotTakenError("it gives zeros for a row that is wholly masked")
    shape = _matrix_shape(node, node.inputs)
    return Site(softmax(*shape, **options(node)), [Operand(node.inputs[0], shape)], [node], node)


def norm_at(node: Node, taken: Collection[Node], options: Options) -> Site:
    (x, *vectors), shape = node.inputs, _matrix_shape(node, node.inputs)
    make, names = _NORMS[node.op]
    if [one.sizes for one in vectors] != [shape[1:] for _ in names]:
        raise NotTakenError(f"it lacks a {' or a '.join(names)} along the last axis")
    operands, added = _norm_operands(x, vectors, shape, taken)
    workload = make(*shape, eps=node.attributes["eps"], residual=bool(added), **options(node))
    return Site(workload, operands, [node, *added], node)


def _matrix_shape(node: Node, inputs: Collection[Node]) -> tuple[int, int]:
    if not node.sizes or any(one.dtype != node.dtype for one in inputs):
        raise NotTakenError("its tensors differ in type, or have no rows")
    return node.count // node.sizes[-1], node.sizes[-1]


def _norm_operands(
    x: Node, vectors: Collection[Node], shape: tuple[int, int], taken: Collection[Node]
) -> tuple[list[Operand], list[Node]]:
    """A norm's operands, and the addition that it takes over if nothing else needs the sum.

    A residual goes here sooner than into the product before it, which is then the same as other products.
    """
    alone = x.op == "add" and x.only_user and not x.refusal and x not in taken
    added = alone and all((one.shape, one.dtype) == (x.shape, x.dtype) and one.follows_inputs for one in x.inputs)
    first, *residual = (Operand(one, shape) for one in (x.inputs if added else [x]))
    return [first, *(Operand(one, shape[1:]) for one in vectors), *residual], [x] if added else []


def fuse_norms(nodes: Sequence[Node]) -> None:
    """Makes the last node of each spelt-out norm into that norm. The others stay only if they have more users."""
    for node in reversed(nodes):
        if node.op == "add":
            _fuse_layernorm(node)
        elif node.op in ("mul", "cast") and (found := _scaled_by_rms(node)):
            _replace_with_norm(node, "rmsnorm", *found)


def _fuse_layernorm(node: Node) -> None:
    """Matches a layer norm as an RMS norm of x - mean(x), plus a bias."""
    for scaled, bias in either_way(node, "add"):
        if (found := _scaled_by_rms(scaled)) and (centred := found[0][0]).op == "sub":
            (_, weight), eps = found
            x, mean = centred.inputs
            if mean.op == "mean" and mean.inputs[0] is x and bias.sizes == weight.sizes and bias.dtype == node.dtype:
                _replace_with_norm(node, "layernorm", [x, weight, bias], eps)


def _replace_with_norm(node: Node, op: str, inputs: list[Node], eps: float) -> None:
    node.op, node.inputs, node.attributes, node.label = op, inputs, {"eps": eps}, op
    node.flops *= 2 + len(inputs)


def _scaled_by_rms(node: Node) -> tuple[list[Node], float] | None:
    """Returns x and the weight, and eps, if the node is x / sqrt(mean(x²) + eps) × weight, perhaps in float32."""
    dtypes = (node.dtype, FLOAT32)
    for normalised, scale in either_way(_uncast(node, dtypes), "mul"):
        for wide, variance in _divided_by_sqrt(_uncast(normalised, dtypes)):
            x, weight = _last_in(wide, node.dtype), _last_in(scale, node.dtype)
            fits = x and weight and x.shape == node.shape and weight.sizes == node.sizes[-1:] != ()
            if x and weight and fits and wide.dtype in dtypes and (eps := _eps_in(variance, x, dtypes)):
                return [x, weight], eps
    return None


def _divided_by_sqrt(node: Node) -> list[tuple[Node, Node]]:
    """The ways in which a node might be one tensor over the square root of another."""
    if node.op == "div":
        return [(node.inputs[0], root.inputs[0]) for root in node.inputs[1:] if root.op == "sqrt"]
    return [(x, variance) for x, factor in either_way(node, "mul") if (variance := _under_rsqrt(factor))]


def _under_rsqrt(node: Node) -> Node | None:
    if (scaling := node.scaling()) and scaling[1] == 1:  # PyTorch spells 1 / x as reciprocal(x) * 1.
        node = scaling[0]
    if node.op == "rsqrt" or (node.op == "pow" and node.inputs[1].number == -0.5):
        return node.inputs[0]
    inverted = node.op == "reciprocal" or (node.op == "div" and node.inputs[0].number == 1)
    return node.inputs[-1].inputs[0] if inverted and node.inputs[-1].op == "sqrt" else None


def _eps_in(variance: Node, x: Node, dtypes: Collection[str]) -> float | None:
    """Returns eps if the node is mean(x²) + eps."""
    for mean, eps in either_way(_uncast(variance, dtypes), "add"):
        if mean.op == "mean" and (square := mean.inputs[0]).op in ("pow", "mul") and eps.number and eps.number > 0:
            factors = square.inputs[:1] if square.op == "pow" and square.inputs[1].number == 2 else square.inputs
            is_square = square.op == "mul" or len(factors) == 1
            if is_square and all(_last_in(one, x.dtype) is x for one in factors):
                return eps.number
    return None


def _uncast(node: Node, dtypes: Collection[str]) -> Node:
    """Goes back through casts among these types."""
    while node.op in CONVERSIONS and node.dtype in dtypes and node.inputs[0].dtype in dtypes:
        node = node.inputs[0]
    return node


def _last_in(node: Node, dtype: str) -> Node | None:
    """The node as it was in that type, if it has it, or was only widened from it to float32."""
    if node.op == "cast" and node.dtype == FLOAT32 != dtype:
        node = node.inputs[0]
    while node.op == "identity" and node.attributes.get("idle"):
        node = node.inputs[0]
    return node if node.dtype == dtype else None
