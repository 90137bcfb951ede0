"""Keeps each weight's packed copies for as long as the weight is the same.

A version counter misses writes through `.data`, through another tensor on the same storage, and in inference mode. So
a storage is also marked copy-on-write, which PyTorch undoes before any write, and some of its bytes are compared.
"""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np
import torch

from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.signature import Packed
from tunefarm.runtime.torch_tensors import address_reader

_SAMPLES, _SAMPLES_IF_EXPOSED = 16, 256
_MAX_WHOLE_BYTES = 256 << 10

_address_of, _is_marked = address_reader(written=False), torch._C._is_cow_tensor  # type: ignore[attr-defined]


class PackedWeights:
    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._packing = threading.Lock()

    def packed(self, kernel: Kernel, weight: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Packed:
        """The weight as it is now, converted, reshaped and packed."""
        storage = self._storages.get(id(weight.untyped_storage()))
        view = _address_of(weight), weight.stride(), weight.shape, weight.dtype
        if storage and (copies := storage.copies_if_unchanged(view, weight)) and (packed := copies.get(kernel)):
            return packed
        with self._packing:
            copies = self._storage_of(weight).copies(view, weight)
            # From a copy, since handing out the weight's own memory would remove the mark.
            copies[kernel] = packed = kernel.pack(weight.to(dtype, copy=True).reshape(shape))
            return packed

    def forget(self, weight: torch.Tensor) -> None:
        if self._storages and torch._C._has_storage(weight):
            self._storages.pop(id(weight.untyped_storage()), None)

    def _storage_of(self, weight: torch.Tensor) -> "_Storage":
        memory, storages = weight.untyped_storage(), self._storages
        if (number := id(memory)) not in storages:
            storages[number] = _Storage(weakref.ref(memory, lambda _: storages.pop(number, None)))
        return storages[number]


class _Storage:
    """The weights that lie in one storage. They share its mark, so a write to any has them all packed again."""

    def __init__(self, reference: object) -> None:
        self._reference, self._marked = reference, False
        self._views: dict[object, tuple[int, _Fingerprint, dict[Kernel, Packed]]] = {}

    def copies_if_unchanged(self, view: object, weight: torch.Tensor) -> dict[Kernel, Packed] | None:
        if (known := self._views.get(view)) is None or (self._marked and not _is_marked(weight)):
            return None
        version, fingerprint, copies = known
        return copies if version == _version(weight) and fingerprint.matches() else None

    def copies(self, view: tuple[Any, ...], weight: torch.Tensor) -> dict[Kernel, Packed]:
        if (copies := self.copies_if_unchanged(view, weight)) is not None:
            return copies
        if view in self._views or (self._marked and not _is_marked(weight)):
            self._views.clear()
            self._marked = False
        # Buffers grow in place, which PyTorch 2.13 cannot do to a marked storage. On a CPU they are compared whole.
        is_parameter = isinstance(weight, torch.nn.Parameter)
        if not self._marked and (is_parameter or not weight.is_cpu):
            self._marked = _mark(weight)
        exposed = not (self._marked and weight.untyped_storage().resizable())  # As it is once numpy has seen it.
        whole = exposed and (not is_parameter or weight.nbytes <= _MAX_WHOLE_BYTES)
        samples = None if whole else _SAMPLES_IF_EXPOSED if exposed else _SAMPLES
        self._views[view] = _version(weight), _Fingerprint(weight, samples), (copies := {})
        return copies


class _Fingerprint:
    """Some of a weight's elements, or with None for `samples` all. A GPU's are not read, which would make it wait."""

    def __init__(self, weight: torch.Tensor, samples: int | None) -> None:
        span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
        size_bytes = span * weight.itemsize if weight.is_cpu else 0
        raw = memoryview((ctypes.c_char * size_bytes).from_address(_address_of(weight)))
        memory = np.frombuffer(raw, f"u{weight.itemsize}")
        self._watched = memory if samples is None else memory[:: span // samples | 1]  # An odd step varies the column.
        self._whole, self._saved = samples is None, bytearray(self._watched.tobytes())

    def matches(self) -> bool:
        """It reads the weight's memory, so the caller must know that the weight still lies there."""
        now: object = self._watched.data if self._whole else self._watched.tobytes()
        return self._saved == now


def _version(weight: torch.Tensor) -> int:
    try:
        return weight._version
    except RuntimeError:  # A tensor that was made in inference mode has no counter.
        return -1


def _mark(weight: torch.Tensor) -> bool:
    """Only memory that PyTorch allocated can be marked. The clone goes at once, so a write never copies anything."""
    try:
        torch._lazy_clone(weight)
    except RuntimeError:
        return False
    memory = weight.untyped_storage()
    reference = weakref.ref(memory)

    def resize_(size_bytes: int) -> Any:
        """Offloading frees a parameter like this, which breaks a marked storage in PyTorch 2.13."""
        storage: Any = reference()
        storage.data_ptr()  # Removes the mark.
        return torch.UntypedStorage.resize_(storage, size_bytes)

    memory.resize_ = resize_  # type: ignore[method-assign, assignment]
    return True
