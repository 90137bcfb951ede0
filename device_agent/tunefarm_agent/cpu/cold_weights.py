"""Keeps a constant out of a CPU's caches while it is timed, since a model's weights come from memory on every call."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tunefarm.core.index import round_up
from tunefarm.core.workload import Array
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.library import aligned_bytes

Call = Callable[[], object]
_MIN_BYTES, _MAX_BYTES = 32 << 20, 256 << 20
_MAX_COPIES = 256
_turns = itertools.count()
"""All kernels share this counter, so that none finds in the cache what the one before it has read."""


def cycling(bind: Callable[[Sequence[Array]], Call], arrays: Sequence[Array], constant: int | None) -> Call:
    """Binds a call that reads another copy of the constant each time. Values do not matter, so one arena serves."""
    if constant is None or not (starts := _starts((given := arrays[constant]).nbytes)):
        return bind(arrays)
    stand_ins = (_arena()[start : start + given.nbytes].view(given.dtype).reshape(given.shape) for start in starts)
    return _in_turns([bind([*arrays[:constant], one, *arrays[constant + 1 :]]) for one in stand_ins])


def cycling_addresses(bind: Callable[[Sequence[int]], Call], arrays: Sequence[Array], constant: int | None) -> Call:
    """The same for a call that takes addresses, which binds many times sooner."""
    addresses = [one.ctypes.data for one in arrays]
    if constant is None or not (starts := _starts(arrays[constant].nbytes)):
        return bind(addresses)
    first = _arena().ctypes.data
    return _in_turns([bind([*addresses[:constant], first + start, *addresses[constant + 1 :]]) for start in starts])


def _starts(size_bytes: int) -> range:
    """There are none for a constant so large that no cache holds it."""
    step = round_up(max(size_bytes, len(_arena()) // _MAX_COPIES), 4096)
    return range(0, len(_arena()) - step + 1 if size_bytes <= len(_arena()) // 2 else 0, step)


def _in_turns(calls: Sequence[Call]) -> Call:
    return lambda: calls[next(_turns) % len(calls)]()


@functools.cache
def _arena() -> Array:
    arena = aligned_bytes(min(max(4 * cpu_target().properties["l3_bytes"], _MIN_BYTES), _MAX_BYTES))
    arena.view(np.uint16).fill(0x3C00)  # An ordinary number, as float16 and as float32.
    return arena
