"""Reads a model at its sizes, and finds the sites at which kernels could run. Its weights' files are not needed."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import Site
from tunefarm.core.index import Index
from tunefarm.core.network import Network, OnnxSource
from tunefarm.formats.graphs.sites import Left, find_sites, network_of
from tunefarm.formats.onnx.corners import ranged_sites
from tunefarm.formats.onnx.dependence import varying_values
from tunefarm.formats.onnx.dims import SymbolicSizes, corners_of, points_inside
from tunefarm.formats.onnx.inference import FAILURES, Inference, Model
from tunefarm.formats.onnx.loading import load_model
from tunefarm.formats.onnx.lowering import Lowering


@dataclass(frozen=True, eq=False)
class Point:
    """The model with one value for each of its sizes."""

    sizes: Mapping[str, int]
    inference: Inference
    sites: Sequence[Site]
    left: Left
    is_corner: bool = False
    """Whether it lies at the ends of ranges."""


@dataclass(frozen=True, eq=False)
class Reading:
    """The model with one value or one range for each of its sizes."""

    sizes: Mapping[str, Index]
    points: Sequence[Point]
    """The points inside its ranges, and then their corners. The last has every size at its upper end."""
    sites: Sequence[Site]
    """The last point's sites, with workloads for the whole ranges."""
    left: Left


class Reader:
    def __init__(self, source: OnnxSource) -> None:
        self.source, self.model = source, Model(load_model(source.path), source.path)
        self.sizes = SymbolicSizes(source.path, self.model.inputs, source.dims)

    def network(self) -> Network:
        sites, left = list[Site](), Left()
        for reading in self.readings():
            sites += reading.sites
            left |= reading.left
        source = replace(self.source, path=self.source.path.absolute(), dims=self.sizes.given)
        return replace(network_of(sites, left), source=source)

    def readings(self) -> Iterator[Reading]:
        return map(self._read, self.sizes.combinations())

    def _read(self, combination: Mapping[str, Index]) -> Reading:
        corners = [(sizes, self._infer(sizes)) for sizes in corners_of(combination)[::-1]][::-1]
        top = self._point(*corners[-1], (), ranged=False)
        if len(corners) == 1:
            return Reading(combination, [top], top.sites, top.left)
        inside = []
        for sizes in points_inside(combination):
            with contextlib.suppress(InputError):  # A model may run only at some sizes, such as multiples of 8.
                inside.append((sizes, self._infer(sizes)))
        varying, points = varying_values([inference for _, inference in inside + corners], self.model.opset), []
        for sizes, inference in inside:
            with contextlib.suppress(InputError):
                points.append(self._point(sizes, inference, varying, ranged=True))
        points += [replace(self._point(*one, varying, ranged=True), is_corner=True) for one in corners]
        return Reading(combination, points, *ranged_sites([(one.sites, one.left) for one in points], top.sites))

    def _infer(self, sizes: Mapping[str, int]) -> Inference:
        with self._explaining_failures(sizes):
            every = self.sizes.completed(sizes)
            return Inference(self.model, self.sizes.inputs_at(every), every)

    def _point(self, sizes: Mapping[str, int], inference: Inference, varying: Collection[str], ranged: bool) -> Point:
        sites, left, source = list[Site](), Left(), self.source
        with self._explaining_failures(sizes):
            for graph, steps in inference.steps.items():
                nodes = Lowering(self.model, graph, steps, inference.tensors, varying).nodes
                own = find_sites(
                    nodes, lambda node: {"dtype": source.dtype or node.dtype, "threads": source.threads}, ranged=ranged
                )
                sites, left = sites + own[0], left | own[1]
            if 0 in sizes.values() and not sites:
                raise ValueError("nothing is left to compute")
        return Point(sizes, inference, sites, left)

    @contextlib.contextmanager
    def _explaining_failures(self, sizes: Mapping[str, int]) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            given = " at " + ", ".join(f"{name}={size}" for name, size in sizes.items()) if sizes else ""
            empty = "".join(f"size {name} is 0, which suits only a cache, so " for name in sizes if not sizes[name])
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"{self.source.path} cannot run{given} ({cause}); {empty}check the sizes, or export it again"
            ) from None
