"""What a backend needs in order to verify and time one workload's kernels on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tunefarm.core.ranges import Sizes
from tunefarm.core.schedule import Binary
from tunefarm.core.target import WARM
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Workload
from tunefarm_agent.gpu.monitor import IfBusy
from tunefarm_agent.timing import Race
from tunefarm_agent.verifying.fixed import Verifier

Program = TypeVar("Program")


@dataclass(frozen=True)
class Setup:
    ordinal: int = 0
    """The device's number on its host."""
    if_busy: IfBusy = IfBusy.AUTO
    timing: str = WARM


@dataclass(frozen=True)
class Within:
    """A bench's buffers and, if it is one of a range's benches, its sizes and the programs that they all share."""

    verifier: Verifier
    sizes: Sizes = ()
    programs: dict[Binary, Any] | None = None

    def program(self, binary: Binary, load: Callable[[], Program]) -> Program:
        if self.programs is None:
            return load()
        program: Program = self.programs.get(binary) or self.programs.setdefault(binary, load())
        return program


class SizedBench(Protocol):
    """A range's bench at one set of sizes."""

    def failure(self, binary: Binary, /) -> Measurement | None:
        """Returns a kernel's failure, or None."""

    def time(self, binary: Binary, baseline: Binary | None, best_ratio: float | None, share: float, /) -> Measurement:
        """Times a verified kernel, with this share of a trial's time."""

    def race(
        self, binaries: Sequence[Binary], /, *probes: Binary, seconds: float = ..., with_library: bool = ...
    ) -> Race: ...


class Bench(Protocol):
    """A backend's `bench` part makes one from a workload, a timer and a `Setup`, or for a range a `RangeBench`."""

    workload: Workload

    def measure(
        self, binary: Binary, baseline: Binary | None, best_ratio: float | None, share: float, /
    ) -> Measurement:
        """Verifies a kernel, and times it in turns with the baseline, with this share of a trial's time."""

    def race(
        self, binaries: Sequence[Binary], peak_probe: Binary, /, *memory_probe: Binary, with_library: bool = ...
    ) -> Race:
        """Times verified kernels in turns, with the probes and the library."""
