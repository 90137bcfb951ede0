"""What the backend keeps for the whole process: its kernels, packed weights, and a record of its choices."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tunefarm.core.network import LeftOut
from tunefarm.core.ranges import sizes_within
from tunefarm.core.workload import Workload
from tunefarm.runtime.kernel import Kernel

if TYPE_CHECKING:
    from tunefarm.pytorch.weights import PackedWeights

_MAX_REPORTS = 1024


@dataclass(frozen=True, kw_only=True)
class KernelUse:
    workload: str
    count: int
    status: str
    """`hit`, or why PyTorch does the work: `miss` or `slower`."""
    speed_up: float | None
    """PyTorch's time over the kernel's, as timed in this process."""


@dataclass(frozen=True, kw_only=True)
class GraphReport:
    """The backend's choices for one graph, at one set of sizes or over a range. Its arithmetic is one call's."""

    kernels: tuple[KernelUse, ...]
    left_out: tuple[LeftOut, ...]
    flops: int
    """The graph's arithmetic, of which `kernel_flops` runs on kernels."""
    kernel_flops: int


class State:
    def __init__(self) -> None:
        self.planning, self._keeping, self.generation = threading.RLock(), threading.Lock(), 0
        self.refreshes = self.arrivals = 0
        """These count the calls of `refresh`, and the times that the background has found something."""
        self.kernels: dict[tuple[Workload, object], Kernel] = {}
        """Each kernel is under its own workload, with its device and where it came from."""
        self.relatives: dict[tuple[str, object], list[Workload]] = {}
        """For the `range_variant` of each miss, and its source, the sizes and ranges that are tuned there."""
        self.speed_ups: dict[object, float] = {}
        self.reports: list[GraphReport] = []

    @cached_property
    def weights(self) -> "PackedWeights":
        from tunefarm.pytorch.weights import PackedWeights  # It imports PyTorch.

        return PackedWeights()

    def note(self, report: GraphReport) -> None:
        self.reports = [*self.reports[1 - _MAX_REPORTS :], report]

    def keep(self, kernel: Kernel, source: object) -> Kernel:
        """Returns the one kernel that serves its workload from now on. A range replaces those that it holds."""
        with self._keeping:
            kernels = dict(self.kernels)
            kept = kernels.setdefault((kernel.workload, source), kernel)
            for (workload, other), old in list(kernels.items()) if kept is kernel and kernel.workload.ranges else ():
                if (
                    other == source
                    and old is not kernel
                    and workload.ranges
                    and sizes_within(kernel.workload, workload)
                ):
                    del kernels[workload, other]
                    self.weights.drop(old)
                    self.generation += 1
            self.kernels = kernels
        return kept

    def clear(self) -> None:
        with self.planning:
            self.kernels, self.relatives, self.speed_ups, self.reports = {}, {}, {}, []
            if "weights" in vars(self):
                self.weights.clear()
            self.refreshes += 1
            self.generation += 1


STATE = State()


def refresh() -> None:
    """Makes compiled models pack their weights and look their kernels up again.

    Call it after changing a few of a weight's elements in a way that PyTorch cannot see, as through a kept pointer.
    """
    STATE.clear()


def backend_reports() -> list[GraphReport]:
    """What the PyTorch backend has chosen since the last `refresh`, oldest first."""
    return list(STATE.reports)
