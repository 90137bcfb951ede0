"""A range's buffers and right outputs at any sizes.

Rows and the batch's members do not affect each other, so inputs repeat along them, and one small reference serves
every size. The periods are prime, so a fault that moves data by whole tiles still shows.
"""

import functools
from dataclasses import replace

import numpy as np

from tunefarm.core.index import Variable
from tunefarm.core.ranges import Sizes
from tunefarm.core.sizes import BATCH, ROWS
from tunefarm.core.workload import Argument, Array, Computation
from tunefarm_agent.verifying.fixed import SEED, Guarded, Verifier, band_of, rounded_bounds, shaped

_PERIODS = {BATCH: 3, ROWS: 67}
_MAX_KEPT_BYTES = 192 << 20
_SPARE_POSITIONS = 3
"""A KV cache has room for so many more keys, which are poison."""


class RangeData:
    def __init__(self, workload: Computation, offset: int) -> None:
        self.workload, self.offset = workload, offset
        self._references: dict[Sizes, list[Array]] = {}
        self._fixed_inputs: dict[int, Array] = {}

    @functools.cached_property
    def fixed_buffers(self) -> dict[int, Guarded]:
        """Those of the inputs whose shapes have no range, which all sizes share."""
        buffers = {place: Guarded(values.nbytes, self.offset) for place, values in self._fixed_inputs.items()}
        for place, buffer in buffers.items():
            shaped(buffer, self.workload.arguments[place])[...] = self._fixed_inputs[place]
        return buffers

    def at(self, sizes: Sizes) -> list[Array]:
        """The inputs, and then the lowest and the highest right outputs."""
        ranges, arguments = self.workload.ranges, self.workload.arguments
        key = tuple(
            min(one.high, _PERIODS[ROWS]) if one.name == ROWS else min(size, _PERIODS.get(one.name, size))
            for one, size in zip(ranges, sizes, strict=True)
        )
        arrays = self._references[key] = self._references.pop(key, []) or self._reference(key)
        while sum(one.nbytes for own in list(self._references.values())[:-1] for one in own) > _MAX_KEPT_BYTES:
            del self._references[max(list(self._references)[:-1], key=lambda own: self._references[own][-1].nbytes)]
        values = dict(zip(ranges, sizes, strict=True))
        return [_repeated(*pair, values) for pair in zip(arrays, (*arguments, arguments[-1]), strict=True)]

    def _reference(self, sizes: Sizes) -> list[Array]:
        small = self.workload.at(sizes)
        inputs = small.make_inputs(np.random.default_rng(SEED))
        for place, argument in enumerate(self.workload.arguments[:-1]):
            if not argument.ranged_shape:
                inputs[place] = self._fixed_inputs.setdefault(place, inputs[place])
        return [*inputs, *rounded_bounds(*small.reference(inputs), small.arguments[-1])]


def _repeated(array: Array, argument: Argument, sizes: dict[Variable, int]) -> Array:
    for axis, size in enumerate(argument.ranged_shape):
        if isinstance(size, Variable) and sizes[size] != array.shape[axis]:
            array = array.take(np.arange(sizes[size]) % array.shape[axis], axis)
    return array


def _resized(argument: Argument, axis: int | None, size: int) -> Argument:
    return replace(argument, shape=tuple(size if place == axis else own for place, own in enumerate(argument.shape)))


def _start_of(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else array[tuple(map(slice, shape))]


class SizedVerifier(Verifier):
    def __init__(self, data: RangeData, sizes: Sizes) -> None:
        self.workload = data.workload.at(sizes)
        *inputs, low, high = data.at(sizes)
        arguments, shared = self.workload.arguments, data.fixed_buffers
        self.size_parameters = sizes
        if (capacity := data.workload.capacity) is not None:
            self.size_parameters += (min(sizes[-1] + _SPARE_POSITIONS, capacity.high),)
        axes = [one.cache_axis for one in data.workload.arguments]
        wholes = [_resized(one, axis, self.size_parameters[-1]) for one, axis in zip(arguments, axes, strict=True)]
        self.buffers = [
            shared.get(place) or Guarded(one.size_bytes, data.offset, band=band_of(one, place))
            for place, one in enumerate(wholes)
        ]
        self.arrays = [
            _start_of(shaped(buffer, whole), one.shape)
            for buffer, whole, one in zip(self.buffers, wholes, arguments, strict=True)
        ]
        for place in set(range(len(inputs))) - shared.keys():
            self.arrays[place][...] = inputs[place]
        # No call is given the constant itself.
        self._originals = {place: one for place, one in enumerate(inputs) if place != self.workload.constant_place}
        self.written, self._bounds = [len(inputs)], {len(inputs): (low, high)}
