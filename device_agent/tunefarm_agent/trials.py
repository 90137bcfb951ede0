"""Runs one lease in the sandbox, and decides whose fault a failure is."""

from collections.abc import Callable, Sequence

from tunefarm.core.backends import CPU
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import TunefarmError
from tunefarm.core.trial import Measurement, Outcome, setup_limit_s
from tunefarm.runtime.cores import quiet_cores, quiet_gpu
from tunefarm.wire.messages import read_measurement, read_workload, write_measurement
from tunefarm_agent.devices import LocalDevice
from tunefarm_agent.gpu.monitor import BusyError
from tunefarm_agent.sandbox import AbandonedError, ChildDiedError, ChildHungError, ChildKilledError, Sandbox
from tunefarm_agent.timing import OVERHEAD_S
from tunefarm_api.v1.fleet_pb2 import Candidate, Lease, Report

_WIDEST_VECTOR = 64
_BAD_ACCESSES = ("segmentation fault", "bus error")
_UUID_LENGTH = 40  # Of "GPU-" and a UUID. A second agent's id has more.


class DeviceFaultError(TunefarmError):
    """A known-good kernel fails here."""

    def __init__(self, message: str, wrong: bool = False) -> None:
        """`wrong` says that its answer was wrong, which casts doubt on the device's earlier results too."""
        super().__init__(message)
        self.wrong = wrong


class _UnfinishedError(Exception):
    """The rest of the lease cannot be run, for a reason that is no candidate's fault."""


class TrialRunner:
    def __init__(
        self,
        sandbox: Sandbox,
        device: LocalDevice,
        self_test: Lease,
        abandon: Callable[[], bool],
        fetch: Callable[[str], bytes] | None = None,
    ) -> None:
        """`fetch` gets a chunk of a workload's data by its digest."""
        self._fetch, self._chunks = fetch, dict[str, bytes]()
        self._sandbox, self._device, self._self_test, self._abandon = sandbox, device, self_test, abandon
        self._contention = 0.0

    def check_device(self, tries: int = 3) -> None:
        test, cores = self._self_test, self._device.cores[:1]
        try:
            self._prepare(test, cores)
            result = self._try(test, test.candidates[0], cores)
        except BusyError:
            return  # Either the kernel was verified, or the GPU is taken and each later trial verifies its own.
        except _UnfinishedError as error:
            if tries > 1:  # Its process may have been killed from outside, which says nothing of the device.
                self.check_device(tries - 1)
                return
            raise DeviceFaultError(f"the self-test could not run: {error}") from None
        if result.outcome is not Outcome.OK:
            raise DeviceFaultError(
                f"a known-good kernel fails on this device ({result.outcome}: {result.message}); check the host",
                wrong=result.outcome is Outcome.WRONG_RESULT,
            )

    def run(self, lease: Lease, report: Report) -> None:
        """Runs a lease. It adds to the report as it goes, so the caller has what finished even if this raises."""
        try:
            cores = self._device.cores[: read_workload(lease.workload_json).threads]
            with quiet_cores(cores) if cores else quiet_gpu(self._device.description.id[:_UUID_LENGTH]):
                if lease.HasField("peak_probe"):
                    report.MergeFrom(self._final_round(lease, cores))
                    return
                for candidate in lease.candidates:
                    result = self._judge(lease, candidate, cores)
                    report.results[candidate.id].CopyFrom(write_measurement(result))
                    report.contention = 0.0 if lease.job else self._contention
        except AbandonedError:
            pass
        except BusyError as error:
            report.busy = str(error)
        except DeviceFaultError as error:
            report.fault = str(error) if error.wrong else ""
            raise
        except (_UnfinishedError, TunefarmError) as error:
            report.failure = str(error)

    def _final_round(self, lease: Lease, cores: Sequence[int]) -> Report:
        checks = {candidate.id: self._judge(lease, candidate, cores) for candidate in lease.candidates}
        race = _part_of(lease, [one for one in lease.candidates if checks[one.id].outcome is Outcome.OK])
        race.peak_probe.CopyFrom(lease.peak_probe)
        race.memory_probe.CopyFrom(lease.memory_probe)
        self._prepare(lease, cores)
        limit_s = lease.run_limit_s * (len(lease.candidates) + 2)
        report = self._expect(race, cores, limit_s + setup_limit_s(read_workload(lease.workload_json)), "final round")
        for key, check in checks.items():
            if check.outcome is not Outcome.OK:
                report.results[key].CopyFrom(write_measurement(check))
        return report

    def _judge(self, lease: Lease, candidate: Candidate, cores: Sequence[int]) -> Measurement:
        if self._abandon():
            raise AbandonedError
        self._prepare(lease, cores)
        result = self._try(lease, candidate, cores)
        if result.outcome is not Outcome.OK:
            self._sandbox.close()  # The kernel may have damaged any of the child's memory.
            self.check_device()
        return result

    def _prepare(self, lease: Lease, cores: Sequence[int]) -> None:
        workload, request = read_workload(lease.workload_json), _part_of(lease, [])
        if workload.custom and not self._device.description.takes_custom:
            raise _UnfinishedError("this agent runs no user's source; start it with --allow-custom-kernels")
        self._sandbox.serve(workload)
        lacks = self._expect(request, cores, setup_limit_s(workload), "set-up").lacks_chunks
        if lacks and isinstance(workload, CustomKernel) and self._fetch:
            self._chunks = {digest: self._chunks.get(digest) or self._fetch(digest) for digest in workload.digests}
            request.chunks.update(self._chunks)
            self._expect(request, cores, setup_limit_s(workload), "set-up")

    def _try(self, lease: Lease, candidate: Candidate, cores: Sequence[int]) -> Measurement:
        try:
            report = self._sandbox.ask(
                _part_of(lease, [candidate]), cores, lease.run_limit_s + OVERHEAD_S, self._abandon
            )
        except ChildKilledError as error:
            raise _UnfinishedError(f"the trial's process died: {error}") from None
        except ChildDiedError as error:
            return Measurement(Outcome.CRASHED, message=f"the kernel ended its process: {error}{_hint(lease, error)}")
        except ChildHungError:
            message = f"the trial passed its limit of {lease.run_limit_s:.3g} s; raise it with --run-timeout"
            return Measurement(Outcome.RUN_TIMEOUT, message=message)
        self._contention = report.contention
        return read_measurement(self._finished(report).results[candidate.id])

    def _expect(self, request: Lease, cores: Sequence[int], limit_s: float, step: str) -> Report:
        try:
            report = self._sandbox.ask(request, cores, limit_s, self._abandon)
        except ChildDiedError as error:
            raise _UnfinishedError(f"the {step}'s process died: {error}") from None
        except ChildHungError:
            raise _UnfinishedError(f"the {step} took over {limit_s:.0f} s") from None
        return self._finished(report)

    def _finished(self, report: Report) -> Report:
        if report.locked_out and not self._device.waits_if_locked_out:
            raise _UnfinishedError(report.busy)
        if report.busy:
            raise BusyError(report.busy)
        if report.failure:
            raise _UnfinishedError(report.failure)
        return report


def _part_of(lease: Lease, candidates: Sequence[Candidate]) -> Lease:
    kept = ("workload_json", "best_ratio", "timing", "timed_sizes", "final_round", "without_library", "job")
    part = Lease(candidates=candidates, **{name: getattr(lease, name) for name in kept})
    if lease.HasField("yardstick"):
        part.yardstick.CopyFrom(lease.yardstick)
    return part


def _hint(lease: Lease, error: ChildDiedError) -> str:
    """An aligned load from an address that is not aligned looks like any other bad access."""
    workload = read_workload(lease.workload_json)
    if not isinstance(workload, CustomKernel) or workload.backend != CPU.name:
        return ""
    if workload.alignment < _WIDEST_VECTOR and str(error) in _BAD_ACCESSES:
        return (
            f"; its arrays are aligned to {workload.alignment} bytes, so if it needs more for its vectors, "
            f"put alignment = {_WIDEST_VECTOR} in the job"
        )
    return ""
