"""What a backend needs in order to verify and time one workload's kernels on a device."""

from collections.abc import Sequence
from typing import Protocol

from tunefarm.core.schedule import Binary
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Workload
from tunefarm_agent.timing import Race


class Bench(Protocol):
    """A backend's `bench` part makes one from a workload, a timer and the device's number on its host."""

    workload: Workload

    def measure(self, binary: Binary, baseline: Binary | None, best_ratio: float | None, /) -> Measurement:
        """Verifies a kernel, and times it in turns with the baseline."""

    def race(self, binaries: Sequence[Binary], peak_probe: Binary, /, *memory_probe: Binary) -> Race:
        """Times verified kernels in turns, with the probes and the library."""
