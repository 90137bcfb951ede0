"""Finds how a size follows from the sizes of tensors that a run has at hand, from its values at a few points."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tunefarm.core.graph.nodes import NotTakenError
from tunefarm.formats.onnx.reading import Point

Axis = tuple[str, int]
"""A tensor's name, and one of its axes."""
IRREGULAR = "it is not the same computation at each of the sizes"
_MAX_FACTORS = 3


@dataclass(frozen=True)
class Formula:
    """A number times the sizes of some axes, which is all that reshapes and products make of sizes."""

    coefficient: Fraction
    axes: tuple[Axis, ...] = ()

    def at(self, point: Point) -> Fraction:
        return self.coefficient * math.prod(shape_at(point, name)[axis] for name, axis in self.axes)


def shape_at(point: Point, name: str) -> tuple[int, ...]:
    if (tensor := point.inference.tensors.get(name)) is None or tensor.shape is None:
        raise NotTakenError(IRREGULAR)
    return tensor.shape


def fit_shape(shapes: Mapping[Point, Sequence[int]], named: Iterable[Axis], near: Iterable[str]) -> tuple[Formula, ...]:
    """Fits a shape to the model's `named` sizes if it can, and otherwise also to those of the tensors `near` it."""
    if len(set(map(len, shapes.values()))) != 1:
        raise NotTakenError(IRREGULAR)
    points, own = list(shapes), list(named)
    ranks = {name: {len(shape_at(point, name)) for point in points} for name in near}
    more = [(name, axis) for name, rank in ranks.items() if len(rank) == 1 for axis in range(min(rank))]
    choices = _varying(points, own), _varying(points, own + more)
    return tuple(_fit(sizes, choices) for sizes in zip(*shapes.values(), strict=True))


def _varying(points: Sequence[Point], axes: Iterable[Axis]) -> dict[tuple[int, ...], Axis]:
    """Maps each series of sizes over the points to the first axis that has it. Constant axes are left out."""
    found: dict[tuple[int, ...], Axis] = {}
    for name, axis in axes:
        found.setdefault(tuple(shape_at(point, name)[axis] for point in points), (name, axis))
    return {series: axis for series, axis in found.items() if len(set(series)) > 1}


def _fit(sizes: Sequence[int], choices: Iterable[Mapping[tuple[int, ...], Axis]]) -> Formula:
    for axes, count in itertools.product(choices, range(_MAX_FACTORS + 1)):
        for factors in itertools.combinations_with_replacement(axes, count):
            products = [math.prod(own[place] for own in factors) for place in range(len(sizes))]
            ratios = {Fraction(size, product) for size, product in zip(sizes, products, strict=True) if product}
            if len(ratios) == 1 and all(product or not size for size, product in zip(sizes, products, strict=True)):
                return Formula(ratios.pop(), tuple(axes[one] for one in factors))
    raise NotTakenError(IRREGULAR)
