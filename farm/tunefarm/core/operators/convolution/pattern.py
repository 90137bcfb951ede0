"""Finds a convolution, with the batch norm, bias, activation and residual after it."""

from collections.abc import Collection

from tunefarm.core.graph.nodes import BatchNorm, Node, NotTakenError, Operand, Options, Site
from tunefarm.core.operators.catalogue import OPERATORS
from tunefarm.core.operators.contraction.epilogue_pattern import Epilogue, epilogue_after
from tunefarm.core.operators.convolution.workload import NCHW, NHWC

_MIN_CHANNELS_FOR_NHWC = 8
"""With so many channels to fill a vector or a wide load, kernels are faster if the channels lie last."""


def convolution_at(node: Node, taken: Collection[Node], options: Options) -> Site:
    x, filters, *bias = node.inputs
    if len(x.sizes) not in (3, 4) or len(filters.sizes) != len(x.sizes):
        raise NotTakenError("it is along more axes than two")
    if any(one.dtype != node.dtype for one in node.inputs) or any(one.sizes != filters.sizes[:1] for one in bias):
        raise NotTakenError("its operands differ in type, or its bias is not one for each filter")
    norm, start = _batch_norm(node, taken), Epilogue(node)
    if norm:
        start = Epilogue(node.users[0], ("bias",), {"bias": norm.tensors["mean"]}, (node.users[0],))
    elif bias:
        start = Epilogue(node, ("bias",), {"bias": bias[0]})
    epilogue = epilogue_after(start, taken, channel_axis=1)
    channels, count, groups = x.sizes[1], filters.sizes[0], node.attributes["groups"]
    if filters.sizes[1] * groups != channels:
        raise NotTakenError("its filters do not have its input's channels")
    last = (channels if groups == channels == count else max(channels, count) // groups) >= _MIN_CHANNELS_FOR_NHWC
    axes, own = range(2, len(x.sizes)), node.attributes | options(node)
    own |= {"layout": NHWC if last else NCHW, "epilogue": epilogue.steps, "constant": "b" if filters.weight else None}
    workload = OPERATORS[f"conv{len(axes)}d"].function(*x.sizes, count, *filters.sizes[2:], **own)
    sources = {"a": x, "b": filters, **epilogue.operands}
    operands = [
        Operand(sources[one.name], one.shape)
        if one.name == "bias"
        else Operand(sources[one.name], sources[one.name].sizes, (0, *axes, 1) if last else None)
        for one in workload.arguments[:-1]
    ]
    order = (0, axes[-1], *range(1, axes[-1])) if last else None
    return Site(workload, operands, [node, *epilogue.covered], epilogue.result, order, norm=norm)


def _batch_norm(node: Node, taken: Collection[Node]) -> BatchNorm | None:
    """Finds a batch norm after the node that can be folded into the filters and the bias, as it reads only weights."""
    user = node.only_user
    if not (user and user.op == "batchnorm" and user.inputs[0] is node and user not in taken):
        return None
    tensors = dict(zip(user.attributes["names"], user.inputs[1:], strict=True))
    tensors |= {"bias": node.inputs[2]} if node.inputs[2:] else {}
    fits = all(one.weight and one.sizes == node.sizes[1:2] for one in tensors.values())
    return (
        BatchNorm(tensors, user.attributes["eps"])
        if fits and node.inputs[1].weight and user.dtype == node.dtype
        else None
    )
