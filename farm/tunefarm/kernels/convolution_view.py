"""A convolution's arguments as accessors. No im2col matrix is made: the input's index map and predicate stand for it.

The templates for contractions see one matrix product for each group, of output pixels by filters.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunefarm.core.index import Index, Predicate, all_of, less, total
from tunefarm.core.operators.convolution.windows import Window
from tunefarm.core.operators.convolution.workload import Convolution
from tunefarm.core.workload import Argument
from tunefarm.kernels.accessor import Accessor, accessor_of, joined_levels, nested
from tunefarm.kernels.view import AXES, View

_Steps = Mapping[str, int]
"""How far something moves with one step of each loop that moves it."""


@dataclass(frozen=True)
class _Loops:
    """The loops of a direct convolution. `y` and `x` count outputs, `r` and `s` taps, and the others what they name."""

    workload: Convolution

    @property
    def sizes(self) -> dict[str, Index]:
        own, (down, across) = self.workload, plane_of(self.workload)
        counts = {"image": own.batch_size, "group": own.groups}
        counts |= {"filter": own.filters // own.groups, "channel": own.channels // own.groups}
        return counts | {"y": down.outputs, "x": across.outputs, "r": down.taps, "s": across.taps}

    def _dense(self, channels: int, height: int, width: int) -> list[int]:
        """The strides of a tensor's first axis, its channels, its rows and its columns."""
        order, sizes = self.workload.laid_out(0, 1, (2, 3)), (1, channels, height, width)
        return [math.prod(sizes[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(4)]

    def steps(self, name: str) -> tuple[_Steps, int]:
        """Returns how far each loop moves an argument's offset, and that offset where every loop starts."""
        own, (down, across) = self.workload, plane_of(self.workload)
        channels, filters = own.channels // own.groups, own.filters // own.groups
        if name == "a":
            image, channel, row, column = self._dense(own.channels, down.size, across.size)
            steps = {"image": image, "group": channel * channels, "channel": channel}
            steps |= {"y": row * down.stride, "r": row * down.dilation}
            steps |= {"x": column * across.stride, "s": column * across.dilation}
            return steps, -row * down.before - column * across.before
        if name == "b":
            one, channel, row, column = self._dense(channels, down.taps, across.taps)
            return {"group": one * filters, "filter": one, "channel": channel, "r": row, "s": column}, 0
        if name == "bias":
            return {"group": filters, "filter": 1}, 0
        image, one, row, column = self._dense(own.filters, down.outputs, across.outputs)
        return {"image": image, "group": one * filters, "filter": one, "y": row, "x": column}, 0

    def accessor(self, argument: Argument, axes: Mapping[str, Sequence[str]]) -> Accessor:
        """Each axis counts through some loops, which are given outermost first."""
        sizes = self.sizes

        def shares(steps: _Steps) -> dict[str, Index]:
            levels = {axis: [(sizes[one], steps.get(one, 0)) for one in loops[::-1]] for axis, loops in axes.items()}
            return {axis: nested(axis, joined_levels(own)) for axis, own in levels.items()}

        steps, origin = self.steps(argument.name)
        extents = {axis: math.prod(sizes[one] for one in loops) for axis, loops in axes.items()}
        tensor = accessor_of(argument, shares(steps), extents)
        if argument.name != "a":
            return tensor
        inside = (
            _inside(window, total(*shares({output: window.stride, tap: window.dilation}).values()))
            for output, tap, window in zip("yx", "rs", plane_of(self.workload), strict=True)
        )
        footprint = self.workload.batch_size * steps["image"] - (self.workload.groups - 1) * steps["group"]
        return replace(tensor, origin=origin, valid=all_of(*inside), footprint=footprint)


def _inside(window: Window, padded_position: Index) -> Predicate:
    start = less(window.before - 1, padded_position) if window.before else Predicate()
    return start & (less(padded_position, window.before + window.size) if window.overhangs else Predicate())


def plane_of(workload: Convolution) -> tuple[Window, ...]:
    """Its windows down and across. A signal is an image of one row."""
    return (Window(1, 1), *workload.windows)[-2:]


def convolution_view(workload: Convolution, *, pixels_as_columns: bool) -> View:
    loops, order = _Loops(workload), -1 if pixels_as_columns else 1
    sides, depth = [["image", "y", "x"], ["filter"]][::order], workload.laid_out("", "channel", "rs")[1:]
    axes = dict(zip(AXES, (["group"], *sides, depth), strict=True))
    tensors = {argument.name: loops.accessor(argument, axes) for argument in workload.arguments}
    left, right = [tensors["a"], tensors["b"]][::order]
    return View(tensors["out"].extents, left, right, tensors, workload.ranges)


def depthwise_tensors(workload: Convolution) -> dict[str, Accessor]:
    """The axes are image, channel, the outputs' y and x, and the taps' r and s."""
    axes = {"channel": ["group"], **{one: [one] for one in ("image", "y", "x", "r", "s")}}
    return {one.name: _Loops(workload).accessor(one, axes) for one in workload.arguments}
