"""How a CPU's kernels are verified and timed."""

import os
from collections.abc import Sequence

import numpy as np

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Binary
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.workload import Computation
from tunefarm.runtime.library import Library
from tunefarm_agent.timing import FINAL_ROUND_S, Race, Timer, await_quiet, on_host
from tunefarm_agent.verifying import Guarded, Verifier


class _Loaded:
    def __init__(self, binary: Binary, verifier: Verifier) -> None:
        self._library, self.workspace = Library(binary), Guarded(binary.entrypoint.workspace_bytes)
        self.call = self._library.bind(verifier.arrays, self.workspace.bytes)


class CpuBench:
    """Runs one workload's kernels in this process, which may not survive them."""

    def __init__(self, workload: Computation, timer: Timer) -> None:
        self.workload, self._timer, self._verifier = workload, timer, Verifier(workload)

    def measure(self, binary: Binary, yardstick: Binary | None = None, best_ratio: float | None = None) -> Measurement:
        try:
            kernel = _Loaded(binary, self._verifier)
        except TunefarmError as error:
            return Measurement(Outcome.LAUNCH_ERROR, message=str(error))
        self._verifier.poison_output()
        if status := kernel.call():
            return Measurement(Outcome.LAUNCH_ERROR, message=f"the kernel returned {status}")
        if fault := self._fault(kernel):
            return Measurement(Outcome.WRONG_RESULT, message=fault)
        beside = _Loaded(yardstick, self._verifier) if yardstick else None
        result = self._timer.measure(on_host(kernel.call), on_host(beside.call) if beside else None, best_ratio)
        self._verifier.poison_output()
        kernel.call()
        if fault := self._fault(kernel):
            return Measurement(Outcome.WRONG_RESULT, message=f"when called again, {fault}")
        return result

    def race(self, binaries: Sequence[Binary], peak_probe: Binary) -> Race:
        """Times verified kernels in turns, with the probe and numpy."""
        kernels = [_Loaded(binary, self._verifier) for binary in (*binaries, peak_probe)]
        *inputs, out = self._verifier.arrays
        calls = [*(kernel.call for kernel in kernels), self.workload.numpy_call(inputs, out)]
        settle = await_quiet if self.workload.threads > 1 else None
        *results, peak, library = self._timer.race([on_host(call) for call in calls], FINAL_ROUND_S, settle)
        return Race(results, peak, library, _library_name())

    def _fault(self, kernel: _Loaded) -> str | None:
        return self._verifier.fault() if kernel.workspace.intact() else "it wrote outside its workspace"


def _library_name() -> str:
    """A forced kernel choice can halve numpy's speed, so a ratio to it must say so."""
    forced = os.environ.get("OPENBLAS_CORETYPE")
    return f"numpy {np.__version__}" + (f" with OPENBLAS_CORETYPE={forced}" if forced else "")
