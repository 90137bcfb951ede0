"""Finds a GPU tensor's memory through DLPack, in version 1 or the older form."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Argument
from tunefarm.runtime import torch_tensors
from tunefarm.runtime.cuda.driver import LEGACY_STREAM
from tunefarm.runtime.cuda.tensors import check_gpu, check_memory

_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _COPIED = 1, 2
_NO_STREAM = -1
_VERSIONED = b"dltensor_versioned"


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(value: Any, argument: Argument, alignment: int, gpu: int, stream: int, held: list[object]) -> int:
    """The tensor's own memory, made ready for use on the stream. It stays valid for as long as `held` lives."""
    name = argument.name
    if torch_tensors.is_tensor(value):
        value = torch_tensors.resolved(value, argument, copy=False)
    try:
        if hasattr(value, "__dlpack__"):
            check_gpu(value, name, gpu)
        held.append(capsule := _export(value, stream or LEGACY_STREAM))
        tensor, flags = _open(capsule)
    except InputError:
        raise
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} must be a DLPack tensor on a GPU, as the first input is ({error})") from None
    if flags & (_READ_ONLY | _COPIED) and argument.role != "in":
        raise InputError(f"{name} is read-only, or is exported as a copy; pass a tensor that may be written")
    shape, dtype = tuple(tensor.shape[: tensor.ndim]), f"{_TYPE_CODES.get(tensor.code, 'unknown')}{tensor.bits}"
    argument.check(dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}", shape)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else ()
    contiguous = all(shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides))
    address: int = tensor.data and tensor.data + tensor.byte_offset
    check_memory(name, address, alignment, contiguous)
    return address


def with_shape(value: Any) -> Any:
    """Something with the tensor's `shape`, which DLPack does not promise that the tensor itself has."""
    if hasattr(value, "shape") or not hasattr(value, "__dlpack__"):
        return value
    try:
        tensor = _open(_capsule := _export(value, _NO_STREAM))[0]
    except (BufferError, RuntimeError, TypeError, ValueError):
        return value
    return SimpleNamespace(shape=tuple(tensor.shape[: tensor.ndim]))


def _export(value: Any, stream: int) -> object:
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # A producer from before version 1 knows no such keyword.
        return value.__dlpack__(stream=stream)


def _open(capsule: object) -> tuple[DLTensor, int]:
    """The tensor and its flags. The capsule is not marked as used, so it stays their owner."""
    if _capsule_name(capsule) != _VERSIONED:
        return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    managed = DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, _VERSIONED))
    if managed.major != 1:
        raise BufferError(f"it gave DLPack {managed.major}, and only 1 is known here")
    return managed.dl_tensor, managed.flags
