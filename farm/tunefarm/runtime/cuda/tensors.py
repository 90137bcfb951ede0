"""Other frameworks' GPU tensors: where their data lies, which stream their user is on, and how to make one."""

import contextlib
import ctypes
import math
import sys
from dataclasses import replace
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Argument
from tunefarm.runtime import torch_tensors

_LEGACY_STREAM = 1  # DLPack's number for the default stream, which CUDA also knows as 0.
_ON_GPU = (2, 13)  # DLPack's device types for CUDA memory and for managed memory.
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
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


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(value: Any, argument: Argument, alignment: int, device: tuple[int, int], stream: int) -> int:
    """The tensor's own memory, made ready for use on the stream. It is never copied."""
    name = argument.name
    if torch_tensors.is_tensor(value):
        value = torch_tensors.resolved(value, argument, copy=False)
    try:
        if tuple(value.__dlpack_device__()) != device:
            raise InputError(f"{name} is not on the same GPU as the first input; move it there")
        capsule = value.__dlpack__(stream=stream or _LEGACY_STREAM)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{name} must be a DLPack tensor on a GPU, as the first input is ({error})") from None
    tensor = _open_capsule(capsule, b"dltensor").contents
    shape, dtype = tuple(tensor.shape[: tensor.ndim]), f"{_TYPE_CODES.get(tensor.code, 'unknown')}{tensor.bits}"
    argument.check(dtype, shape)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else ()
    if any(shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides)):
        raise InputError(f"{name} is not contiguous; make it so, or tune an einsum with its layout")
    address: int = tensor.data + tensor.byte_offset
    if address % alignment:
        raise InputError(f"{name} is not aligned to {alignment} bytes, as a slice may not be; pass a copy")
    return address


def gpu_of(value: Any) -> int | None:
    """The number of the GPU on which a tensor lies, if it lies on one."""
    if getattr(value, "is_cpu", False) is True or not hasattr(value, "__dlpack_device__"):
        return None
    if torch_tensors.is_tensor(value) and not value.is_cuda:
        return None
    kind, number = value.__dlpack_device__()
    return int(number) if kind in _ON_GPU else None


def in_pack_order(value: Any, argument: Argument) -> tuple[Any, Argument]:
    order = argument.pack_order or ()
    if torch_tensors.is_tensor(value):
        value = torch_tensors.resolved(value, argument)
    if order == tuple(sorted(order)) and not hasattr(value, "contiguous"):
        return value, argument
    if not _framework(value):
        raise InputError(f"only PyTorch's and CuPy's tensors can be transposed here; pack {argument.name} from numpy")
    argument.check(argument.dtype, tuple(value.shape))
    turned = value.permute(order).contiguous() if _framework(value) == "torch" else value.transpose(order).copy("C")
    return turned, replace(argument, shape=tuple(turned.shape))


def _framework(value: object) -> str:
    roots = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((root for root in roots if root in ("torch", "cupy")), "")


def on_device_of(example: Any) -> contextlib.AbstractContextManager[object]:
    """Both frameworks export and allocate only on their current device."""
    if _framework(example) == "torch":
        return sys.modules["torch"].cuda.device(example.device)  # type: ignore[no-any-return]
    return example.device if _framework(example) == "cupy" else contextlib.nullcontext()


def current_stream(example: Any) -> int:
    if _framework(example) == "torch":
        return int(sys.modules["torch"].cuda.current_stream(example.device).cuda_stream)
    if _framework(example) == "cupy":
        return int(sys.modules["cupy"].cuda.get_current_stream(example.device.id).ptr)
    return 0


def empty_like(example: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """A tensor from the example's own allocator, which knows of streams and graphs. None for an unknown framework."""
    if _framework(example) == "torch":
        return sys.modules["torch"].empty(shape, dtype=getattr(sys.modules["torch"], dtype), device=example.device)
    if _framework(example) == "cupy":
        return sys.modules["cupy"].empty(shape, dtype)
    return None
