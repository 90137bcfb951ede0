"""Keeps each weight's packed copies, and packs them again when the weight changes.

A version counter misses writes through `.data`, through another tensor on the same storage, and in inference mode, so
the weight's own bytes are compared too. Marking its storage copy-on-write would show every write, but PyTorch aborts if
that races with a write, and cannot grow such a storage.
"""

import ctypes
import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tunefarm.core.workload import Array
from tunefarm.pytorch import cuda_graphs
from tunefarm.pytorch.batch_norms import Folding
from tunefarm.pytorch.graph.sizes import span_of
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.signature import Packed

log = logging.getLogger("tunefarm")
_RUNS = _RUN_ELEMENTS = 16
"""A sample's elements lie in a few runs, since each run costs a miss of the cache and of the TLB."""
_MAX_WHOLE_BYTES = 256 << 10
_REVISIONS = itertools.count(1)
_OWN_USES = 2
"""A storage is used by its tensor, and by the Python object through which it is asked."""


class Packing(NamedTuple):
    """How a weight becomes a kernel's constant. Equal ones share a packed copy."""

    kernel: Kernel
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    """How to transpose it, if the kernel knows it by other axes."""
    dtype: torch.dtype
    norm: Hashable = None
    """Which batch norm is folded into it, if one is."""

    def arranged(self, weight: torch.Tensor) -> torch.Tensor:
        workload, constant = self.kernel.workload, weight.reshape(self.shape)
        if self.order is None:
            return constant
        return constant.permute(self.order).reshape(workload.arguments[workload.constant_place or 0].shape).contiguous()


@dataclass
class _Copy:
    packing: Packing
    packed: Packed | None = None
    revision: int = -1
    """The weight's revision that it holds."""
    folded: tuple[list[int], Packed | None, torch.Tensor] | None = None
    """With a batch norm: the revisions of all that went into it, itself, and the convolution's bias."""

    def fill(self, weight: torch.Tensor) -> None:
        kernel, dtype, arranged = self.packing.kernel, self.packing.dtype, self.packing.arranged
        if weight.is_cpu:  # From a copy, since PyTorch will not resize a storage that numpy has seen.
            self.packed = kernel.pack(arranged(weight.to(dtype, copy=True)))
        else:  # In place, since a CUDA graph may hold its address.
            self.packed = kernel.pack(arranged(weight.detach().to(dtype)), out=self.packed)


@dataclass
class _Watched:
    """One view of a storage. It gets a revision that none has had whenever its values may have changed."""

    revision: int = 0
    version: int | None = None
    snapshot: "_Snapshot | None" = None
    copies: dict[Packing, _Copy] = field(default_factory=dict)

    def is_unchanged(self, weight: torch.Tensor, version: int, whole: bool) -> bool:
        snapshot = self.snapshot
        return self.version == version and snapshot is not None and snapshot.matches(weight, whole)

    def revise(self, weight: torch.Tensor, whole: bool) -> None:
        if not self.is_unchanged(weight, version := _version(weight), whole):
            self.forget()
            self.revision, self.snapshot, self.version = next(_REVISIONS), _Snapshot(weight, whole), version

    def forget(self) -> None:
        self.version = self.snapshot = None


class PackedWeights:
    def __init__(self) -> None:
        self._storages: dict[int, tuple[object, dict[object, _Watched]]] = {}
        self._packing = threading.Lock()

    def packed(self, packing: Packing, weight: torch.Tensor) -> Packed | torch.Tensor | None:
        """The weight as it is now, converted and reshaped. It is packed, unless a CUDA graph must do that itself."""
        watched, version, whole = self._watched(weight), _version(weight), _is_compared_whole(weight)
        copy = watched.copies.get(packing) or watched.copies.setdefault(packing, _Copy(packing))
        if weight.is_cuda and cuda_graphs.is_capturing():
            return self._for_capture(weight, watched, copy, whole)
        if not (watched.is_unchanged(weight, version, whole) and copy.revision == watched.revision):
            self._update(weight, watched, copy, whole)
        return copy.packed

    def folded(
        self, packing: Packing, folding: Folding, filters: torch.Tensor, tensors: tuple[torch.Tensor, ...]
    ) -> Sequence[Packed | torch.Tensor | None]:
        """A convolution's packed filters and its bias, with a batch norm's tensors folded in as they are now."""
        packing, copies = packing._replace(norm=(folding, _view(tensors[0]))), self._watched(filters).copies
        copy = copies.get(packing) or copies.setdefault(packing, _Copy(packing))

        def update() -> Sequence[Packed | torch.Tensor | None]:
            revisions = [self._revision(one) for one in (filters, *tensors)]
            if not ((last := copy.folded) and last[0] == revisions):
                with self._packing, torch.inference_mode(False), torch.no_grad():
                    weight, bias = folding.apply(filters, tensors, packing.dtype)
                    copy.fill(weight)
                    last = copy.folded = revisions, copy.packed, last[2].copy_(bias) if last and bias.is_cuda else bias
            return last[1:]

        if not (filters.is_cuda and cuda_graphs.is_capturing()):
            return update()
        if not copy.folded or any(map(_is_compared_whole, (filters, *tensors))):
            return folding.apply(filters, tensors, packing.dtype)
        cuda_graphs.before_each_replay(update)
        return copy.folded[1:]

    def _revision(self, weight: torch.Tensor) -> int:
        watched, whole = self._watched(weight), _is_compared_whole(weight)
        if not watched.is_unchanged(weight, _version(weight), whole):
            with self._packing:
                watched.revise(weight, whole)
        return watched.revision

    def _watched(self, weight: torch.Tensor) -> _Watched:
        views = self._views_of(weight.untyped_storage())
        return views.get(view := _view(weight)) or views.setdefault(view, _Watched())

    def forget(self, weight: torch.Tensor) -> None:
        if self._storages and torch._C._has_storage(weight):
            for watched in list(self._storages.get(id(weight.untyped_storage()), (None, {}))[1].values()):
                watched.forget()

    def clear(self) -> None:
        """Drops every copy that no CUDA graph holds. The others are packed again before their next replay."""
        for _, views in list(self._storages.values()):
            for watched in list(views.values()):
                watched.forget()
                watched.copies.clear()

    def drop(self, kernel: Kernel) -> None:
        """Drops the copies of a kernel that another has replaced."""
        for _, views in list(self._storages.values()):
            for watched in list(views.values()):
                watched.copies = {one: copy for one, copy in list(watched.copies.items()) if one.kernel is not kernel}

    def _update(self, weight: torch.Tensor, watched: _Watched, copy: _Copy, whole: bool) -> None:
        with self._packing:
            watched.revise(weight, whole)
            if copy.revision != watched.revision:
                copy.fill(weight)
                copy.revision = watched.revision

    def _for_capture(self, weight: torch.Tensor, watched: _Watched, copy: _Copy, whole: bool) -> Packed | torch.Tensor:
        """A capture can neither compare values nor allocate what outlasts it, so it may have to record the packing."""
        if whole or copy.packed is None:
            _warn_of_packing_in_graph(
                "was made in inference mode or shares its storage, as with a kept state_dict()"
                if whole
                else "was not packed by a call before the capture"
            )
            return copy.packing.arranged(weight.to(copy.packing.dtype))
        if watched.snapshot and watched.snapshot.on_device is not None:  # It shared its storage when last compared.
            watched.forget()
        view = _view(weight)

        def update() -> None:
            changed = weight._version != watched.version or copy.revision != watched.revision
            if changed and _view(weight) == view:  # As with PyTorch's operators, a graph does not follow a move.
                self._update(weight, watched, copy, whole=False)

        cuda_graphs.before_each_replay(update)
        return copy.packed

    def _views_of(self, storage: torch.UntypedStorage) -> dict[object, _Watched]:
        number, storages = id(storage), self._storages
        if (known := storages.get(number)) is None:
            known = storages[number] = weakref.ref(storage, lambda _: storages.pop(number, None)), {}
        return known[1]


def _view(weight: torch.Tensor) -> object:
    return weight.data_ptr(), weight.stride(), weight.shape, weight.dtype


@functools.cache
def _warn_of_packing_in_graph(reason: str) -> None:
    log.warning("this CUDA graph will pack a weight on every replay, which is slow, since the weight %s", reason)


def _is_compared_whole(weight: torch.Tensor) -> bool:
    """Whether it has no version, or shares its storage, as with a flat buffer, or comparing it whole costs little.

    A checkpoint's weights often share one mapped file, which is no sign that anything writes to it.
    """
    if weight.is_cpu and (weight.nbytes <= _MAX_WHOLE_BYTES or not isinstance(weight, torch.nn.Parameter)):
        return True
    if _version(weight) < 0:
        return True
    storage = weight.untyped_storage()
    return bool(storage.resizable()) and torch._C._storage_Use_Count(storage._cdata) > _OWN_USES


class _Snapshot:
    """All of a weight's elements, or some. A GPU's are not sampled, since reading them makes the host wait."""

    def __init__(self, weight: torch.Tensor, whole: bool) -> None:
        span = span_of(weight.shape, weight.stride())
        size_bytes = span * weight.itemsize if weight.is_cpu else 0
        raw = memoryview((ctypes.c_char * size_bytes).from_address(weight.data_ptr()))
        memory = np.frombuffer(raw, f"u{weight.itemsize}")
        self._watched = memory if whole or not size_bytes else _sample(memory)
        self._whole, self._saved = whole, bytearray(self._watched.tobytes())
        self.on_device = _bits(weight).clone() if whole and not weight.is_cpu else None

    def matches(self, weight: torch.Tensor, whole: bool) -> bool:
        """The weight must still lie where it did. A sample cannot answer for the whole."""
        if self.on_device is not None:  # Once nothing shares the storage, one more packing ends the comparisons.
            return whole and torch.equal(self.on_device, _bits(weight))
        if self._whole:
            return bool(self._saved == self._watched.data)
        return not whole and self._saved == self._watched.tobytes()


def _sample(memory: Array) -> Array:
    """Picks a few runs of elements. An odd step between them varies the column."""
    runs = sliding_window_view(memory, min(_RUN_ELEMENTS, len(memory)))
    return runs[:: max(1, (len(runs) - 1) // (_RUNS - 1) - 1) | 1]


def _bits(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().view(getattr(torch, f"int{8 * weight.itemsize}"))


def _version(weight: torch.Tensor) -> int:
    try:
        return weight._version
    except RuntimeError:  # A tensor that was made in inference mode has no counter.
        return -1
