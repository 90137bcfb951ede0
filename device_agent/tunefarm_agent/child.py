"""The process that runs kernels. It answers each lease from its parent with a report.

A lease with no candidate only prepares its workload, and one with a peak probe is a final round.
"""

import contextlib
import ctypes
import resource
import select
import signal
import sys
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection

from tunefarm.core.backends import Backend, backend_named
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Binary
from tunefarm.core.target import FLUSHED, WARM
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Workload
from tunefarm.runtime.cuda.gpu import LockedOutError
from tunefarm.wire.messages import read_binary, read_workload, write_measurement
from tunefarm_agent.bench import Bench, Setup
from tunefarm_agent.cpu.contention import Usage, contention
from tunefarm_agent.gpu.monitor import BusyError, IfBusy
from tunefarm_agent.ranges import RangeBench
from tunefarm_agent.timing import BRIEF, Timer
from tunefarm_api.v1.fleet_pb2 import Lease, Report

_PR_SET_PDEATHSIG = 1
_MAX_BENCHES = 8
_MAX_KEPT_BYTES = 1 << 30


class Benches:
    """Keeps the latest workloads ready, since jobs take turns on a device and a reference is slow to compute."""

    def __init__(self, backend: Backend, setup: Setup) -> None:
        self._timer, self.backend, self._setup = Timer(), backend, setup
        self._ready: dict[tuple[str, str], Bench | RangeBench] = {}

    def get(self, workload_json: str, timing: str, chunks: Mapping[str, bytes]) -> Bench | RangeBench | None:
        """None if the workload has data that must first be sent."""
        bench = self._ready.pop((workload_json, timing), None)
        if bench is None:
            if timing not in (WARM, FLUSHED):
                raise TunefarmError(f"unknown timing method {timing[:40]!r}; upgrade tunefarm on this host")
            workload = read_workload(workload_json)
            if isinstance(workload, CustomKernel):
                if not set(chunks) >= set(workload.digests):
                    return None
                workload = replace(workload, chunks=dict(chunks))
            if workload.recorded:
                raise TunefarmError(f"{workload} is for a replay device")
            while self._ready and (
                len(self._ready) >= _MAX_BENCHES
                or sum(map(_kept_bytes, (workload, *(kept.workload for kept in self._ready.values()))))
                > _MAX_KEPT_BYTES
            ):
                del self._ready[next(iter(self._ready))]
            bench = self.backend.part("bench")(workload, self._timer, replace(self._setup, timing=timing))
        self._ready[workload_json, timing] = bench
        return bench


def _kept_bytes(workload: Workload) -> int:
    """A range keeps only the buffers of the sizes that it is timed at."""
    return min(workload.check_bytes, _MAX_KEPT_BYTES // _MAX_BENCHES) if workload.ranges else workload.check_bytes


def answer(lease: Lease, benches: Benches) -> Report:
    if (bench := benches.get(lease.workload_json, lease.timing or WARM, lease.chunks)) is None:
        return Report(lacks_chunks=True)
    binaries = {candidate.id: read_binary(candidate.kernel) for candidate in lease.candidates}
    best_ratios = {tuple(one.sizes): one.best_ratio or None for one in lease.timed_sizes}
    if isinstance(bench, RangeBench):
        bench.prepare(list(best_ratios))
    if not lease.HasField("peak_probe"):
        baseline = read_binary(lease.yardstick) if lease.HasField("yardstick") else None

        def measure(binary: Binary) -> Measurement:
            if not isinstance(bench, RangeBench):
                return bench.measure(binary, baseline, lease.best_ratio or None, BRIEF if lease.final_round else 1.0)
            return (
                bench.verify(binary, list(best_ratios))
                if lease.final_round
                else bench.measure(binary, baseline, best_ratios)
            )

        before = None if lease.job or benches.backend.accelerator else Usage.now()
        results = {key: write_measurement(measure(one)) for key, one in binaries.items()}
        return Report(results=results, contention=contention(before, Usage.now()) if before else 0)
    probes = [read_binary(probe) for probe in (lease.peak_probe, lease.memory_probe) if probe.sha256]
    if isinstance(bench, RangeBench):
        race = bench.race(list(binaries.values()), probes[0], list(best_ratios), not lease.without_library)
    else:
        race = bench.race(list(binaries.values()), *probes, with_library=not lease.without_library)
    return Report(
        results=dict(zip(binaries, map(write_measurement, race.kernels), strict=True)),
        peak_probe=write_measurement(race.probes[0]),
        memory_probe=write_measurement(race.probes[1]) if race.probes[1:] else None,
        library=write_measurement(race.library) if race.library else None,
        library_name=race.library_name,
    )


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # A hung kernel must not outlive a killed agent.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe, backend, ordinal, if_busy = sys.argv[1:]
    parent, benches = Connection(int(pipe)), Benches(backend_named(backend), Setup(int(ordinal), IfBusy(if_busy)))
    hung_up = select.poll()
    hung_up.register(parent, select.POLLHUP)
    if not hung_up.poll(0):  # The agent may have died before the signal was asked for, and left a lease behind.
        with contextlib.suppress(EOFError, ConnectionError):
            _serve(parent, benches)


def _serve(parent: Connection, benches: Benches) -> None:
    while True:
        lease = Lease.FromString(parent.recv_bytes())
        try:
            report = answer(lease, benches)
        except MemoryError:
            report = Report(failure="the host ran out of memory; free some, or use smaller sizes")
        except BusyError as error:
            report = Report(busy=str(error))
        except LockedOutError as error:
            report = Report(busy=str(error), locked_out=True)
        except TunefarmError as error:
            report = Report(failure=str(error))
        parent.send_bytes(report.SerializeToString())


if __name__ == "__main__":
    main()
