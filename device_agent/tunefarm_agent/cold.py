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
    if constant is None or (given := arrays[constant]).nbytes > len(_arena()) // 2:
        return bind(arrays)
    step = round_up(max(given.nbytes, len(_arena()) // _MAX_COPIES), 4096)
    calls = []
    for start in range(0, len(_arena()) - step + 1, step):
        stand_in = _arena()[start : start + given.nbytes].view(given.dtype).reshape(given.shape)
        calls.append(bind([*arrays[:constant], stand_in, *arrays[constant + 1 :]]))
    return lambda: calls[next(_turns) % len(calls)]()


@functools.cache
def _arena() -> Array:
    arena = aligned_bytes(min(max(4 * cpu_target().properties["l3_bytes"], _MIN_BYTES), _MAX_BYTES))
    arena.view(np.uint16).fill(0x3C00)  # An ordinary number, as float16 and as float32.
    return arena
