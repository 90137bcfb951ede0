"""Turns a site into a call that holds at all of a model's sizes: its kernels, and the formulas of its shapes."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import onnx

from tunefarm.core.graph.nodes import NotTakenError, Site
from tunefarm.core.index import Index, largest
from tunefarm.core.operators.attention.workload import MASK_PLACE, Attention
from tunefarm.core.ranges import sizes_within
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.writing import ExportedKernel
from tunefarm.formats.onnx.corners import name_of
from tunefarm.formats.onnx.nbits import joined_name
from tunefarm.formats.onnx.reading import Point, Reader, Reading
from tunefarm.formats.onnx_export.formulas import IRREGULAR, Axis, Formula, fit_shape, shape_at

MAX_RANK = 32
_EXPAND_OPSET = 9
Shape = tuple[Formula, ...]


@dataclass(frozen=True)
class Case:
    """The kernel for one combination of the model's sizes."""

    bounds: Mapping[str, Index]
    kernel: ExportedKernel
    sizes: Sequence[Index]
    """The kernel's sizes, in terms of `ranges`."""
    ranges: Mapping[str, Formula]


@dataclass(frozen=True, eq=False)
class Call:
    site: Site
    points: Sequence[Point]
    """The points at which the site runs."""
    cases: Sequence[Case]
    shapes: Mapping[int, Shape]
    """What an operand is reshaped to before it is transposed, or a mask is expanded to, where that is needed."""
    output: Shape
    """The shape that the operator writes, which may still have to be transposed and reshaped."""
    result: Shape
    measured: Mapping[str, int]
    """The tensors whose shapes the operator is given, one after another, each with its rank."""
    expected: Mapping[int, Shape]
    """The shapes that its inputs must have, for `output` to be right. Of the others, only the counts are checked."""
    constant_may_vary: bool
    joined: str
    """For integer weights, the initializer that they are packed from."""

    def place_of(self, axis: Axis) -> int:
        return place_among(self.measured, axis)


def place_among(ranks: Mapping[str, int], axis: Axis) -> int:
    return sum(list(ranks.values())[: list(ranks).index(axis[0])]) + axis[1]


def sources_of(site: Site) -> list[str]:
    return [one.source.origin for one in site.operands]


def is_mask(site: Site, place: int) -> bool:
    return isinstance(site.workload, Attention) and place == MASK_PLACE


class Planner:
    def __init__(self, reader: Reader, kernels: Mapping[Workload, ExportedKernel]) -> None:
        self._opset, self._kernels, self.readings = reader.model.opset, kernels, list(reader.readings())
        self.axes, top = reader.sizes.axes, self.readings[-1].points[-1]
        self.inputs = {name: len(shape_at(top, name)) for name, _ in self.axes.values()}
        """The model's inputs that have its symbolic sizes, each with its rank."""
        self._nodes: dict[object, onnx.NodeProto] = {node.output[0]: node for node in reader.model.nodes if node.output}
        self._found = {point: _by_name(point.sites) for reading in self.readings for point in reading.points}
        self._ranged = {reading: _by_name(reading.sites) for reading in self.readings}

    def sites(self) -> list[Site]:
        """Returns a site for each place in the model. Its workload is that of the last point at which it was found."""
        tops = {name: self._found[one.points[-1]][name] for one in self.readings for name in self._ranged[one]}
        return list(tops.values())

    def call(self, site: Site) -> Call:
        """Raises `NotTakenError` unless one operator can stand for the site at all sizes."""
        if not all((site.result.origin, *sources_of(site))) or len(site.result.sizes) > MAX_RANK:
            raise NotTakenError("it has an operand that the file has no name for, or too many axes")
        runs = {one: [point for point in one.points if _runs(site, point)] for one in self.readings}
        points = [point for own in runs.values() for point in own]
        alike = {
            point: one
            for point in points
            if (one := self._found[point].get(name_of(site))) and _wiring(one) == _wiring(site)
        }
        cases = [self._case(site, reading, own, alike) for reading, own in runs.items() if own]
        shapes = self._operand_shapes(site, alike)
        result = output = self._fit(site, {point: shape_at(point, site.result.origin) for point in points})
        if site.order:
            output = self._fit(site, {point: one.output_shape for point, one in alike.items()})
        formulas = [*output, *(one for case in cases for one in case.ranges.values())]
        measured = self.inputs | {name: len(shape_at(points[-1], name)) for one in formulas for name, _ in one.axes}
        expected, node = self._expected(site, points, measured, shapes), self._nodes.get(name_of(site))
        joined = joined_name(node) if node and any(one.holds for one in site.workload.arguments) else ""
        may_vary = _may_vary(site, points[-1], node.input[1:4] if node and joined else ())
        return Call(site, points, cases, shapes, output, result, measured, expected, may_vary, joined)

    def _expected(
        self, site: Site, points: Sequence[Point], measured: Iterable[str], reshaped: Collection[int]
    ) -> dict[int, Shape]:
        expected = {}
        for place, operand in enumerate(site.operands):
            if place not in reshaped and not operand.source.weight and not (site.norm and place == 2):
                with contextlib.suppress(NotTakenError):
                    shapes = {point: shape_at(point, operand.source.origin) for point in points}
                    shape = fit_shape(shapes, self.axes.values(), measured)
                    expected[place] = tuple(shape[axis] for axis in operand.order or range(len(shape)))
        return {place: shape for place, shape in expected.items() if 0 < len(shape) <= MAX_RANK}

    def _fit(self, site: Site, shapes: Mapping[Point, Sequence[int]]) -> Shape:
        return fit_shape(shapes, self.axes.values(), sources_of(site))

    def _operand_shapes(self, site: Site, alike: Mapping[Point, Site]) -> dict[int, Shape]:
        shapes = {}
        for place, operand in enumerate(site.operands):
            if is_mask(site, place):
                if self._opset < _EXPAND_OPSET:
                    raise NotTakenError(f"it has a mask, and the model's opset is under {_EXPAND_OPSET}")
                wanted = {point: one.workload.arguments[place].shape for point, one in alike.items()}
            elif operand.order:
                wanted = {point: one.operands[place].shape for point, one in alike.items()}
            else:
                continue
            if any(shape != shape_at(point, operand.source.origin) for point, shape in wanted.items()):
                shapes[place] = self._fit(site, wanted)
        return shapes

    def _case(self, site: Site, reading: Reading, points: Sequence[Point], alike: Mapping[Point, Site]) -> Case:
        """A size of 1 may match in another way. The way of the larger sizes holds there too, if the counts agree."""
        ranged = [name for name, size in reading.sizes.items() if not isinstance(size, int)]
        usual = [point for point in points if all(point.sizes[name] > 1 for name in ranged)]
        found = self._ranged[reading].get(name_of(site))
        if found is None or not alike.keys() >= {reading.points[-1], *usual}:
            raise NotTakenError(IRREGULAR)
        asked = found.workload.simplified()
        if (kernel := self._kernels.get(asked)) is None:
            raise NotTakenError("the file has changed since it was read")
        workloads = {point: alike[point].workload for point in points if point in alike}
        seen = {point: one for point, one in workloads.items() if one.range_variant == asked.range_variant}
        if not seen.keys() >= set(usual):
            raise NotTakenError(IRREGULAR)
        extents = {point: [largest(one.rangeable[size.name]) for size in asked.ranges] for point, one in seen.items()}
        ranges = dict(zip(map(str, asked.ranges), self._fit(site, extents), strict=True))
        for point in points:
            _check_counts(site, asked, [one.at(point) for one in ranges.values()], point)
        return Case(reading.sizes, kernel, sizes_within(kernel.workload.simplified(), asked) or (), ranges)


def _by_name(sites: Sequence[Site]) -> dict[object, Site]:
    """Indexes sites by name. Of two with one name the first counts, as the second is only PyTorch's form of it."""
    return {name_of(site): site for site in reversed(sites)}


def _runs(site: Site, point: Point) -> bool:
    """Whether the site runs at this point. It may lie in a branch that these sizes rule out."""
    return point.inference.makes(site.result.origin)


def _wiring(site: Site) -> object:
    operands = [(one.source.origin, one.order, one.masking, one.repeats) for one in site.operands]
    constants = [(one.shape, one.pack_order) for one in site.workload.arguments if one.pack_order is not None]
    return operands, constants, [one.dtype for one in site.workload.arguments], site.result.origin, site.order


def _check_counts(site: Site, asked: Workload, sizes: Sequence[Fraction], point: Point) -> None:
    if not math.prod(shape_at(point, site.result.origin)):
        return
    pairs = zip(sizes, asked.ranges, strict=True)
    if not all(size.denominator == 1 and one.low <= size <= one.high for size, one in pairs):
        raise NotTakenError(IRREGULAR)
    arguments = (asked.at(list(map(int, sizes))) if sizes else asked).arguments
    for place, (name, argument) in enumerate(zip([*sources_of(site), site.result.origin], arguments, strict=True)):
        given = place < len(site.operands) and (is_mask(site, place) or argument.holds)
        if not given and math.prod(shape_at(point, name)) != math.prod(argument.shape):
            raise NotTakenError(IRREGULAR)


def _may_vary(site: Site, point: Point, integer_weights: Iterable[str]) -> bool:
    tensors = point.inference.tensors
    if any(tensors[name].overridable for name in integer_weights if name):
        raise NotTakenError("a caller may feed other values for its integer weights")
    if (place := site.workload.constant_place) is None:
        return False
    sources = [site.operands[place].source, *(site.norm.tensors.values() if site.norm else ())]
    return any(tensors[one.origin].overridable for one in sources)
