"""PyTorch's tensors on a GPU. Their pointers and stream are read directly, and all memory is from its allocator."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Argument
from tunefarm.runtime import torch_tensors
from tunefarm.runtime.cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM
from tunefarm.runtime.cuda.framework import Framework
from tunefarm.runtime.cuda.gpu import Gpu
from tunefarm.runtime.cuda.tensors import check_gpu, check_memory
from tunefarm.runtime.signature import Packed


class TorchFramework(Framework):
    def __init__(self, gpu: Gpu, arguments: Sequence[Argument], alignments: Sequence[int], device: Any) -> None:
        super().__init__(gpu, arguments, alignments)
        self._torch = torch = sys.modules["torch"]
        if torch.version.hip:
            raise InputError("this PyTorch is built for ROCm, and the kernel for CUDA; use a CUDA build")
        self._device, self._raw_stream = device, torch._C._cuda_getCurrentRawStream
        self._direct = [torch_tensors.DirectTensors(one, gpu.ordinal).address for one in arguments]

    def current_stream(self) -> int:
        return self._raw_stream(self._gpu.ordinal)  # type: ignore[no-any-return]

    def switched_to(self, stream: int) -> contextlib.AbstractContextManager[object]:
        """The stream waits for the current one and takes its place, so that the allocator ties scratch memory to it."""
        cuda, ordinal = self._torch.cuda, self._gpu.ordinal
        if stream == PER_THREAD_STREAM:
            raise InputError("PyTorch cannot work on the per-thread default stream; give another stream")
        other = cuda.ExternalStream(stream, ordinal) if stream > LEGACY_STREAM else cuda.default_stream(ordinal)
        other.wait_stream(cuda.current_stream(ordinal))
        return cuda.stream(other)  # type: ignore[no-any-return]

    def address(self, place: int, value: Any, stream: int, held: list[object]) -> int:
        if (address := self._direct[place](value)) and not address % self._alignments[place]:
            return address
        if not torch_tensors.is_tensor(value):
            return super().address(place, value, stream, held)
        argument = self._arguments[place]
        tensor = self._checked(argument, value, copy=False)
        check_memory(argument.name, tensor.data_ptr(), self._alignments[place], tensor.is_contiguous())
        return int(tensor.data_ptr())

    @contextlib.contextmanager
    def in_pack_order(self, constant: Argument, value: Any, stream: int) -> Iterator[int]:
        if not torch_tensors.is_tensor(value):
            with super().in_pack_order(constant, value, stream) as address:
                yield address
            return
        turned = self._checked(constant, value, copy=True).permute(constant.pack_order).contiguous()
        yield turned.data_ptr()

    def new_output(self, place: int, shape: tuple[int, ...]) -> Any:
        return self._torch.empty(shape, dtype=getattr(self._torch, self._arguments[place].dtype), device=self._device)

    def scratch(self, size_bytes: int, stream: int, held: list[object]) -> int:
        torch = self._torch
        held.append(memory := torch.empty(size_bytes, dtype=torch.uint8, device=self._device))
        if type(memory) is not torch.Tensor or torch._C._are_functorch_transforms_active():
            torch_tensors.check_plain(memory, "a new tensor")
        return memory.data_ptr()  # type: ignore[no-any-return]

    def allocate(self, size_bytes: int) -> tuple[int, object]:
        held: list[object] = []
        with self._torch.inference_mode(False):  # It may be used outside inference mode too.
            return self.scratch(size_bytes, self.current_stream(), held), held[0]

    def note_use(self, packed: Packed, stream: int) -> None:
        """Keeps the allocator from reusing a dropped constant while this stream still reads it."""
        if isinstance(memory := packed.memory, self._torch.Tensor):
            memory.record_stream(self._torch.cuda.current_stream(self._gpu.ordinal))

    def _checked(self, argument: Argument, value: Any, copy: bool) -> Any:
        tensor = torch_tensors.resolved(value, argument, copy)
        check_gpu(tensor, argument.name, self._gpu.ordinal)
        argument.check(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        check_memory(argument.name, tensor.untyped_storage().data_ptr(), 1, contiguous=True)
        return tensor
