"""Tensors in the stand-in's memory: one that speaks only DLPack, and CuPy's as far as a loaded kernel looks."""

import copy
import ctypes
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from tests.gpu.stand_in.driver import DRIVER
from tests.gpu.stand_in.streams import current_gpu

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    def __init__(self, values, gpu=0, offset_bytes=0, managed=False):
        self.memory = _Memory(values.nbytes + offset_bytes)
        room = DRIVER.memory[self.memory.ptr][offset_bytes:][: values.nbytes]
        self.array, self.gpu, self.streams = room.view(values.dtype).reshape(values.shape), gpu, []
        self.array[...], self._kind = values, 13 if managed else 2

    def __dlpack_device__(self):
        return self._kind, self.gpu

    def __dlpack__(self, stream=None, max_version=None):
        """numpy's own capsule, with the device changed."""
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        address = _pointer(capsule, b"dltensor_versioned") + 32 if max_version else _pointer(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(address + 8)[:] = self.__dlpack_device__()
        return capsule


class OldTensor(Tensor):
    """It is from before DLPack 1."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream)


class _Memory:
    """A block of CuPy's pool. Once it is dropped, only work that is already on the allocating stream may use it."""

    def __init__(self, size_bytes):
        self.ptr = DRIVER.allocate(size_bytes).ctypes.data
        weakref.finalize(self, _release, self.ptr, _current.stream).atexit = False


def _release(address, stream):
    if DRIVER.capture is None:
        DRIVER.submit(stream, lambda: DRIVER.cuMemFree(address))
    else:  # The pool knows nothing of the graph.
        DRIVER.cuMemFree(address)


class CupyArray(Tensor):
    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype)
    flags = property(lambda self: self.array.flags)
    strides = property(lambda self: self.array.strides)
    itemsize = property(lambda self: self.array.itemsize)

    def __getitem__(self, index):
        view = copy.copy(self)
        view.array = self.array[index]
        return view

    def __dlpack__(self, **options):
        assert self.gpu == current_gpu(), "CuPy would order the export after another device's stream"
        return super().__dlpack__(**options)

    def transpose(self, order):
        view = copy.copy(self)
        view.array = self.array.transpose(order)
        return view

    def copy(self, order):
        return CupyArray(self.array.copy(order), current_gpu())


class _Current(threading.local):
    stream = 0


_current = _Current()


def use_cupy_stream(stream):
    _current.stream = stream


def install_cupy():
    sys.modules["cupy"] = SimpleNamespace(
        ndarray=CupyArray,
        empty=lambda shape, dtype: CupyArray(np.full(shape, np.nan, dtype), current_gpu()),
        cuda=SimpleNamespace(alloc=_Memory, get_current_stream=lambda: SimpleNamespace(ptr=_current.stream)),
    )
