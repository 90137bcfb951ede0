"""What the CPU templates know of a target's caches."""

from dataclasses import dataclass

from tunefarm.core.errors import InputError
from tunefarm.core.index import ceil_div
from tunefarm.core.target import Target

LINE_BYTES = 64
_L3_BYTES_A_CYCLE, CHIPLET_L3_BYTES_A_CYCLE = 12, 30
"""A Xeon's L3 lies across the whole die, and an EPYC's beside a few cores."""


@dataclass(frozen=True)
class Caches:
    l1_bytes: int
    l2_bytes: int
    l3_bytes_a_cycle: int


def caches_of(target: Target) -> Caches:
    sizes = [target.properties.get(name) for name in ("l1_bytes", "l2_bytes")]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise InputError("a CPU target needs l1_bytes and l2_bytes, both above 0")
    rate = CHIPLET_L3_BYTES_A_CYCLE if target.properties.get("vendor") == "amd" else _L3_BYTES_A_CYCLE
    return Caches(target.properties["l1_bytes"], target.properties["l2_bytes"], rate)


def odd_lines(floats: int) -> int:
    """Rounds floats up to an odd number of cache lines. Rows that lie so far apart spread over the cache's sets."""
    return (ceil_div(floats, 16) | 1) * 16
