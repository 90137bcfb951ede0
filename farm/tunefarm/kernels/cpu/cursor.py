"""A pointer to a tile's corner in one tensor, and the C text that reaches elements from it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunefarm.kernels.cpu.vectors import Piece, Vectors
from tunefarm.kernels.text import C_TYPES, plus, times
from tunefarm.kernels.view import Tensor


@dataclass(frozen=True)
class Cursor:
    """Evenly spaced axes are folded into the pointer, so that their elements lie at constant distances from it."""

    vectors: Vectors
    name: str
    tensor: Tensor
    base: str
    corner: Mapping[str, str]
    """For each axis, the C expression of the tile's first position."""
    spans: Mapping[str, int]
    """For each axis, a number that divides that position and is no less than the tile's size."""

    def even(self, axis: str) -> bool:
        walk = self.tensor.walks[axis]
        return walk.linear or (axis in self.spans and walk.even(self.spans[axis]))

    def declare(self, *, writable: bool = False) -> str:
        folded = [self.vectors.offset(self.tensor, axis, at) for axis, at in self.corner.items() if self.even(axis)]
        kind = ("" if writable else "const ") + C_TYPES[self.tensor.dtype]
        return f"{kind} *{self.name} = {plus(self.base, *folded)};"

    def advance(self, axis: str, count: int) -> list[str]:
        step = self.tensor.walks[axis].step
        return [f"{self.name} += {step * count};"] if self.even(axis) and step else []

    def address(self, place: Mapping[str, str | int]) -> str:
        return plus(self.name, *self._offsets(place))

    def scalar(self, place: Mapping[str, str | int]) -> str:
        return self.vectors.scalar(self.tensor.dtype, f"{self.name}[{plus(*self._offsets(place))}]")

    def load(self, axis: str, piece: Piece, place: Mapping[str, str | int]) -> str:
        walk, here = self.tensor.walks[axis], {**place, axis: piece.start}
        if self._adjacent(axis, piece):
            return self.vectors.load(self.tensor.dtype, self.address(here), piece)
        if walk.linear and walk.step == 0 and (axis != "depth" or piece.count == piece.lanes):
            return self.vectors.splat(piece.lanes, self.scalar(here))
        return self.vectors.gather(self.tensor, axis, *self._scattered(axis, piece, place), piece)

    def store(self, axis: str, piece: Piece, place: Mapping[str, str | int], value: str) -> str:
        if self._adjacent(axis, piece):
            return self.vectors.store(self.tensor.dtype, self.address({**place, axis: piece.start}), piece, value)
        return self.vectors.scatter(self.tensor, axis, *self._scattered(axis, piece, place), piece, value)

    def _adjacent(self, axis: str, piece: Piece) -> bool:
        return piece.count == 1 or (self.tensor.walks[axis].step == 1 and self.even(axis))

    def _scattered(self, axis: str, piece: Piece, place: Mapping[str, str | int]) -> tuple[str, str]:
        first = plus(piece.start) if self.even(axis) else plus(self.corner[axis], piece.start)
        return plus(self.name, *self._offsets(place, without=axis)), first

    def _offsets(self, place: Mapping[str, str | int], without: str = "") -> list[str | int]:
        return [
            times(place.get(axis, 0), self.tensor.walks[axis].step)
            if self.even(axis)
            else self.vectors.offset(self.tensor, axis, plus(corner, place.get(axis, 0)))
            for axis, corner in self.corner.items()
            if axis != without
        ]
