"""Calls a CUDA kernel on a user's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Argument, Workload
from tunefarm.runtime.cuda import tensors
from tunefarm.runtime.cuda.gpu import Allocation, Gpu, Program
from tunefarm.runtime.host_call import HostParameter, like


class GpuCall:
    def __init__(self, workload: Workload, binary: Binary, gpu: Gpu) -> None:
        self._arguments, self._entrypoint, self._gpu = workload.arguments, binary.entrypoint, gpu
        self._workspaces: dict[int, Allocation] = {}
        with gpu:
            self._program = Program(gpu, binary)

    def on_device(self, inputs: Sequence[Any], out: Any, stream: int | None) -> Any:
        """Queues the kernel and returns without waiting."""
        with tensors.on_device_of(inputs[0]):
            return self._queue(inputs, out, stream)

    def _queue(self, inputs: Sequence[Any], out: Any, stream: int | None) -> Any:
        example, output = inputs[0], self._arguments[-1]
        own_stream, device = tensors.current_stream(example), tuple(example.__dlpack_device__())
        stream = own_stream if stream is None else stream
        if out is None and (out := tensors.empty_like(example, output.shape, output.dtype)) is None:
            raise InputError("only PyTorch's and CuPy's tensors can be made here; pass one for the result as out=")
        given = zip((*inputs, out), self._arguments, self._entrypoint.alignments, strict=True)
        addresses = [tensors.address_of(*one, device, stream) for one in given]
        for argument, address in zip(self._arguments[:-1], addresses, strict=False):
            if -argument.size_bytes < address - addresses[-1] < output.size_bytes:
                raise InputError("out overlaps an input; pass a tensor of its own, or leave it out")
        scratch = Argument("workspace", "float32", (self._entrypoint.workspace_bytes // 4,))
        # The framework reuses a freed tensor only for later work on its own stream, so the workspace may go at once.
        borrowed = (
            tensors.empty_like(example, scratch.shape, scratch.dtype)
            if scratch.size_bytes and stream == own_stream
            else None
        )
        with self._gpu:
            if borrowed is not None:
                addresses.append(tensors.address_of(borrowed, scratch, 16, device, stream))
            elif scratch.size_bytes:
                if stream not in self._workspaces:
                    self._workspaces[stream] = Allocation(self._gpu, scratch.size_bytes)
                addresses.append(self._workspaces[stream].address)
            self._program.launch(addresses, stream)
        return out

    def from_host(self, inputs: Sequence[Any], out: Any, _: int | None) -> Any:
        """Copies the inputs to the GPU and the result back."""
        output = self._arguments[-1]
        values = (*inputs, np.empty(output.shape, output.dtype) if out is None else out)
        arrays = [
            HostParameter(argument).locate(value)[0] for argument, value in zip(self._arguments, values, strict=True)
        ]
        with self._gpu:
            sizes = [*(array.nbytes for array in arrays), self._entrypoint.workspace_bytes]
            allocations = [Allocation(self._gpu, size_bytes) for size_bytes in sizes]
            for allocation, array in zip(allocations, arrays[:-1], strict=False):
                allocation.upload(array)
            self._program.launch([allocation.address for allocation in allocations], 0)
            allocations[-2].download(arrays[-1])
        return like(inputs[0], arrays[-1]) if out is None else out
