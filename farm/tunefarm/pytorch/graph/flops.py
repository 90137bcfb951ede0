"""Counts an operator's arithmetic from its name and shapes, to say how much of a model runs on kernels."""

import math
import re
from collections.abc import Sequence

import torch
from torch import fx

from tunefarm.pytorch.graph.sizes import Sizes, example_of

_PRODUCTS = re.compile(r"_?(addmm|addmv|baddbmm|bmm|mm|mv|dot|i?matmul|quantized_matmul|linear|int_mm|scaled_mm)")
_BIAS_FIRST = ("addmm", "addmv", "baddbmm")
_RECURRENT = re.compile(r"lstm|gru|rnn|multi_head_attention|transformer_encoder_layer")


def name_of(source: fx.Node) -> str:
    target = getattr(source.target, "overloadpacket", source.target)
    return str(getattr(target, "__name__", target))


def flops_of(source: fx.Node, sizes: Sizes) -> int:
    """It knows the names in Dynamo's graph as well as ATen's. Any operator but a view costs one for each result."""
    name, result = name_of(source), example_of(source)
    result = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(result, torch.Tensor) or result.is_nested or name == "getitem":
        return 0
    read: list[fx.Node] = []
    fx.map_arg((source.args, source.kwargs), read.append)
    tensors = [one for one in map(example_of, read) if isinstance(one, torch.Tensor) and not one.is_nested]
    count, shapes = math.prod(sizes.of(result.shape) or (0,)), [sizes.of(one.shape) or (1,) for one in tensors]
    if len(shapes) > 1 and (steps := _multiply_adds(name, source, shapes, count)):
        return 2 * steps
    return 0 if result._is_view() or getattr(source.target, "is_view", False) or name == "_unsafe_view" else count


def _multiply_adds(name: str, source: fx.Node, shapes: Sequence[Sequence[int]], count: int) -> int:
    if _PRODUCTS.fullmatch(name):
        return count * shapes[1 if name in _BIAS_FIRST else 0][-1]
    if re.match(r"_?conv(olution|\dd|_transpose)", name):
        transposed = "transpose" in name or (name == "convolution" and source.args[6])
        return (math.prod(shapes[0]) if transposed else count) * math.prod(shapes[1][1:])
    if "scaled_dot_product" in name:
        return 2 * count * shapes[1][-2]
    if name == "einsum":  # Each index is in two of the three tensors, or is a batch index, which this undercounts.
        return math.isqrt(count * math.prod(shapes[0]) * math.prod(shapes[1]))
    if _RECURRENT.search(name):
        return math.prod(shapes[0][:-1]) * sum(math.prod(one) for one in shapes[1:] if len(one) == 2)
    return 0
