"""Verifies and times a range's kernels, size by size, on any backend's bench."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunefarm.core.dispatch import look_up
from tunefarm.core.ranges import Sizes, edge_sizes, load_of
from tunefarm.core.schedule import Binary
from tunefarm.core.trial import AtSizes, Measurement, Outcome
from tunefarm.core.workload import Computation, Workload
from tunefarm.runtime.host import memory_bytes
from tunefarm_agent.bench import SizedBench, Within
from tunefarm_agent.timing import BRIEF, FINAL_ROUND_S, Race
from tunefarm_agent.verifying.ranged import RangeData, SizedVerifier

_TRIAL_LOAD = 0.5
"""The most work, as `load_of` counts it, that a trial spends on edges. A final round checks them all."""
_SHARE = 0.5
"""How much of a fixed workload's time for sampling the sizes share. The largest take more, for their few calls."""
_HOPELESS_RATIO, _LONG_US = 3.0, 20e3


class RangeBench:
    def __init__(
        self, workload: Workload, sized: Callable[[Within], SizedBench], offset: int, accelerator: bool
    ) -> None:
        """`offset` is where its buffers start in a cache line."""
        if workload.check_bytes > memory_bytes():
            raise MemoryError
        simple = workload.simplified()
        assert isinstance(simple, Computation)
        self.workload, self._data, self._sized, self._accelerator = (
            simple,
            RangeData(simple, offset),
            sized,
            accelerator,
        )
        self._timed: dict[Sizes, SizedBench] = {}
        self._programs: dict[Binary, Any] = {}

    def prepare(self, timed: Sequence[Sizes]) -> None:
        """Keeps the buffers of the sizes that trials are timed at."""
        cheap = [sizes for sizes in timed if sizes in self._timed or self._load_of(sizes) <= 1]
        self._timed = {sizes: self._at(sizes) for sizes in cheap}

    def measure(
        self, binary: Binary, baseline: Binary | None, best_ratios: Mapping[Sizes, float | None]
    ) -> Measurement:
        """A trial. It leaves out larger sizes once the kernel has shown itself far too slow for them."""
        with self._sharing_programs():
            if failure := self._first_failure(binary, self._cheap_edges(binary)):
                return failure
            results: dict[Sizes, Measurement] = {}
            for sizes in filter(lambda one: _reaches(binary, one), best_ratios):
                if failure := self._first_failure(binary, [sizes]):
                    return failure
                beside = baseline if baseline and _reaches(baseline, sizes) else None
                result = results[sizes] = self._at(sizes).time(
                    binary, beside, best_ratios[sizes], _SHARE / len(best_ratios)
                )
                if result.latency_us is None:
                    return self._named(result, sizes)
                if result.latency_us > max(_LONG_US, _HOPELESS_RATIO * (result.baseline_us or result.latency_us)):
                    break
            if failure := self._first_failure(binary, list(results)[len(results) // 2 :][:1]):
                return replace(failure, message=f"when called again {failure.message}")
        return _joined(results, paired=False)

    def failure(self, binary: Binary, timed: Sequence[Sizes] = ()) -> Measurement | None:
        """Checks a kernel at every edge and remainder, and wherever it will be timed."""
        assert binary.entrypoint.dispatch
        everywhere = dict.fromkeys([*edge_sizes(binary.entrypoint.dispatch), *timed])
        with self._sharing_programs():
            return self._first_failure(
                binary, sorted((one for one in everywhere if _reaches(binary, one)), key=self._load_of)
            )

    def verify(self, binary: Binary, timed: Sequence[Sizes]) -> Measurement:
        """A finalist's outcome. Only a time can say that it passed, and its real times come from the race."""
        with self._sharing_programs():
            return self.failure(binary, timed) or self._at(timed[0]).time(binary, None, None, BRIEF)

    def race(self, binaries: Sequence[Binary], peak_probe: Binary, timed: Sequence[Sizes], with_library: bool) -> Race:
        """Times verified kernels in turns at each of the sizes that their tables reach."""
        kernels: list[dict[Sizes, Measurement]] = [{} for _ in binaries]
        library: dict[Sizes, Measurement] = {}
        races: list[Race] = []
        seconds = FINAL_ROUND_S / len(timed) * (_SHARE if with_library else 1)
        with self._sharing_programs():
            for sizes in timed:
                able = [number for number, one in enumerate(binaries) if _reaches(one, sizes)]
                if not able and races:
                    continue
                probes = [] if races else [peak_probe]
                race = self._at(sizes).race(
                    [binaries[one] for one in able], *probes, seconds=seconds, with_library=with_library
                )
                races.append(race)
                for number, result in zip(able, race.kernels, strict=True):
                    kernels[number][sizes] = result
                library |= {sizes: race.library} if race.library else {}
        name = next((race.library_name for race in races if race.library), "")
        return Race(
            [_joined(one, paired=True) for one in kernels],
            races[0].probes,
            _joined(library, paired=True) if library else None,
            name,
        )

    def _cheap_edges(self, binary: Binary) -> list[Sizes]:
        assert binary.entrypoint.dispatch
        loads = {sizes: self._load_of(sizes) for sizes in edge_sizes(binary.entrypoint.dispatch)}
        rising = sorted(loads, key=loads.__getitem__)
        spent = itertools.accumulate(map(loads.__getitem__, rising))
        return [sizes for sizes, total in zip(rising, spent, strict=True) if total <= _TRIAL_LOAD]

    def _first_failure(self, binary: Binary, among: Sequence[Sizes]) -> Measurement | None:
        for sizes in among:
            if failure := self._at(sizes).failure(binary):
                return self._named(failure, sizes)
        return None

    def _named(self, failure: Measurement, sizes: Sizes) -> Measurement:
        where = ", ".join(f"{name}={size}" for name, size in zip(self.workload.ranges, sizes, strict=True))
        return replace(failure, message=f"at {where}, {failure.message}")

    def _load_of(self, sizes: Sizes) -> float:
        return load_of(self.workload, sizes, self._accelerator)

    def _at(self, sizes: Sizes) -> SizedBench:
        if sizes in self._timed:
            return self._timed[sizes]
        verifier = SizedVerifier(self._data, sizes)
        return self._sized(Within(verifier, verifier.size_parameters, self._programs))

    @contextlib.contextmanager
    def _sharing_programs(self) -> Iterator[None]:
        """Each kernel is loaded, and packs its constant, once for all the sizes."""
        try:
            yield
        finally:
            self._programs.clear()


def _reaches(binary: Binary, sizes: Sizes) -> bool:
    dispatch = binary.entrypoint.dispatch
    return dispatch is not None and look_up(dispatch.table, sizes) is not None


def _joined(results: Mapping[Sizes, Measurement], paired: bool) -> Measurement:
    """Its samples are geometric means over the sizes: of each round's if the rounds are `paired`, or of the medians."""
    by_size = tuple(AtSizes(sizes, one.samples_us, one.baseline_us) for sizes, one in results.items())
    rounds = zip(*(one.samples_us if paired else [one.latency_us] for one in by_size), strict=False)
    baselines = [one.baseline_us for one in by_size if one.baseline_us]
    baseline_us = statistics.geometric_mean(baselines) if len(baselines) == len(by_size) else None
    conditions = next((one.message for one in results.values() if one.message), "")
    return Measurement(Outcome.OK, tuple(map(statistics.geometric_mean, rounds)), conditions, baseline_us, by_size)
