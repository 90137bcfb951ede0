"""Runs CPU kernels one after another, with the tensors between them in one arena that each thread keeps."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter

from tunefarm.core.errors import TunefarmError
from tunefarm.runtime.host_call import HostCall
from tunefarm.runtime.library import WORKSPACE_ALIGNMENT, aligned_bytes, guard_forks

_Entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_WORD_BYTES = 8


@dataclass(frozen=True)
class Link:
    """One kernel's call. Its numbers are places in the lists that `Chain.run` is given."""

    call: HostCall
    buffers: Sequence[int]
    """Its arguments, among the addresses and then the scratch buffers."""
    sizes: Sequence[int]


class _Arena(threading.local):
    """It only grows. Pages that no call has reached take no memory."""

    size_bytes = address = 0

    def reserve(self, size_bytes: int) -> int:
        if size_bytes > self.size_bytes:
            self.memory = aligned_bytes(2 * size_bytes)
            self.size_bytes, self.address = 2 * size_bytes, self.memory.ctypes.data
        return self.address


_ARENA = _Arena()


class Chain:
    def __init__(self, links: Sequence[Link], buffers: int) -> None:
        """`buffers` counts the addresses and the scratch buffers together."""
        self._links, self._threaded = links, any(link.call.threaded for link in links)
        self._workspace_bytes = _padded(max(link.call.workspace_bytes for link in links))
        places = [place for link in links for place in (*link.buffers, *(buffers + one for one in link.sizes))]
        self._pick, self._pack = itemgetter(*places), struct.Struct(f"{len(places)}Q").pack_into
        self._table_bytes = _padded(_WORD_BYTES * len(places))
        starts = accumulate((_WORD_BYTES * (len(link.buffers) + len(link.sizes)) for link in links), initial=0)
        self._steps = [
            (ctypes.cast(link.call.library.function, _Entry), start, start + _WORD_BYTES * len(link.buffers))
            for link, start in zip(links, starts, strict=False)
        ]

    def run(self, addresses: Sequence[int], scratch_bytes: Sequence[int], sizes: Sequence[int]) -> None:
        """The arena holds every call's arguments and sizes, then the workspace, and then the scratch buffers."""
        ends = list(accumulate(map(_padded, scratch_bytes), initial=self._table_bytes + self._workspace_bytes))
        table = _ARENA.reserve(ends.pop())
        self._pack(_ARENA.memory.data, 0, *self._pick([*addresses, *[table + start for start in ends], *sizes]))
        workspace = table + self._table_bytes
        if self._threaded:
            guard_forks()
        for function, arguments, own_sizes in self._steps:
            if status := function(table + arguments, workspace, table + own_sizes):
                raise TunefarmError(f"the kernel returned {status}")


def _padded(size_bytes: int) -> int:
    return (size_bytes + WORKSPACE_ALIGNMENT - 1) & -WORKSPACE_ALIGNMENT
