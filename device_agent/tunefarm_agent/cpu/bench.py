"""How a CPU's kernels are verified and timed."""

import functools
import os
from collections.abc import Callable, Sequence

import numpy as np

from tunefarm.core.errors import TunefarmError
from tunefarm.core.ranges import Sizes
from tunefarm.core.schedule import Binary
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.workload import Computation, Workload
from tunefarm.runtime.library import Library
from tunefarm_agent.bench import Bench, Setup, Within
from tunefarm_agent.cpu.cold_weights import cycling, cycling_addresses
from tunefarm_agent.ranges import RangeBench
from tunefarm_agent.timing import FINAL_ROUND_S, Race, Sampler, Timer, await_quiet, on_host, restoring
from tunefarm_agent.verifying.custom import verifier_for
from tunefarm_agent.verifying.fixed import NUMPY_OFFSET, Guarded, Verifier, workspace


class _Program:
    """A loaded library, with its packed constant."""

    def __init__(self, binary: Binary, verifier: Verifier) -> None:
        self.library, self.packed = Library(binary), list[Guarded]()
        if binary.entrypoint.packing and (constant := verifier.workload.constant_place) is not None:
            self.packed.append(Guarded(binary.entrypoint.packing.packed_bytes))
            self.library.pack(verifier.arrays[constant], self.packed[0].bytes)


class _Loaded:
    def __init__(self, program: _Program, binary: Binary, verifier: Verifier, sizes: Sizes) -> None:
        self._arrays, self._constant = list(verifier.arrays), verifier.workload.constant_place
        self.own = [workspace(binary.entrypoint.workspace_at(sizes)), *program.packed]
        if program.packed and self._constant is not None:
            self._arrays[self._constant] = program.packed[0].bytes
        sizes = sizes if binary.entrypoint.dispatch else ()
        self._bind = functools.partial(program.library.bind, workspace=self.own[0].bytes.ctypes.data, sizes=sizes)
        self.call = self._bind([one.ctypes.data for one in self._arrays])

    def timed(self) -> Callable[[], object]:
        """Returns the call to time, which works only while this object lives."""
        return cycling_addresses(self._bind, self._arrays, self._constant)


class CpuBench:
    """Runs one workload's kernels in this process, which may not survive them."""

    def __init__(self, workload: Workload, timer: Timer, within: Within | None = None) -> None:
        self.workload, self._timer, self._within = workload, timer, within or Within(verifier_for(workload))
        self._verifier = self._within.verifier

    def measure(
        self, binary: Binary, baseline: Binary | None = None, best_ratio: float | None = None, share: float = 1.0
    ) -> Measurement:
        try:
            kernel = self._load(binary)
        except TunefarmError as error:
            return Measurement(Outcome.LAUNCH_ERROR, message=str(error))
        if fault := self._verifier.learn_from(baseline, lambda default: self._run(self._load(default))):
            return Measurement(Outcome.WRONG_RESULT, message=fault)
        if failure := self._failure(kernel):
            return failure
        result = self._time(kernel, baseline, best_ratio, share)
        if fault := self._run(kernel) or self._fault(kernel):
            return Measurement(Outcome.WRONG_RESULT, message=f"when called again, {fault}")
        return result

    def failure(self, binary: Binary) -> Measurement | None:
        try:
            return self._failure(self._load(binary))
        except TunefarmError as error:
            return Measurement(Outcome.LAUNCH_ERROR, message=str(error))

    def time(self, binary: Binary, baseline: Binary | None, best_ratio: float | None, share: float) -> Measurement:
        return self._time(self._load(binary), baseline, best_ratio, share)

    def race(
        self, binaries: Sequence[Binary], *probes: Binary, seconds: float = FINAL_ROUND_S, with_library: bool = True
    ) -> Race:
        """Times verified kernels in turns, with the probes and numpy."""
        workload, arrays = self._verifier.workload, self._verifier.arrays
        kernels = list(map(self._load, (*binaries, *probes)))
        samplers = list(map(self._sampler, kernels))
        if with_library and isinstance(workload, Computation):
            # For narrow types, each of numpy's calls would keep a widened copy of its own.
            constant = workload.constant_place if all(one.dtype == np.float32 for one in arrays[:2]) else None
            samplers.append(
                on_host(cycling(lambda given: workload.numpy_call(given[:-1], given[-1]), arrays, constant))
            )
        settle = await_quiet if with_library and workload.threads > 1 else None
        if self._within.sizes:  # A range's table needs the time of every variant, and not only the fastest.
            results = self._timer.race(samplers, seconds, settle)
        else:
            own, references = samplers[: len(binaries)], samplers[len(binaries) :]
            results = self._timer.knock_out(own, references, seconds, settle)
        library = (results[-1], _library_name()) if results[len(kernels) :] else (None, "")
        return Race(results[: len(binaries)], results[len(binaries) : len(kernels)], *library)

    def _load(self, binary: Binary) -> _Loaded:
        program = self._within.program(binary, lambda: _Program(binary, self._verifier))
        return _Loaded(program, binary, self._verifier, self._within.sizes)

    def _failure(self, kernel: _Loaded) -> Measurement | None:
        if failure := self._run(kernel):
            return Measurement(Outcome.LAUNCH_ERROR, message=failure)
        return Measurement(Outcome.WRONG_RESULT, message=fault) if (fault := self._fault(kernel)) else None

    def _time(self, kernel: _Loaded, baseline: Binary | None, best_ratio: float | None, share: float) -> Measurement:
        beside = self._load(baseline) if baseline else None
        return self._timer.measure(self._sampler(kernel), self._sampler(beside) if beside else None, best_ratio, share)

    def _sampler(self, kernel: _Loaded) -> Sampler:
        return restoring(on_host(kernel.timed()), self._verifier.restore, self.workload)

    def _run(self, kernel: _Loaded) -> str | None:
        self._verifier.restore()
        return f"the kernel returned {status}" if (status := kernel.call()) else None

    def _fault(self, kernel: _Loaded) -> str | None:
        return self._verifier.fault() if all(one.intact() for one in kernel.own) else "it wrote outside its workspace"


def bench_on(workload: Workload, timer: Timer, _: Setup) -> Bench | RangeBench:
    if workload.ranges:
        return RangeBench(
            workload, lambda within: CpuBench(within.verifier.workload, timer, within), NUMPY_OFFSET, accelerator=False
        )
    return CpuBench(workload, timer)


def _library_name() -> str:
    """Names numpy with any forced OpenBLAS core type, since that can halve its speed."""
    forced = os.environ.get("OPENBLAS_CORETYPE")
    return f"numpy {np.__version__}" + (f" with OPENBLAS_CORETYPE={forced}" if forced else "")
