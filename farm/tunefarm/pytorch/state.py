"""What the backend keeps for the whole process: its kernels, packed weights, and a record of its choices."""

import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tunefarm.core.network import LeftOut
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.signature import Packed

_MAX_REPORTS = 1024


@dataclass(frozen=True, kw_only=True)
class KernelUse:
    workload: str
    count: int
    status: str
    """`hit`, or why PyTorch does the work: `miss` or `slower`."""
    speed_up: float | None
    """Over PyTorch, as timed in this process."""


@dataclass(frozen=True, kw_only=True)
class GraphReport:
    """For one graph at one set of sizes."""

    kernels: tuple[KernelUse, ...]
    left_out: tuple[LeftOut, ...]


@dataclass
class _Weight:
    stamp: tuple[object, ...]
    storage: object
    """Kept, so that no other tensor can come to have its address."""
    packed: dict[object, Packed] = field(default_factory=dict)


class State:
    def __init__(self) -> None:
        self.planning, self.generation = threading.RLock(), 0
        self.kernels: dict[object, Kernel] = {}
        self.speed_ups: dict[object, float] = {}
        self.reports: list[GraphReport] = []
        self._weights: dict[int, tuple[weakref.ref[Any], _Weight]] = {}

    def packed(self, kernel: Kernel, weight: Any, shape: tuple[int, ...]) -> Packed:
        version = None if weight.is_inference() else weight._version  # Such a tensor has no counter.
        stamp, number = (weight.data_ptr(), version, weight.stride()), id(weight)
        known = self._weights.get(number)
        if known is None or known[1].stamp != stamp:
            forget = weakref.ref(weight, lambda _: self._weights.pop(number, None))
            known = self._weights[number] = forget, _Weight(stamp, weight.untyped_storage())
        copies = known[1].packed
        return copies.get(kernel) or copies.setdefault(kernel, kernel.pack(weight.detach().reshape(shape)))

    def forget(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            self._weights.pop(id(weight), None)

    def note(self, report: GraphReport) -> None:
        self.reports = [*self.reports[1 - _MAX_REPORTS :], report]

    def clear(self) -> None:
        with self.planning:
            self.kernels, self.speed_ups, self.reports, self._weights = {}, {}, [], {}
            self.generation += 1


STATE = State()


def refresh() -> None:
    """Makes compiled models pack their weights and look their kernels up again.

    Call it after writing to a weight in a way that its version counter misses: through `.data`, numpy or a pointer.
    """
    STATE.clear()


def backend_reports() -> list[GraphReport]:
    """What the PyTorch backend has chosen since the last `refresh`, oldest first."""
    return list(STATE.reports)
