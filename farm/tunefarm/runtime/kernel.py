"""A loaded kernel, as users call it. It picks among its binaries by where the tensors lie."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.gpus import cubin_runs
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Workload
from tunefarm.runtime.cuda.call import GpuCall
from tunefarm.runtime.cuda.gpu import Gpu, visible_gpus
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.host_call import HostCall
from tunefarm.runtime.library import missing_features

_Call = Callable[[Sequence[Any], Any, int | None], Any]
_HOST = -1
_ON_GPU = (2, 13)  # DLPack's device types for CUDA memory and for managed memory.


@dataclass(frozen=True)
class Variant:
    binary: Binary
    schedule: ScheduleInfo


class Kernel:
    """Call it as `kernel(a, b)` or `kernel(a, b, out=c)`, with numpy arrays or any DLPack tensors.

    A bias and then a residual follow `b` if the epilogue has them. Several threads may call one kernel at once.
    """

    def __init__(self, workload: Workload, variants: Sequence[Variant]) -> None:
        self.workload, self._names = workload, [argument.name for argument in workload.arguments[:-1]]
        self._cubins = [variant for variant in variants if variant.binary.entrypoint.sm]
        self._libraries = [variant for variant in variants if not variant.binary.entrypoint.sm]
        self._calls: dict[int, _Call] = {}
        try:
            self.schedule = self._first_gpu()[1].schedule
        except TunefarmError:
            if not self._libraries:
                raise
            self.schedule = self._for_cpu().schedule
            self._calls[_HOST] = self._prepare(_HOST)

    def __call__(self, *inputs: Any, out: Any = None, stream: int | None = None) -> Any:
        """The output: `out` if it is given, else a new tensor of the first input's kind.

        For tensors on a GPU it only queues the work: on `stream`, or else on their framework's current one.
        With `stream`, the caller must keep the tensors alive until the work is done.
        """
        if len(inputs) != len(self._names):
            names = ", ".join(self._names)
            raise InputError(f"the kernel takes {names} and an optional out=, but got {len(inputs)} inputs")
        place = _HOST if isinstance(inputs[0], np.ndarray) else _place_of(inputs[0])
        if place not in self._calls:
            self._calls.setdefault(place, self._prepare(place))
        return self._calls[place](inputs, out, stream)

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} for {self.schedule.target}, {self.schedule.match}>"

    def _prepare(self, place: int) -> _Call:
        if place != _HOST:
            if not self._cubins:
                raise InputError(
                    "the tensors are on a GPU, and this kernel is for a CPU; move them, or tune for the GPU"
                )
            gpu = visible_gpus()[place]
            return GpuCall(self.workload, self._for_gpu(gpu).binary, gpu).on_device
        if self._libraries and not (self._cubins and missing_features(self._for_cpu().binary.entrypoint)):
            return HostCall(self.workload, self._for_cpu().binary).call
        gpu, variant = self._first_gpu()
        return GpuCall(self.workload, variant.binary, gpu).from_host

    def _for_cpu(self) -> Variant:
        own = ""
        with contextlib.suppress(TunefarmError):
            own = cpu_target().name

        def fit(variant: Variant) -> tuple[bool, bool, bool, int]:
            entrypoint, schedule = variant.binary.entrypoint, variant.schedule
            return (
                not missing_features(entrypoint),
                bool(schedule.verified),
                schedule.target == own,
                len(entrypoint.requires),
            )

        return max(self._libraries, key=fit)

    def _for_gpu(self, gpu: Gpu) -> Variant:
        def fit(variant: Variant) -> tuple[bool, bool, int]:
            return (
                bool(variant.schedule.verified),
                variant.schedule.target == gpu.target.name,
                variant.binary.entrypoint.sm,
            )

        if runnable := [variant for variant in self._cubins if cubin_runs(variant.binary.entrypoint.sm, gpu.sm)]:
            return max(runnable, key=fit)
        built = ", ".join(sorted({f"sm_{variant.binary.entrypoint.sm}" for variant in self._cubins}))
        raise TunefarmError(f"this kernel is built for {built}, and {gpu.target.name} is not; add --target sm_{gpu.sm}")

    def _first_gpu(self) -> tuple[Gpu, Variant]:
        refusal = TunefarmError("this kernel is for a GPU, and none is visible; check CUDA_VISIBLE_DEVICES")
        for gpu in visible_gpus() if self._cubins else ():
            try:
                return gpu, self._for_gpu(gpu)
            except TunefarmError as error:
                refusal = error
        raise refusal


def _place_of(value: Any) -> int:
    kind, number = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return int(number) if kind in _ON_GPU else _HOST
