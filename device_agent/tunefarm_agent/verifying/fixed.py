"""A workload's buffers, and the check that a kernel wrote the right output and nothing else."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tunefarm.core.custom.workload import MAX_ALIGNMENT
from tunefarm.core.dtypes import FLOAT32, DType
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Argument, Array, Computation, Workload
from tunefarm.runtime.host import memory_bytes
from tunefarm.runtime.library import aligned_bytes

SEED = 0
GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float type, so that a read past an edge or of stale memory shows in the output.
NUMPY_OFFSET = 16  # Where malloc puts large arrays, and so where most users' data lies within a cache line.


class Guarded:
    """A buffer between two guard bands. It starts as poison, as do an input's bands."""

    def __init__(
        self, size_bytes: int, offset: int = 0, guard_bytes: int = GUARD_BYTES, band: bytes = bytes([POISON])
    ) -> None:
        whole = self.whole = aligned_bytes(size_bytes + 2 * guard_bytes + offset, MAX_ALIGNMENT)
        start = self.start = guard_bytes + offset
        self.bytes, self._bands = whole[start : start + size_bytes], (whole[:start], whole[start + size_bytes :])
        self.bytes.fill(POISON)
        self._patterns = [(band * (one.size // len(band) + 1))[: one.size] for one in self._bands]
        for one, pattern in zip(self._bands, self._patterns, strict=True):
            one[...] = np.frombuffer(pattern, np.uint8)

    def intact(self) -> bool:
        return [band.tobytes() for band in self._bands] == self._patterns


def band_of(argument: Argument, place: int) -> bytes:
    """What fills an argument's guard bands.

    A loop that overruns reads NaN from one band and writes it, bit for bit, into another. So each array that is written
    has a NaN of its own, and a signalling one, which any arithmetic changes.
    """
    if argument.role == "in":
        return bytes([POISON])
    size_bytes = argument.item_bytes
    if not argument.dtype.is_float:
        return bytes([1 + place]) * size_bytes
    return (replace(argument, value=np.inf).bits | 1 + place % 63).to_bytes(size_bytes, "little")


def workspace(size_bytes: int) -> Guarded:
    return Guarded(size_bytes, band=band_of(Argument("workspace", FLOAT32, (), "out"), 62))


class Verifier:
    """Checks a built-in operator, whose reference and tolerance are its own."""

    _blank = POISON
    """The byte that outputs start as."""

    def __init__(self, workload: Workload, offset: int = NUMPY_OFFSET, guard_bytes: int = GUARD_BYTES) -> None:
        if workload.check_bytes > memory_bytes():
            raise MemoryError
        self.workload = workload.as_packed()
        self.buffers = [
            Guarded(one.size_bytes, offset, guard_bytes, band_of(one, place))
            for place, one in enumerate(workload.arguments)
        ]
        self.arrays = list(map(shaped, self.buffers, self.workload.arguments))
        self._bounds: dict[int, tuple[Array, Array]] = {}
        self._originals = self._prepare(np.random.default_rng(SEED))
        for place, original in self._originals.items():
            self.arrays[place][...] = original
        self.written = [place for place, argument in enumerate(workload.arguments) if argument.role != "in"]

    def _prepare(self, rng: np.random.Generator) -> dict[int, Array]:
        """The inputs, by their places."""
        assert isinstance(self.workload, Computation)
        inputs = self.workload.make_inputs(rng)
        self._expect(len(inputs), *self.workload.reference(inputs))
        return dict(enumerate(inputs))

    def _expect(self, place: int, expected: Array, slack: Array) -> None:
        self._bounds[place] = rounded_bounds(expected, slack, self.workload.arguments[place])

    def learn_from(self, default: Binary | None, run: Callable[[Binary], str | None]) -> str | None:
        """A built-in operator's reference needs no kernel."""
        return None

    def restore(self) -> None:
        for place in self.written:
            if place in self._originals:
                self.arrays[place][...] = self._originals[place]
            else:
                self.buffers[place].bytes.fill(self._blank)

    def fault(self) -> str | None:
        """What is wrong after a kernel's call, if anything."""
        return self._trespass() or next(filter(None, map(self._wrong, self.written)), None)

    def _trespass(self) -> str | None:
        for place, (argument, buffer) in enumerate(zip(self.workload.arguments, self.buffers, strict=True)):
            if not buffer.intact():
                return f"it wrote outside {argument.name}"
            original = self._originals.get(place) if argument.role == "in" else None
            if original is not None and not np.array_equal(_bits(self.arrays[place]), _bits(original)):
                return f"it changed its input {argument.name}"
        return None

    def _wrong(self, place: int) -> str | None:
        (low, high), out, own = self._bounds[place], self.arrays[place], self.workload.arguments[place]
        right = (_ordered(low, own.dtype) <= (got := _ordered(out, own.dtype))) & (got <= _ordered(high, own.dtype))
        if right.all() or (right := right | (np.isnan(low) & np.isnan(out))).all():
            return None
        at = np.unravel_index(np.argmin(right), out.shape)
        return (
            f"{out.size - np.count_nonzero(right)} of {out.size} outputs are wrong; {own.name}{list(map(int, at))} is "
            f"{float(out[at]):.7g}, not between {float(low[at]):.7g} and {float(high[at]):.7g}"
        )


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def rounded_bounds(expected: Array, slack: Array, output: Argument) -> tuple[Array, Array]:
    """Rounding keeps order, so a right output lies between the rounded bounds."""
    with np.errstate(over="ignore"):
        return np.asarray(expected - slack, output.dtype), np.asarray(expected + slack, output.dtype)


def shaped(buffer: Guarded, argument: Argument) -> Array:
    return buffer.bytes.view(argument.dtype).reshape(argument.shape)


def _ordered(values: Array, dtype: DType) -> Array:
    """Values in the same order that compare quickly, which numpy's narrow floats do not. NaN lies beyond both ends."""
    if not dtype.conversion:
        return values
    bits = values.view(f"i{dtype.item_bytes}")
    sign = bits >> (dtype.bits - 1)
    return np.asarray(((bits & np.iinfo(bits.dtype).max) ^ sign) - sign)
