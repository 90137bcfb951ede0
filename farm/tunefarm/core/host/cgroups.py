"""The limits that a container, SLURM or systemd sets on this process, through cgroups of version 1 or 2."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def memory_limit_bytes() -> int | None:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (_read(folder / name).strip() for folder in _folders("memory") for name in names)
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def cpu_quota() -> float | None:
    """Returns the quota of processor time, in cores."""
    quotas = []
    for folder in _folders("cpu"):
        words = " ".join(_read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdecimal():  # No quota is written as "max" or as -1.
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _folders(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its visible ancestors, whose limits bind it too."""
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(_PROCESS / "mountinfo").split("\n"):
        mount, _, filesystem = line.partition(" - ")
        kind, *others = filesystem.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in others[-1].split(",")):
            root, point = map(_unescape, mount.split(" ")[3:5])
            if groups[kind].is_relative_to(root) and ".." not in (inner := groups[kind].relative_to(root)).parts:
                yield from (Path(point, group) for group in (inner, *inner.parents))


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
