"""A pointer to a tile's corner in one tensor, and the C text that loads and stores from it as its accessor says."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tunefarm.core.elementwise import X
from tunefarm.core.index import Index, Variable, substitute, total
from tunefarm.kernels.accessor import Accessor, Place
from tunefarm.kernels.cpu.vector_math import vector_printer
from tunefarm.kernels.cpu.vectors import NARROWEST, Piece, Vectors
from tunefarm.kernels.text import Lines


@dataclass(frozen=True)
class Cursor:
    """Evenly spaced axes are folded into the pointer, so that their elements lie at constant distances from it.

    Places are counted from the corner.
    """

    vectors: Vectors
    name: str
    tensor: Accessor
    base: Index
    corner: Place
    spans: Mapping[str, int] = field(default_factory=dict)
    """For some axes, a number that divides the corner's position and is no less than the tile's size."""
    counter: str = ""
    """The corner's variable that a loop counts from 0, while `advance` moves the pointer along."""
    scope: str = ""
    """What comes before a tensor's name to give its pointer, for those that a decode step reads."""

    @classmethod
    def at_origin(cls, vectors: Vectors, tensor: Accessor, scope: str = "") -> "Cursor":
        """The tensor's own pointer, which needs no declaration."""
        name = scope + tensor.name
        return cls(vectors, name, tensor, Variable(name), dict.fromkeys(tensor.index_map, 0), scope=scope)

    def even(self, axis: str) -> bool:
        stride = self.tensor.strides[axis]
        return stride.linear or (axis in self.spans and stride.even(self.spans[axis]))

    @property
    def start(self) -> Index:
        corner = {axis: substitute(at, {self.counter: 0}) for axis, at in self.corner.items() if self.even(axis)}
        return total(self.base, *(self.vectors.offset(self.tensor, axis, at) for axis, at in corner.items()))

    @property
    def parameter(self) -> str:
        return self.tensor.pointer_type + self.name

    def declare(self) -> str:
        return f"{self.parameter} = {self.start};"

    def advance(self, axis: str, count: int) -> Lines:
        stride = self.tensor.strides[axis]
        return [f"{self.name} += {stride.distance * count};"] if self.even(axis) and stride.step else []

    def address(self, place: Place) -> Index:
        return Variable(self.name) + self._offset(place)

    def scalar(self, place: Place) -> str:
        value = self.vectors.scalar(self.tensor.dtype, f"{self.name}[{self._offset(place)}]")
        if not (valid := self.tensor.valid_at(position := self._position(place))).always:
            value = f"({valid} ? {value} : 0.0f)"
        if self.tensor.decode is X:
            return value
        splat = functools.partial(self.vectors.splat, NARROWEST)
        return f"{self._decoded(splat(value), NARROWEST, lambda one: splat(one.scalar(position)))}[0]"

    def load(self, axis: str, piece: Piece, place: Place) -> str:
        """A vector along the axis. Its lanes past the piece's count are read as 0, and then decoded."""
        if not self.tensor.valid.always:
            lanes = (self.scalar(_moved(place, axis, piece.start + lane)) for lane in range(piece.count))
            return f"({self.vectors.type(piece.lanes)}){{{', '.join(lanes)}}}"
        value = self._stored(axis, piece, place)
        return self._decoded(value, piece.lanes, lambda one: one.load(axis, piece, self._position(place)))

    def store(self, axis: str, piece: Piece, place: Place, value: str) -> str:
        if self._adjacent(axis, piece):
            return self.vectors.store(self.tensor.dtype, self.address(_moved(place, axis, piece.start)), piece, value)
        return self.vectors.scatter(self.tensor, axis, *self._scattered(axis, piece, place), piece, value)

    def _stored(self, axis: str, piece: Piece, place: Place) -> str:
        stride, dtype, here = self.tensor.strides[axis], self.tensor.dtype, _moved(place, axis, piece.start)
        if self._adjacent(axis, piece):
            return self.vectors.load(dtype, self.address(here), piece)
        if stride.linear and stride.step == 0 and (axis != "depth" or piece.count == piece.lanes):
            return self.vectors.splat(piece.lanes, self.vectors.scalar(dtype, f"{self.name}[{self._offset(here)}]"))
        return self.vectors.gather(self.tensor, axis, *self._scattered(axis, piece, place), piece)

    def _decoded(self, value: str, lanes: int, read: Callable[["Cursor"], str]) -> str:
        operands = {one.name: read(Cursor.at_origin(self.vectors, one, self.scope)) for one in self.tensor.operands}
        return vector_printer(self.vectors, lanes)(self.tensor.decode, value, operands)

    def _adjacent(self, axis: str, piece: Piece) -> bool:
        return piece.count == 1 or (self.tensor.strides[axis].step == 1 and self.even(axis))

    def _scattered(self, axis: str, piece: Piece, place: Place) -> tuple[Index, Index]:
        """The address with the axis left out, and the position on it from there."""
        first = place.get(axis, 0) + piece.start + (0 if self.even(axis) else self.corner[axis])
        return Variable(self.name) + self._offset(place, without=axis), first

    def _position(self, place: Place) -> Place:
        return {axis: corner + place.get(axis, 0) for axis, corner in self.corner.items()}

    def _offset(self, place: Place, without: str = "") -> Index:
        shares = (
            place.get(axis, 0) * self.tensor.strides[axis].distance
            if self.even(axis)
            else self.vectors.offset(self.tensor, axis, position)
            for axis, position in self._position(place).items()
            if axis != without
        )
        return total(*shares, self.tensor.origin)


def _moved(place: Place, axis: str, count: int) -> Place:
    return {**place, axis: place.get(axis, 0) + count}
