"""Tensors in the stand-in's memory, dressed as PyTorch's or CuPy's as far as a loaded kernel looks."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np

from tests.gpu.stand_in.driver import DRIVER

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    def __init__(self, values, gpu=0, offset_bytes=0):
        room = DRIVER.allocate(values.nbytes + offset_bytes)[offset_bytes:][: values.nbytes]
        self.array, self.device, self.streams = room.view(values.dtype).reshape(values.shape), _Device(gpu), []
        self.array[...] = values

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, stream=None):
        """numpy's own capsule, with the device changed."""
        if self.device.id != _Device.current:
            raise BufferError("a tensor is exported only on the current device")
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)[:] = self.__dlpack_device__()
        return capsule


class _Device:
    current = 0

    def __init__(self, number):
        self.id = number

    def __enter__(self):
        _Device.current = self.id

    def __exit__(self, *_):
        _Device.current = 0


def dressed_as(name, stream):
    kind = type("Tensor", (Tensor,), {"__module__": name})
    sys.modules[name] = SimpleNamespace(
        float16="float16",
        float32="float32",
        empty=lambda shape, dtype, device=None: kind(
            np.full(shape, np.nan, dtype), device.id if device else _Device.current
        ),
        cuda=SimpleNamespace(
            device=lambda device: device,
            current_stream=lambda device: SimpleNamespace(cuda_stream=stream),
            get_current_stream=lambda number: SimpleNamespace(ptr=stream),
        ),
    )
    return kind
