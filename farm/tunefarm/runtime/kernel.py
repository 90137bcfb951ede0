"""A loaded kernel, as users call it. It picks among its binaries by where the tensors lie."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tunefarm.core.backends import BACKENDS, Backend
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.workload import Workload
from tunefarm.runtime.cuda.tensors import gpu_of
from tunefarm.runtime.host_call import HostCall, example_in
from tunefarm.runtime.loader import Call, Loader, Shortcut, Variant
from tunefarm.runtime.quantized import joined_weights
from tunefarm.runtime.signature import Packed, Signature


class Kernel:
    """Call it as `kernel(a, b)` or `kernel(a, b, out=c)`, with numpy arrays or any DLPack tensors.

    The inputs are those of `workload.arguments`, in order. Several threads may call one kernel at once.
    """

    def __init__(self, workload: Workload, variants: Sequence[Variant]) -> None:
        self.workload, self._names = workload, [workload.arguments[place].name for place in Signature(workload).inputs]
        self._loaders: dict[Backend, Loader] = {}
        for backend in BACKENDS.values():
            if own := [variant for variant in variants if variant.binary.entrypoint.backend is backend]:
                self._loaders[backend] = backend.part("loader")(workload, own)
        self._calls: dict[int | None, Call] = {}
        self._shortcuts: list[Shortcut] = []
        backend, variant = self._first_to_run(reversed(self._loaders), None)
        self.schedule = variant.schedule
        if not backend.accelerator:  # A library that cannot be loaded says so now.
            self._calls[None] = self._load(None)

    def __call__(self, *inputs: Any, out: Any = None, stream: int | None = None) -> Any:
        """The output: `out` if it is given, else a new tensor of the first input's kind.

        For tensors on a GPU it only queues the work: on `stream`, or else on their framework's current one.
        With `stream`, the caller must keep the tensors alive until the work is done.
        """
        if len(inputs) != len(self._names):
            names = ", ".join(self._names)
            raise InputError(f"the kernel takes {names} and an optional out=, but got {len(inputs)} inputs")
        for shortcut in self._shortcuts:
            if (result := shortcut(inputs, out, stream)) is not None:
                return result
        call = self._call_for(example_in(inputs or [out]))
        result = call.call(inputs, out, stream)
        if call.shortcut and call.shortcut not in self._shortcuts:
            self._shortcuts.append(call.shortcut)
        return result

    def pack(self, constant: Any, scales: Any = None, zeros: Any = None, *, out: Packed | None = None) -> Packed:
        """A copy of the workload's constant in the layout that this kernel likes, to pass in its place.

        Integer weights are `q`, `[K, N]`, with `scales` and `zeros`, `[K / group, N]`. Each is (q - zero) × scale.
        With `out`, an earlier copy is overwritten where it lies, so a captured CUDA graph reads the new values.
        """
        if self.workload.constant_place is None:
            raise InputError(f"{self.workload} has no constant to pack; tune it with constant='b'")
        if not isinstance(out, Packed | None):
            raise InputError(f"out is a {type(out).__name__}; give what an earlier pack returned")
        call = self._call_for(constant)
        if scales is not None or zeros is not None:
            constant = joined_weights(self.workload, constant, scales, zeros)
        return call.pack(constant, out)

    def _verified_on(self, gpu: int | None) -> bool:
        """Whether it has a verified binary that runs on that GPU, or with None on the CPU."""
        backends = [backend for backend in self._loaders if backend.accelerator == (gpu is not None)]
        try:
            return bool(self._first_to_run(backends, gpu)[1].schedule.verified)
        except TunefarmError:
            return False

    def _on_host(self) -> HostCall:
        call = self._call_for(np.empty(0))
        assert isinstance(call, HostCall)
        return call

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} for {self.schedule.target}, {self.schedule.match}>"

    def _call_for(self, tensor: Any) -> Call:
        gpu = None if type(tensor) is np.ndarray else gpu_of(tensor)
        return self._calls.get(gpu) or self._calls.setdefault(gpu, self._load(gpu))

    def _load(self, gpu: int | None) -> Call:
        return self._loaders[self._first_to_run(self._loaders, gpu)[0]].load(gpu)

    def _first_to_run(self, backends: Iterable[Backend], gpu: int | None) -> tuple[Backend, Variant]:
        """If none of them can take tensors from there, the last one's reason is raised."""
        refusal = TunefarmError("this kernel has no binary for that device")
        for backend in backends:
            try:
                return backend, self._loaders[backend].choose(gpu)
            except TunefarmError as error:
                refusal = error
        raise refusal
