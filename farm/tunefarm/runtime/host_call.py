"""Calls a CPU kernel on a user's arrays."""

import contextlib
import ctypes
import math
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Argument, Array, Workload
from tunefarm.runtime import torch_tensors
from tunefarm.runtime.library import Library, aligned_bytes, guard_forks, packed_sizes
from tunefarm.runtime.loader import Call
from tunefarm.runtime.signature import Packed, Signature, check_owner, packed_for
from tunefarm.runtime.sizing import sizing_for
from tunefarm.runtime.torch_tensors import DirectTensors

_first_byte: Any = ctypes.c_char.from_buffer


class HostCall(Call):
    def __init__(self, workload: Workload, binary: Binary) -> None:
        self._signature, self._parameters = Signature(workload), list(map(HostParameter, workload.arguments))
        if workload.custom:
            self._parameters = list(map(_AlignedParameter, workload.arguments, binary.entrypoint.alignments))
        self._sizing = sizing_for(workload, binary.entrypoint.dispatch)
        self.library, self._workspace = Library(binary), _Workspace(binary.entrypoint.workspace_bytes)
        self.threaded, self.workspace_bytes = workload.threads > 1, binary.entrypoint.workspace_bytes
        self._pointers = struct.Struct("P" * len(workload.arguments)).pack
        self._scalars = np.array(self._signature.scalars, np.uint64)
        self._addresses = [self._scalars.ctypes.data + 8 * place for place in range(len(self._scalars))]

    def pack(self, value: Any, out: Packed | None = None) -> Packed:
        if out is not None:
            check_owner(out, self)
        constant = self._parameters[self._signature.constant or 0].in_pack_order(value)
        memory = self.library.pack(constant, cast(Array, out.memory) if out else None)
        return out or Packed(self, memory.ctypes.data, memory)

    def call(self, inputs: Sequence[Any], out: Any, _: int | None) -> Any:
        signature, parameters, addresses, alive = self._signature, self._parameters, self._addresses.copy(), []
        shapes, sizes = signature.shapes, None
        if self._sizing:
            given = [*inputs, *(() if out is None else signature.listed(out))]
            read, sizes, shapes = self._sizing.read_in_place(shaped := list(map(with_shape, given)))
            inputs = inputs if read is shaped else read[: len(inputs)]
        for place, value in zip(signature.inputs, inputs, strict=True):
            if place == signature.constant:
                addresses[place] = (held := packed_for(self, value)).address
            else:
                held, addresses[place] = parameters[place].locate(value)
            alive.append(held)
        if out is None:
            example = example_in(inputs)
            outs: Sequence[Any] = [parameters[one].empty_like(example, shapes[one]) for one in signature.outputs]
        else:
            outs = signature.listed(out)
        for place, value in zip(signature.outputs, outs, strict=True):
            held, addresses[place] = parameters[place].locate(value)
            alive.append(held)
        if out is not None or signature.updated:  # A new output overlaps nothing.
            signature.check_apart(addresses, shapes if sizes else ())
        if self.threaded:
            guard_forks()
        function, pointers, workspace = self.library.function, self._pointers(*addresses), self._workspace.address
        if status := function(pointers, workspace, packed_sizes(sizes)) if sizes else function(pointers, workspace):
            raise TunefarmError(f"the kernel returned {status}")
        if out is not None or signature.updated:
            signature.note_written(inputs, outs)
        if out is None and len(outs) == 1:
            return like(example, outs[0])
        return signature.result(inputs, outs if out is not None else [like(example, one) for one in outs])


class _Workspace(threading.local):
    def __init__(self, size_bytes: int) -> None:
        self._bytes = aligned_bytes(size_bytes)
        self.address = self._bytes.ctypes.data


def with_shape(value: Any) -> Any:
    """DLPack does not promise a `shape`."""
    if type(value) is Packed or hasattr(value, "shape"):
        return value
    with contextlib.suppress(AttributeError, BufferError, RuntimeError, TypeError):  # The call names the fault.
        return np.from_dlpack(value)
    return value


def example_in(inputs: Sequence[Any]) -> Any:
    """The input whose kind and device the results take."""
    for value in inputs:
        if type(value) is not Packed:
            return value
    return None


def like(example: object, result: Any) -> Any:
    if type(example) is type(result) or isinstance(example, np.ndarray) or torch_tensors.is_tensor(result):
        return result
    framework = sys.modules.get(type(example).__module__.partition(".")[0])
    return framework.from_dlpack(result) if framework and hasattr(framework, "from_dlpack") else result


class HostParameter:
    def __init__(self, argument: Argument) -> None:
        self._argument, self._shape, self._dtype = argument, argument.shape, argument.dtype.numpy
        self._buffer_dtype = self._dtype if self._dtype.isbuiltin == 1 else None  # Only numpy's own types give buffers.
        self._ranged = bool(argument.ranged_shape)
        self._direct: DirectTensors | None = None

    def empty_like(self, example: Any, shape: tuple[int, ...]) -> Any:
        if type(example) is not np.ndarray and torch_tensors.is_tensor(example):
            return (self._direct or self._for_torch()).empty_like(example, shape)
        return np.empty(shape, self._dtype)

    def locate(self, value: Any) -> tuple[Any, int]:
        """What must stay alive, which for an input may be a copy, and its address."""
        if type(value) is np.ndarray:
            if (
                (self._ranged or value.shape == self._shape)
                and value.dtype is self._buffer_dtype
                and value.flags.carray
            ):
                return value, ctypes.addressof(_first_byte(value))  # Several times faster than its `ctypes`.
        elif (direct := self._direct or (torch_tensors.is_tensor(value) and self._for_torch())) and (
            address := direct.address(value)
        ):
            return value, address
        array = self.array(value)
        return array, array.ctypes.data

    def array(self, value: Any) -> Array:
        """The value as a contiguous and aligned array."""
        array = self._view(value)
        flags = array.flags
        if flags.carray:
            return array
        if self._argument.role != "in":
            raise InputError(f"{self._argument.name} must be contiguous, aligned and writable; pass such an array")
        return array if flags.c_contiguous and flags.aligned else array.copy()

    def in_pack_order(self, value: Any) -> Array:
        return np.require(self._view(value).transpose(self._argument.pack_order), requirements=["C", "A"])

    def _view(self, value: Any) -> Array:
        name = self._argument.name
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise InputError(f"{name} is a masked array, whose mask a kernel would ignore; pass its filled()")
        try:
            if torch_tensors.is_tensor(value):
                return torch_tensors.as_array(value, self._argument)
            array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"{name} must be a numpy array or a DLPack tensor on the CPU ({error})") from None
        if array.shape != self._shape or array.dtype != self._dtype:
            self._argument.check(str(array.dtype), array.shape)
        return array

    def _for_torch(self) -> DirectTensors:
        self._direct = DirectTensors(self._argument)
        return self._direct


class _AlignedParameter(HostParameter):
    """One of a user's kernel, which may load whole vectors from it."""

    def __init__(self, argument: Argument, alignment: int) -> None:
        super().__init__(argument)
        self._alignment = alignment

    def empty_like(self, example: Any, shape: tuple[int, ...]) -> Any:
        if not torch_tensors.is_tensor(example):
            return self._empty()
        spare = self._alignment // self._argument.item_bytes
        flat = super().empty_like(example, (math.prod(shape) + spare,))
        start = -flat.data_ptr() % self._alignment // self._argument.item_bytes
        return flat[start : start + math.prod(shape)].view(shape)

    def locate(self, value: Any) -> tuple[Any, int]:
        held, address = super().locate(value)
        if address % self._alignment == 0:
            return held, address
        if self._argument.role != "in":
            raise InputError(
                f"{self._argument.name} is not aligned to {self._alignment} bytes; pass a slice of a longer array that "
                "starts at such an address"
            )
        (copy := self._empty())[...] = self.array(value)
        return copy, copy.ctypes.data

    def _empty(self) -> Array:
        return aligned_bytes(self._argument.size_bytes, self._alignment).view(self._dtype).reshape(self._shape)
