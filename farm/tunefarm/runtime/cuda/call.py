"""Calls a CUDA kernel on tensors that lie on its GPU. Calls share nothing that they write, so threads may overlap."""

import operator
from collections.abc import Sequence
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Workload
from tunefarm.runtime import torch_tensors
from tunefarm.runtime.cuda.cupy_framework import CupyFramework, is_cupy_array
from tunefarm.runtime.cuda.dlpack import with_shape
from tunefarm.runtime.cuda.driver import driver, is_capturing
from tunefarm.runtime.cuda.framework import Framework
from tunefarm.runtime.cuda.gpu import Gpu
from tunefarm.runtime.cuda.launcher import launcher_for
from tunefarm.runtime.cuda.tensors import gpu_of
from tunefarm.runtime.cuda.torch_call import TorchCall
from tunefarm.runtime.cuda.torch_framework import TorchFramework
from tunefarm.runtime.host_call import HostParameter, example_in
from tunefarm.runtime.kv_cache import Shape
from tunefarm.runtime.loader import Call
from tunefarm.runtime.signature import Packed, Signature, check_owner
from tunefarm.runtime.sizing import sizing_for


class GpuCall(Call):
    def __init__(self, workload: Workload, binary: Binary, gpu: Gpu) -> None:
        self.signature, self.entrypoint, self.gpu = Signature(workload), binary.entrypoint, gpu
        self.launcher = launcher_for(gpu, binary, tuple(workload.arguments))
        self._constant = workload.arguments[workload.constant_place or 0]
        self._packed_bytes = binary.entrypoint.packing.packed_bytes if binary.entrypoint.packing else 0
        self._frameworks: dict[type, Framework] = {}
        self._sizing = sizing_for(workload, binary.entrypoint.dispatch)

    def sizes_of(self, tensors: Sequence[Any]) -> tuple[list[int], list[Shape]]:
        """The sizes that the kernel takes at run time, if any, and the arguments' shapes."""
        return self._sizing.read(list(map(with_shape, tensors))) if self._sizing else ([], self.signature.shapes)

    def call(self, inputs: Sequence[Any], out: Any, stream: int | None) -> Any:
        """Queues the kernel, and returns without waiting."""
        signature = self.signature
        outs = () if out is None else signature.listed(out)
        sized: tuple[list[int], list[Shape]] = [], signature.shapes
        if self._sizing:
            read, sizes, shapes = self._sizing.read_in_place(shaped := list(map(with_shape, (*inputs, *outs))))
            inputs, sized = inputs if read is shaped else read[: len(inputs)], (sizes, shapes)
        with self.gpu:
            framework = self._framework_of(example_in(inputs or outs))
            if out is None:
                outs = [framework.new_output(place, sized[1][place]) for place in signature.outputs]
            current = framework.current_stream()
            if stream is None or (stream := _handle(stream)) == current:
                self._queue(framework, (*inputs, *outs), *sized, current, named=False)
            else:
                with framework.switched_to(stream):
                    self._queue(framework, (*inputs, *outs), *sized, stream, named=True)
        signature.note_written(inputs, () if out is None else outs)
        return signature.result(inputs, outs)

    def pack(self, value: Any, out: Packed | None = None) -> Packed:
        """Unless a graph is being captured it waits until it is done, so the copy may then be used on any stream."""
        if out is not None:
            check_owner(out, self)
        with self.gpu:
            framework, held = self._framework_of(value), list[object]()
            stream, packed = framework.current_stream(), out or Packed(self, *framework.allocate(self._packed_bytes))
            self._queue_packing(framework, value, packed.address, stream, held)
            if not is_capturing(stream):
                driver().call("cuStreamSynchronize", stream)
        return packed

    def _queue(
        self,
        framework: Framework,
        tensors: Sequence[Any],
        sizes: list[int],
        shapes: list[Shape],
        stream: int,
        named: bool,
    ) -> None:
        """A caller who has named another stream answers for the tensors' lifetimes, and may destroy it first."""
        signature, addresses, held = self.signature, self.signature.scalars.copy(), list[object]()
        for place, value in zip(signature.given, tensors, strict=True):
            if place != signature.constant:
                addresses[place] = framework.address(place, value, stream, held)
            elif type(value) is Packed:
                check_owner(value, self)
                if not (named or stream in value.streams):
                    framework.note_use(value, stream)
                    value.streams.add(stream)
                addresses[place] = value.address
            else:
                addresses[place] = framework.scratch(self._packed_bytes, stream, held)
                self._queue_packing(framework, value, addresses[place], stream, held)
        signature.check_apart(addresses, shapes if sizes else ())
        addresses += sizes
        if size_bytes := self.entrypoint.workspace_at(sizes):
            addresses.append(framework.scratch(size_bytes, stream, held))
        self.launcher.launch(addresses, stream)

    def _queue_packing(self, framework: Framework, value: Any, packed: int, stream: int, held: list[object]) -> None:
        if gpu_of(value) is None:
            array = HostParameter(self._constant).in_pack_order(value)
            source = framework.scratch(array.nbytes, stream, held)
            if is_capturing(stream):
                raise InputError(f"{self._constant.name} is on the host; pack it before the graph is captured")
            driver().call("cuMemcpyHtoDAsync", source, array.ctypes.data, array.nbytes, stream)
            self.launcher.queue_packing(source, packed, stream)
            driver().call("cuStreamSynchronize", stream)  # The array may be pinned, and then is read only now.
            return
        with framework.in_pack_order(self._constant, value, stream) as source:
            self.launcher.queue_packing(source, packed, stream)

    def _framework_of(self, example: Any) -> Framework:
        given = self.gpu, self.signature.arguments, self.entrypoint.alignments
        if gpu_of(example) is None:
            return Framework(*given)
        if type(example) not in self._frameworks:
            if torch_tensors.is_tensor(example):
                self._frameworks[type(example)] = TorchFramework(*given, example.device)
                usual = TorchCall(self, self.signature, self.entrypoint, self.launcher, self._sizing)
                self.shortcut = self.shortcut or usual.attempt
            else:
                self._frameworks[type(example)] = (CupyFramework if is_cupy_array(example) else Framework)(*given)
        return self._frameworks[type(example)]


def _handle(stream: Any) -> int:
    if not hasattr(stream, "__index__") or not 0 <= operator.index(stream) < 1 << 64:
        raise InputError(f"stream is {stream!r}; give a handle, such as PyTorch's .cuda_stream or CuPy's .ptr")
    return operator.index(stream)
