"""A workload's buffers, and the check that a kernel wrote the right output and nothing else."""

import numpy as np

from tunefarm.core.workload import Argument, Array, Computation
from tunefarm.runtime.host import memory_bytes
from tunefarm.runtime.library import aligned_bytes

_SEED = 0
GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float type, so that a read past an edge or of stale memory shows in the output.
_NUMPY_OFFSET = 16  # Where malloc puts large arrays, and so where most users' data lies within a cache line.


class Guarded:
    """A buffer between two bands of poison."""

    def __init__(self, size_bytes: int, offset: int = 0, guard_bytes: int = GUARD_BYTES) -> None:
        whole = self.whole = aligned_bytes(size_bytes + 2 * guard_bytes + offset)
        start = self.start = guard_bytes + offset
        whole.fill(POISON)
        self.bytes, self._bands = whole[start : start + size_bytes], (whole[:start], whole[start + size_bytes :])

    def poison(self) -> None:
        self.bytes.fill(POISON)

    def intact(self) -> bool:
        return all(band.min(initial=POISON) == POISON for band in self._bands)


class Verifier:
    def __init__(self, workload: Computation, offset: int = _NUMPY_OFFSET, guard_bytes: int = GUARD_BYTES) -> None:
        if workload.check_bytes > memory_bytes():
            raise MemoryError
        workload = self.workload = workload.as_packed()
        self._originals = workload.make_inputs(np.random.default_rng(_SEED))
        self.buffers = [Guarded(argument.size_bytes, offset, guard_bytes) for argument in workload.arguments]
        self.arrays = list(map(_shaped, self.buffers, workload.arguments))
        for array, original in zip(self.arrays, self._originals, strict=False):
            array[...] = original
        expected, slack = workload.reference(self._originals)
        # Rounding keeps order, so a right output lies between the rounded bounds.
        with np.errstate(over="ignore"):
            self._low, self._high = (np.asarray(expected + side * slack, self.arrays[-1].dtype) for side in (-1, 1))

    def poison_output(self) -> None:
        self.buffers[-1].poison()

    def fault(self) -> str | None:
        """What is wrong after a kernel's call, if anything."""
        arguments, out = self.workload.arguments, self.arrays[-1]
        for argument, buffer in zip(arguments, self.buffers, strict=True):
            if not buffer.intact():
                return f"it wrote outside {argument.name}"
        for argument, array, original in zip(arguments, self.arrays, self._originals, strict=False):
            if not np.array_equal(_ordered(array), _ordered(original)):
                return f"it changed its input {argument.name}"
        low, got, high = map(_ordered, (self._low, out, self._high))
        right = (low <= got) & (got <= high)
        if right.all():
            return None
        place = np.unravel_index(np.argmin(right), out.shape)
        return (
            f"{out.size - np.count_nonzero(right)} of {out.size} outputs are wrong; out{list(map(int, place))} is "
            f"{out[place]:.7g}, not between {self._low[place]:.7g} and {self._high[place]:.7g}"
        )


def _shaped(buffer: Guarded, argument: Argument) -> Array:
    return buffer.bytes.view(argument.dtype).reshape(argument.shape)


def _ordered(values: Array) -> Array:
    """Values in the same order that compare quickly, which numpy's float16 does not. NaN lies beyond both ends."""
    if values.dtype != np.float16:
        return values
    bits = values.view(np.int16)
    sign = bits >> 15
    return np.asarray(((bits & 0x7FFF) ^ sign) - sign)
