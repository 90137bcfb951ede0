"""The CPU device: what it is, and how its kernels are verified and timed."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.keys import digest_json
from tunefarm.core.schedule import Binary
from tunefarm.core.target import Device
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.workload import Workload
from tunefarm.runtime.cores import claim_slot
from tunefarm.runtime.host import cpu_target, machine_id, memory_bytes, siblings
from tunefarm.runtime.library import Library
from tunefarm_agent.timing import FINAL_ROUND_S, Timer, await_quiet, on_host
from tunefarm_agent.verifying import Guarded, Verifier


@dataclass(frozen=True)
class CpuDevice:
    description: Device
    cores: tuple[int, ...]
    """In the order in which to use them: one of each physical core first."""


@contextlib.contextmanager
def claim_cpu(name: str | None = None, cores: Sequence[int] = (), isa: str | None = None) -> Iterator[CpuDevice]:
    """Agents that run side by side get different ids, and one that is restarted gets its old id back."""
    allowed, target = os.sched_getaffinity(0), cpu_target(isa)
    if foreign := sorted(set(cores) - allowed):
        raise InputError(f"core {foreign[0]} is not open to this process; choose from {sorted(allowed)}")
    host = (name or socket.gethostname()).encode(errors="replace").decode()
    # Compiles take the lowest free core, so timing starts from the highest.
    order = sorted(cores or allowed, key=lambda core: (max(siblings(core)) != core, -core))
    identity = digest_json([machine_id(), host, order, target.name])[:10]
    with claim_slot(identity) as slot:
        device_id = f"cpu-{identity}" + (f"-{slot + 1}" if slot else "")
        turn = slot % len(order)
        yield CpuDevice(Device(device_id, host, target, len(order), memory_bytes()), (*order[turn:], *order[:turn]))


class _Loaded:
    def __init__(self, binary: Binary, verifier: Verifier) -> None:
        self._library, self.workspace = Library(binary), Guarded(binary.entrypoint.workspace_bytes)
        self.call = self._library.bind(verifier.arrays, self.workspace.bytes)


class CpuBench:
    """Runs one workload's kernels in this process, which may not survive them."""

    def __init__(self, workload: Workload, timer: Timer) -> None:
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

    def race(self, binaries: Sequence[Binary]) -> list[Measurement]:
        """Times verified kernels in turns, and numpy last."""
        kernels = [_Loaded(binary, self._verifier) for binary in binaries]
        *inputs, out = self._verifier.arrays
        calls = [*(kernel.call for kernel in kernels), self.workload.numpy_call(inputs, out)]
        settle = await_quiet if self.workload.threads > 1 else None
        return self._timer.race([on_host(call) for call in calls], FINAL_ROUND_S, settle)

    def _fault(self, kernel: _Loaded) -> str | None:
        return self._verifier.fault() if kernel.workspace.intact() else "it wrote outside its workspace"
