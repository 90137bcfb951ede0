"""Loads a CPU kernel's shared library from memory, so that no folder need be writable."""

import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Binary, Entrypoint
from tunefarm.core.workload import Array
from tunefarm.runtime.host import cpu_features

WORKSPACE_ALIGNMENT = 64
_FENV_BYTES = 64
_GNU_OPENMP = "libgomp.so.1"


def aligned_bytes(size: int, alignment: int = WORKSPACE_ALIGNMENT) -> Array:
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def packed_sizes(sizes: Sequence[int]) -> bytes:
    return struct.pack(f"{len(sizes)}l", *sizes)


def missing_features(entrypoint: Entrypoint) -> list[str]:
    return sorted(set(entrypoint.requires) - cpu_features())


def check_features(entrypoint: Entrypoint) -> None:
    if missing := missing_features(entrypoint):
        raise TunefarmError(f"this kernel needs {', '.join(missing)}, which this host lacks; tune for this host")


class Library:
    """Stays loaded for as long as this object lives."""

    def __init__(self, binary: Binary) -> None:
        check_features(entrypoint := binary.entrypoint)
        descriptor = os.memfd_create("tunefarm-kernel")
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(binary.content)
        try:
            library = _load(_path(descriptor))
        except OSError as error:
            os.close(descriptor)
            reason = str(error).removeprefix(f"{_path(descriptor)}: ")
            raise TunefarmError(f"cannot load the kernel: {reason}") from None
        # An OpenMP runtime keeps threads running, so it must outlive the kernel that brought it in.
        for name in (_GNU_OPENMP, "libomp.so.5", "libomp.so"):
            _retain(name)
        weakref.finalize(self, _unload, library._handle, descriptor).atexit = False
        self._library, self._packing = library, entrypoint.packing
        self.function = self._find(entrypoint.symbol)
        self.function.argtypes = (ctypes.c_void_p,) * (3 if entrypoint.dispatch else 2)

    def _find(self, symbol: str) -> Any:
        try:
            function = self._library[symbol]
        except AttributeError:
            raise TunefarmError(f"the kernel's binary has no function {symbol!r}") from None
        function.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
        return function

    def pack(self, constant: Array, into: Array | None = None) -> Array:
        if self._packing is None:
            raise TunefarmError("the kernel's binary cannot pack its constant")
        packed = aligned_bytes(self._packing.packed_bytes) if into is None else into
        self._find(self._packing.symbol)((ctypes.c_void_p * 2)(constant.ctypes.data, packed.ctypes.data), None)
        return packed

    def bind(self, addresses: Sequence[int], workspace: int, sizes: Sequence[int] = ()) -> Callable[[], int]:
        """A call on these buffers, which the caller must keep alive, as it must this library."""
        pointers = struct.pack(f"{len(addresses)}P", *addresses)
        return functools.partial(self.function, pointers, workspace, *([packed_sizes(sizes)] if sizes else []))


@functools.cache
def guard_forks() -> None:
    """Call it before using threads. After a fork GNU OpenMP would wait for them forever, so a child uses one."""

    def go_serial() -> None:
        if _retain(_GNU_OPENMP):
            ctypes.CDLL(_GNU_OPENMP).omp_set_max_active_levels(0)

    os.register_at_fork(after_in_child=go_serial)


def _load(path: str) -> ctypes.CDLL:
    """A library may set the floating-point mode as it loads, as those do that were linked with -ffast-math."""
    libm, environment = _libm(), ctypes.create_string_buffer(_FENV_BYTES)
    libm.fegetenv(environment)
    try:
        return ctypes.CDLL(path)
    finally:
        libm.fesetenv(environment)


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6")


def _path(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _retain(name: str) -> bool:
    """Whether a library is loaded. If it is, it now stays so."""
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _unload(handle: int, descriptor: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
    # The loader knows libraries by path. If this one stays loaded, its number must never name another.
    if not _retain(_path(descriptor)):
        os.close(descriptor)
