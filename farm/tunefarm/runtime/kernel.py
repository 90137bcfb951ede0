"""A loaded kernel, as users call it."""

import ctypes
import struct
import sys
import threading
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Argument, Array, Workload
from tunefarm.runtime.library import Library, aligned_bytes

_first_byte: Any = ctypes.c_char.from_buffer


class Kernel:
    """Call it as `kernel(a, b)` or `kernel(a, b, out=c)`, with numpy arrays or any DLPack tensors on the CPU.

    A bias and then a residual follow `b` if the epilogue has them. Several threads may call one kernel at once.
    """

    def __init__(self, workload: Workload, binary: Binary, schedule: ScheduleInfo) -> None:
        self.workload, self.schedule = workload, schedule
        *self._inputs, self._output = map(_Parameter, workload.arguments)
        self._library, self._workspace = Library(binary), _Workspace(binary.entrypoint.workspace_bytes)
        self._pack = struct.Struct("P" * len(workload.arguments)).pack

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """The output: `out` if it is given, else a new tensor of the first input's kind."""
        if len(inputs) != len(self._inputs):
            names = ", ".join(parameter.name for parameter in self._inputs)
            raise InputError(f"the kernel takes {names} and an optional out=, but got {len(inputs)} inputs")
        output, alive, addresses = self._output, [], []
        result, start = output.locate(np.empty(output.shape, output.dtype) if out is None else out)
        for parameter, value in zip(self._inputs, inputs, strict=False):
            array, address = parameter.locate(value)
            if -parameter.size_bytes < address - start < output.size_bytes:
                raise InputError("out overlaps an input; pass an array of its own, or leave it out")
            alive.append(array)
            addresses.append(address)
        if status := self._library.function(self._pack(*addresses, start), self._workspace.address):
            raise TunefarmError(f"the kernel returned {status}")
        return _like(inputs[0], result) if out is None else out

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} for {self.schedule.target}, {self.schedule.match}>"


class _Workspace(threading.local):
    def __init__(self, size_bytes: int) -> None:
        self._bytes = aligned_bytes(size_bytes)
        self.address = self._bytes.ctypes.data


class _Parameter:
    def __init__(self, argument: Argument) -> None:
        self.name, self.shape, self.size_bytes = argument.name, argument.shape, argument.size_bytes
        self.dtype, self._written = np.dtype(argument.dtype), argument.role == "out"

    def locate(self, value: Any) -> tuple[Array, int]:
        """The value as a plain array, which for an input may be a copy, and its address."""
        try:
            array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"{self.name} must be a numpy array or a DLPack tensor on the CPU ({error})") from None
        if array.shape != self.shape or array.dtype != self.dtype:
            raise InputError(
                f"{self.name} is {array.dtype} {list(array.shape)}, but the kernel takes {self.dtype} "
                f"{list(self.shape)}; convert it, or load the kernel for that workload"
            )
        flags = array.flags
        if flags.carray:
            return array, ctypes.addressof(_first_byte(array))  # Several times faster than array.ctypes.data.
        if self._written:
            raise InputError("out must be contiguous, aligned and writable; pass such an array, or leave it out")
        array = array if flags.c_contiguous and flags.aligned else array.copy()
        return array, array.ctypes.data


def _like(example: object, result: Array) -> Any:
    if isinstance(example, np.ndarray):
        return result
    framework = sys.modules.get(type(example).__module__.partition(".")[0])
    return framework.from_dlpack(result) if framework and hasattr(framework, "from_dlpack") else result
