"""The process that runs kernels. It answers each lease from its parent with a report.

A lease with no candidate only prepares its workload, and one with a peak probe is a final round.
"""

import ctypes
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection

import numpy as np

from tunefarm.wire.messages import read_binary, read_workload, write_measurement
from tunefarm_agent.cpu import CpuBench
from tunefarm_agent.timing import Timer
from tunefarm_api.v1.fleet_pb2 import Lease, Report

_PR_SET_PDEATHSIG = 1
_MOST_BENCHES = 8
_MOST_KEPT_BYTES = 1 << 30


class Benches:
    """Keeps the latest workloads ready, since jobs take turns on a device and a reference is slow to compute."""

    def __init__(self) -> None:
        self._timer = Timer()
        self._ready: dict[str, CpuBench] = {}

    def get(self, workload_json: str) -> CpuBench:
        bench = self._ready.pop(workload_json, None)
        if bench is None:
            workload = read_workload(workload_json)
            while self._ready and (
                len(self._ready) >= _MOST_BENCHES
                or workload.check_bytes + sum(kept.workload.check_bytes for kept in self._ready.values())
                > _MOST_KEPT_BYTES
            ):
                del self._ready[next(iter(self._ready))]
            bench = CpuBench(workload, self._timer)
        self._ready[workload_json] = bench
        return bench


def answer(lease: Lease, benches: Benches) -> Report:
    bench = benches.get(lease.workload_json)
    binaries = {candidate.id: read_binary(candidate.kernel) for candidate in lease.candidates}
    if not lease.HasField("peak_probe"):
        beside = read_binary(lease.yardstick) if lease.HasField("yardstick") else None, lease.best_ratio or None
        return Report(results={key: write_measurement(bench.measure(one, *beside)) for key, one in binaries.items()})
    *results, peak, library = map(write_measurement, bench.race([*binaries.values(), read_binary(lease.peak_probe)]))
    return Report(
        results=dict(zip(binaries, results, strict=True)),
        peak_probe=peak,
        library=library,
        library_name=_library_name(),
    )


def _library_name() -> str:
    """A forced kernel choice can halve numpy's speed, so a ratio to it must say so."""
    forced = os.environ.get("OPENBLAS_CORETYPE")
    return f"numpy {np.__version__}" + (f" with OPENBLAS_CORETYPE={forced}" if forced else "")


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # A hung kernel must not outlive a killed agent.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent, benches = Connection(int(sys.argv[1])), Benches()
    while True:
        try:
            lease = Lease.FromString(parent.recv_bytes())
        except EOFError:
            return
        try:
            report = answer(lease, benches)
        except MemoryError:
            report = Report(failure="the device ran out of memory; free some, or use smaller sizes")
        parent.send_bytes(report.SerializeToString())


if __name__ == "__main__":
    main()
