"""Keeps each weight's packed copies for as long as the weight is the same.

A version counter misses writes through `.data`, through another tensor on the same storage, and in inference mode, so
the weight's own bytes are compared too. Marking its storage copy-on-write would show every write, but PyTorch aborts if
that races with a write, and cannot grow such a storage.
"""

import ctypes
import threading
import weakref
from dataclasses import dataclass, field

import numpy as np
import torch

from tunefarm.pytorch.sizes import span_of
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.signature import Packed

_SAMPLES = 256
_MAX_WHOLE_BYTES = 256 << 10
_OWN_USES = 2
"""A storage is used by its tensor, and by the Python object through which it is asked."""


@dataclass
class _Copies:
    version: int
    watched: "_Snapshot"
    by_kernel: dict[Kernel, Packed] = field(default_factory=dict)


class PackedWeights:
    def __init__(self) -> None:
        self._storages: dict[int, tuple[object, dict[object, _Copies]]] = {}
        self._packing = threading.Lock()

    def packed(self, kernel: Kernel, weight: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Packed:
        """The weight as it is now, converted, reshaped and packed."""
        views, version = self._views_of(storage := weight.untyped_storage()), _version(weight)
        view = weight.data_ptr(), weight.stride(), weight.shape, weight.dtype
        whole = version < 0 or _is_easily_written(weight, storage)
        known = views.get(view)
        unchanged = known and known.version == version and known.watched.matches(weight, whole)
        if known and unchanged and (packed := known.by_kernel.get(kernel)):
            return packed
        with self._packing:
            if not (known and unchanged):
                known = views[view] = _Copies(version, _Snapshot(weight, whole))
            # From a copy, since PyTorch will not resize a storage that numpy has seen.
            known.by_kernel[kernel] = packed = kernel.pack(weight.to(dtype, copy=True).reshape(shape))
            return packed

    def forget(self, weight: torch.Tensor) -> None:
        if self._storages and torch._C._has_storage(weight):
            self._storages.pop(id(weight.untyped_storage()), None)

    def _views_of(self, storage: torch.UntypedStorage) -> dict[object, _Copies]:
        number, storages = id(storage), self._storages
        if (known := storages.get(number)) is None:
            known = storages[number] = weakref.ref(storage, lambda _: storages.pop(number, None)), {}
        return known[1]


def _is_easily_written(weight: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """Whether another tensor, such as a flat buffer, is on its storage, or comparing it whole costs little.

    A checkpoint's weights often share one mapped file, which is no sign that anything writes to it.
    """
    if weight.is_cpu and (weight.nbytes <= _MAX_WHOLE_BYTES or not isinstance(weight, torch.nn.Parameter)):
        return True
    return bool(storage.resizable()) and torch._C._storage_Use_Count(storage._cdata) > _OWN_USES


class _Snapshot:
    """All of a weight's elements, or some. A GPU's are not sampled, since reading them makes the host wait."""

    def __init__(self, weight: torch.Tensor, whole: bool) -> None:
        span = span_of(weight.shape, weight.stride())
        size_bytes = span * weight.itemsize if weight.is_cpu else 0
        raw = memoryview((ctypes.c_char * size_bytes).from_address(weight.data_ptr()))
        memory = np.frombuffer(raw, f"u{weight.itemsize}")
        self._watched = memory if whole else memory[:: span // _SAMPLES | 1]  # An odd step varies the column.
        self._whole, self._saved = whole, bytearray(self._watched.tobytes())
        self._on_device = _bits(weight).clone() if whole and not weight.is_cpu else None

    def matches(self, weight: torch.Tensor, whole: bool) -> bool:
        """The weight must still lie where it did. A sample cannot answer for the whole."""
        if self._on_device is not None:
            return torch.equal(self._on_device, _bits(weight))
        if self._whole:
            return bool(self._saved == self._watched.data)
        return not whole and self._saved == self._watched.tobytes()


def _bits(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().view(getattr(torch, f"int{8 * weight.itemsize}"))


def _version(weight: torch.Tensor) -> int:
    try:
        return weight._version
    except RuntimeError:  # A tensor that was made in inference mode has no counter.
        return -1
