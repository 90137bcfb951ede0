"""The buffers of a user's kernel, whose reference is data that the user gave, or the default schedule's output."""

from collections.abc import Callable

import numpy as np

from tunefarm.core.custom.workload import Contents, CustomKernel
from tunefarm.core.dtypes import FLOAT16, FLOAT32, FLOAT64
from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Argument, Array, Workload
from tunefarm_agent.verifying.fixed import POISON, Verifier

_RTOLS = {FLOAT16: 1e-2, FLOAT32: 1e-4, FLOAT64: 1e-9}
_MAX_RANDOM_INTEGER = 100
_OTHER_BLANK = 0x5A


class CustomVerifier(Verifier):
    workload: CustomKernel
    _adopted = ""

    def _prepare(self, rng: np.random.Generator) -> dict[int, Array]:
        inputs = {}
        for place, (argument, contents) in enumerate(zip(self.workload.arguments, self.workload.contents, strict=True)):
            if argument.role != "out":
                inputs[place] = self._start(argument, contents, rng)
            if contents.expected:
                self._expect_near(place, self.workload.array(argument, contents.expected))
        return inputs

    def learn_from(self, default: Binary | None, run: Callable[[Binary], str | None]) -> str | None:
        """Runs the default once, for the outputs that have no expected data. Says why it is no reference, if so."""
        places = [place for place in self.written if not self.workload.contents[place].expected]
        if not places or (default and default.identity == self._adopted):
            return None
        if default is None:
            raise TunefarmError("the lease has no default schedule to compare with")
        if fault := run(default) or self._trespass():
            return fault
        if all(self._is_blank(place) for place in self.written):
            return "it wrote no output; check the job's arguments and launch"
        results = {place: self.arrays[place].copy() for place in places}
        if fault := self._gap(results, lambda: run(default)):
            return fault
        for place, result in results.items():
            self._expect_near(place, result)
        self._adopted = default.identity
        return None

    def _gap(self, results: dict[int, Array], run_again: Callable[[], object]) -> str | None:
        """A value may happen to look like poison. One that then also looks like another blank was never written."""
        doubted = {place: _made_of(one, POISON) for place, one in results.items() if place not in self._originals}
        if not any(one.any() for one in doubted.values()):
            return None
        self._blank = _OTHER_BLANK
        try:
            run_again()
        finally:
            self._blank = POISON
        for place, blank in doubted.items():
            if count := np.count_nonzero(blank & _made_of(self.arrays[place], _OTHER_BLANK)):
                name = self.workload.arguments[place].name
                return f"it left {count} of {blank.size} values of {name} unwritten, which only an inout may"
        return None

    def _is_blank(self, place: int) -> bool:
        if place in self._originals:
            return np.array_equal(self.arrays[place], self._originals[place], equal_nan=True)
        return bool(np.isnan(self.arrays[place]).all() or (self.buffers[place].bytes == POISON).all())

    def _start(self, argument: Argument, contents: Contents, rng: np.random.Generator) -> Array:
        if contents.data:
            return self.workload.array(argument, contents.data)
        if (value := contents.fill if argument.value is None else argument.value) is not None:
            return np.full(argument.shape, value, argument.dtype)
        if argument.dtype.is_float:
            return rng.uniform(-1, 1, argument.shape).astype(argument.dtype)
        return rng.integers(0, _MAX_RANDOM_INTEGER, argument.shape).astype(argument.dtype)

    def _expect_near(self, place: int, expected: Array) -> None:
        """Unless it is given, atol follows the outputs' size, so that a sum which happens to be near 0 may pass."""
        summed = self.workload.contents[place].compare == "sum"
        if expected.dtype.kind != "f":
            total = np.asarray(expected.sum(dtype=np.int64)) if summed else expected
            self._bounds[place] = total, total
            return
        spec, wide = self.workload.spec, expected.astype(np.float64)
        sizes, rtol = (
            np.where(np.isfinite(wide), np.abs(wide), 0),
            spec.get("rtol", _RTOLS[self.workload.arguments[place].dtype]),
        )
        atol = spec.get("atol", rtol * float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0)
        if summed:
            slack = atol + rtol * sizes.sum()
            self._bounds[place] = np.asarray(wide.sum() - slack), np.asarray(wide.sum() + slack)
        else:
            self._expect(place, wide, atol + rtol * sizes)

    def _wrong(self, place: int) -> str | None:
        if self.workload.contents[place].compare != "sum":
            return super()._wrong(place)
        low, high = self._bounds[place]
        if low <= (total := self.arrays[place].sum(dtype=low.dtype)) <= high:
            return None
        return f"the sum of {self.workload.arguments[place].name} is {total:.7g}, not between {low:.7g} and {high:.7g}"


def _made_of(values: Array, byte: int) -> Array:
    return np.asarray(values.view(f"u{values.itemsize}") == int.from_bytes(bytes([byte]) * values.itemsize))


def verifier_for(workload: Workload, *placing: int) -> Verifier:
    """`placing` is the buffers' offset and guard bands. By default a user's are no better aligned than its job asks."""
    if isinstance(workload, CustomKernel):
        return CustomVerifier(workload, *placing or [workload.alignment])
    return Verifier(workload, *placing)
