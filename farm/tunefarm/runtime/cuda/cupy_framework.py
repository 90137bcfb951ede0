"""CuPy's arrays. Its pool reuses a freed block on the stream that allocated it, and knows nothing of graphs."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Argument
from tunefarm.runtime.cuda import dlpack
from tunefarm.runtime.cuda.driver import driver, is_capturing
from tunefarm.runtime.cuda.framework import Framework
from tunefarm.runtime.cuda.gpu import Gpu


def is_cupy_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


class CupyFramework(Framework):
    """CuPy works on the CUDA runtime's current device, which is that of the current context."""

    def __init__(self, gpu: Gpu, arguments: Sequence[Argument], alignments: Sequence[int]) -> None:
        super().__init__(gpu, arguments, alignments)
        self._cupy = sys.modules["cupy"]

    def current_stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    @contextlib.contextmanager
    def in_pack_order(self, constant: Argument, value: Any, stream: int) -> Iterator[int]:
        held: list[object] = []
        if not is_cupy_array(value):
            with super().in_pack_order(constant, value, stream) as address:
                yield address
            return
        constant.check(str(value.dtype), value.shape)
        value = value.transpose(constant.pack_order)
        if copied := not value.flags.c_contiguous:
            if is_capturing(stream):
                raise InputError(f"{constant.name} must be transposed or copied; pack it before the graph is captured")
            value = value.copy("C")
        turned = replace(constant, shape=value.shape)
        yield dlpack.address_of(value, turned, constant.item_bytes, self._gpu.ordinal, stream, held)
        if copied and stream != self.current_stream():  # The copy is about to go back to the current stream's pool.
            driver().call("cuStreamSynchronize", stream)

    def new_output(self, place: int, shape: tuple[int, ...]) -> Any:
        return self._cupy.empty(shape, self._arguments[place].dtype.numpy)

    def scratch(self, size_bytes: int, stream: int, held: list[object]) -> int:
        if stream != self.current_stream() or is_capturing(stream):
            return super().scratch(size_bytes, stream, held)
        address, memory = self.allocate(size_bytes)
        held.append(memory)
        return address

    def allocate(self, size_bytes: int) -> tuple[int, object]:
        memory = self._cupy.cuda.alloc(size_bytes)
        return memory.ptr, memory
