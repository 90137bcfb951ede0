"""Calls a CPU kernel on a user's arrays."""

import ctypes
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Argument, Array, Workload
from tunefarm.runtime.library import Library, aligned_bytes, guard_forks

_first_byte: Any = ctypes.c_char.from_buffer


class HostCall:
    def __init__(self, workload: Workload, binary: Binary) -> None:
        *self._inputs, self._output = map(HostParameter, workload.arguments)
        self._library, self._workspace = Library(binary), _Workspace(binary.entrypoint.workspace_bytes)
        self._threaded = workload.threads > 1
        self._pack = struct.Struct("P" * len(workload.arguments)).pack

    def call(self, inputs: Sequence[Any], out: Any, _: int | None) -> Any:
        output, alive, addresses = self._output, [], []
        result, start = output.locate(np.empty(output.shape, output.dtype) if out is None else out)
        for parameter, value in zip(self._inputs, inputs, strict=False):
            array, address = parameter.locate(value)
            if -parameter.size_bytes < address - start < output.size_bytes:
                raise InputError("out overlaps an input; pass an array of its own, or leave it out")
            alive.append(array)
            addresses.append(address)
        if self._threaded:
            guard_forks()
        if status := self._library.function(self._pack(*addresses, start), self._workspace.address):
            raise TunefarmError(f"the kernel returned {status}")
        return like(inputs[0], result) if out is None else out


class _Workspace(threading.local):
    def __init__(self, size_bytes: int) -> None:
        self._bytes = aligned_bytes(size_bytes)
        self.address = self._bytes.ctypes.data


class HostParameter:
    def __init__(self, argument: Argument) -> None:
        self.name, self.shape, self.size_bytes = argument.name, argument.shape, argument.size_bytes
        self.dtype, self._written, self._check = np.dtype(argument.dtype), argument.role == "out", argument.check

    def locate(self, value: Any) -> tuple[Array, int]:
        """The value as a plain array, which for an input may be a copy, and its address."""
        try:
            array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"{self.name} must be a numpy array or a DLPack tensor on the CPU ({error})") from None
        if array.shape != self.shape or array.dtype != self.dtype:
            self._check(str(array.dtype), array.shape)
        flags = array.flags
        if flags.carray:
            return array, ctypes.addressof(_first_byte(array))  # Several times faster than array.ctypes.data.
        if self._written:
            raise InputError("out must be contiguous, aligned and writable; pass such an array, or leave it out")
        array = array if flags.c_contiguous and flags.aligned else array.copy()
        return array, array.ctypes.data


def like(example: object, result: Array) -> Any:
    if isinstance(example, np.ndarray):
        return result
    framework = sys.modules.get(type(example).__module__.partition(".")[0])
    return framework.from_dlpack(result) if framework and hasattr(framework, "from_dlpack") else result
