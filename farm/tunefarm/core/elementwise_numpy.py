"""Elementwise trees in numpy: exactly, for the reference, and quickly, for the baseline that is timed."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tunefarm.core.elementwise import Apply, Node, Op, Printer
from tunefarm.core.workload import Array


def _normal_cdf(x: Array) -> Array:
    erfc = np.fromiter(map(math.erfc, np.ravel(x * -math.sqrt(0.5))), np.float64, x.size)
    return 0.5 * erfc.reshape(x.shape)


def _normal_cdf_by_tanh(x: Array) -> Any:
    """numpy has no erf, so its users take this form."""
    return 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))


_IN_PLACE: Mapping[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.MULTIPLY: np.multiply,
    Op.RELU: lambda x, out=None: np.maximum(x, 0, out=out),
}
_OPS = {**_IN_PLACE, Op.SIGMOID: lambda x: 0.5 + 0.5 * np.tanh(0.5 * x)}
exactly = Printer[Any](float, {**_OPS, Op.NORMAL_CDF: _normal_cdf})
_quickly = Printer[Any](float, {**_OPS, Op.NORMAL_CDF: _normal_cdf_by_tanh})


def update(tree: Node, x: Array, operands: Mapping[str, Array]) -> None:
    """Overwrites `x`, with as few passes over it as a numpy user would make."""
    if isinstance(tree, Apply) and tree.op in _IN_PLACE:
        _IN_PLACE[tree.op](*(_quickly(one, x, operands) for one in tree.arguments), out=x)
    else:
        np.copyto(x, _quickly(tree, x, operands))
