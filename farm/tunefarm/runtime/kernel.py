"""A loaded kernel, as users call it. It picks among its binaries by where the tensors lie."""

import contextlib
from collections.abc import Sequence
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
from tunefarm.runtime.cuda.tensors import gpu_of
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.host_call import HostCall, example_in
from tunefarm.runtime.library import missing_features
from tunefarm.runtime.signature import Packed, Signature


@dataclass(frozen=True)
class Variant:
    binary: Binary
    schedule: ScheduleInfo


class Kernel:
    """Call it as `kernel(a, b)` or `kernel(a, b, out=c)`, with numpy arrays or any DLPack tensors.

    The inputs are those of `workload.arguments`, in order. Several threads may call one kernel at once.
    """

    def __init__(self, workload: Workload, variants: Sequence[Variant]) -> None:
        self.workload, self._names = workload, [workload.arguments[place].name for place in Signature(workload).inputs]
        self._cubins = [variant for variant in variants if variant.binary.entrypoint.sm]
        self._libraries = [variant for variant in variants if not variant.binary.entrypoint.sm]
        self._calls: dict[int | None, HostCall | GpuCall] = {}
        try:
            self.schedule = self._first_gpu()[1].schedule
        except TunefarmError:
            if not self._libraries:
                raise
            self.schedule = self._for_cpu().schedule
            self._calls[None] = self._prepare(None)

    def __call__(self, *inputs: Any, out: Any = None, stream: int | None = None) -> Any:
        """The output: `out` if it is given, else a new tensor of the first input's kind.

        For tensors on a GPU it only queues the work: on `stream`, or else on their framework's current one.
        With `stream`, the caller must keep the tensors alive until the work is done.
        """
        if len(inputs) != len(self._names):
            names = ", ".join(self._names)
            raise InputError(f"the kernel takes {names} and an optional out=, but got {len(inputs)} inputs")
        return self._call_for(example_in(inputs or [out])).call(inputs, out, stream)

    def pack(self, constant: Any) -> Packed:
        """A copy of the workload's constant in the layout that this kernel likes, to pass in its place."""
        if self.workload.constant_place is None:
            raise InputError(f"{self.workload} has no constant to pack; tune it with constant='b'")
        return self._call_for(constant).pack(constant)

    def _verified_on(self, gpu: int | None) -> bool:
        """Whether it has a verified binary that runs on that GPU, or with None on the CPU."""
        with contextlib.suppress(TunefarmError):
            if gpu is not None and self._cubins:
                return self._for_gpu(visible_gpus()[gpu]).schedule.verified
        own = self._for_cpu() if gpu is None and self._libraries else None
        return bool(own and own.schedule.verified and not missing_features(own.binary.entrypoint))

    def _call_for(self, tensor: Any) -> HostCall | GpuCall:
        gpu = None if type(tensor) is np.ndarray else gpu_of(tensor)
        return self._calls.get(gpu) or self._calls.setdefault(gpu, self._prepare(gpu))

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} for {self.schedule.target}, {self.schedule.match}>"

    def _prepare(self, place: int | None) -> HostCall | GpuCall:
        if place is not None:
            if not self._cubins:
                raise InputError(
                    "the tensors are on a GPU, and this kernel is for a CPU; move them, or tune for the GPU"
                )
            gpu = visible_gpus()[place]
            return GpuCall(self.workload, self._for_gpu(gpu).binary, gpu)
        if self._libraries and not (self._cubins and missing_features(self._for_cpu().binary.entrypoint)):
            return HostCall(self.workload, self._for_cpu().binary)
        ordinal = self._first_gpu()[0].ordinal
        return self._calls.get(ordinal) or self._calls.setdefault(ordinal, self._prepare(ordinal))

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
