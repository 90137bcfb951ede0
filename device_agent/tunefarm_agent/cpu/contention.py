"""How much other work on a host may have slowed this process, so that an overloaded CPU is not taken for a slow one."""

import os
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tunefarm.runtime.host import siblings

_MIN_CPU_S = 1e-3


@dataclass(frozen=True)
class Usage:
    wall_s: float
    cpu_s: float
    ticks: Mapping[int, tuple[int, int]]
    """These are the idle and the total ticks of each core that may share its arithmetic units with ours."""

    @classmethod
    def now(cls) -> Self:
        lines = (line.split() for line in Path("/proc/stat").read_text().splitlines() if line.startswith("cpu"))
        ticks = {
            int(name[3:]): (sum(map(int, counts[3:5])), sum(map(int, counts[:8])))
            for name, *counts in lines
            if name != "cpu"
        }
        own = os.sched_getaffinity(0)
        # A virtual machine may not say which of its cores are hyper-threads of one.
        near = {other for core in own for other in siblings(core)} - own or ticks.keys() - own
        return cls(time.perf_counter(), time.process_time(), {core: ticks[core] for core in near & ticks.keys()})


def contention(before: Usage, after: Usage) -> float:
    """Returns the slowdown of one thread from waiting for its core, times up to 2 for a busy hyper-thread."""
    waiting = (after.wall_s - before.wall_s) / max(after.cpu_s - before.cpu_s, _MIN_CPU_S)
    busy = [
        1 - (after.ticks[core][0] - idle) / (after.ticks[core][1] - total)
        for core, (idle, total) in before.ticks.items()
        if core in after.ticks and after.ticks[core][1] > total
    ]
    return max(1.0, waiting) * (1 + statistics.fmean(busy or [0]))
