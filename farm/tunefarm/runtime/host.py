"""What this host's processor is, as Linux reports it."""

import functools
import os
import platform
from pathlib import Path

from tunefarm.core.backends import CPU
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.cgroups import cpu_quota, memory_limit_bytes
from tunefarm.core.target import ISA_FEATURES, Target

_CPUS = Path("/sys/devices/system/cpu")
_VENDORS = {"GenuineIntel": "intel", "AuthenticAMD": "amd", "0x41": "arm"}
_USUAL_CACHE_BYTES = {1: 32 << 10, 2: 512 << 10, 3: 0}


@functools.cache
def _cpuinfo() -> dict[str, str]:
    if platform.system() != "Linux":
        raise TunefarmError(f"kernels run on Linux only, not on {platform.system()}; use a Linux host")
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}


@functools.cache
def cpu_features() -> frozenset[str]:
    info = _cpuinfo()
    return frozenset(info.get("flags", info.get("Features", "")).split())


def cpu_target(isa: str | None = None) -> Target:
    """This processor, with the best instruction set that it has, or with the one named."""
    usable = [name for name, needed in ISA_FEATURES.items() if cpu_features().issuperset(needed)]
    if not usable:
        raise TunefarmError("this processor has neither AVX2 with FMA nor NEON; use a newer host")
    if isa is not None and isa.lower() not in usable:
        raise InputError(f"this processor cannot run {isa!r}; use {' or '.join(usable)}")
    info = _cpuinfo()
    vendor = info.get("vendor_id", info.get("CPU implementer", "unknown"))
    identity = {
        "vendor": _VENDORS.get(vendor, vendor),
        "family": info.get("cpu family", info.get("CPU architecture", "")),
        "model": info.get("model", info.get("CPU part", "")),
        "isa": isa.lower() if isa else usable[0],
    }
    return Target(CPU.name, identity | {f"l{level}_bytes": size for level, size in _cache_bytes().items()})


@functools.cache
def _cache_bytes() -> dict[int, int]:
    sizes = dict(_USUAL_CACHE_BYTES)
    for cache in _CPUS.glob("cpu0/cache/index*"):
        level, kind, size = (_read(cache / name) for name in ("level", "type", "size"))
        if kind != "Instruction" and level in ("1", "2", "3") and size.endswith("K"):
            sizes[int(level)] = int(size[:-1]) << 10
    return sizes


def memory_bytes() -> int:
    """Physical memory, or the cgroup's limit if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, memory_limit_bytes() or physical)


def usable_cores() -> int:
    """How many cores this process can keep busy, within its affinity mask and its cgroup's CPU quota."""
    allowed = len(os.sched_getaffinity(0))
    return max(1, min(allowed, int(cpu_quota() or allowed)))


def machine_id() -> str:
    return _read(Path("/etc/machine-id"))


def parse_cores(text: str) -> list[int]:
    """Reads a list such as `0-3,8`."""
    cores: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.strip().partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < 1 << 16):
            raise InputError(f"cannot read the core list {text!r}; write it as in 0-3,8")
        cores.update(range(int(first), int(last) + 1))
    return sorted(cores)


def siblings(core: int) -> list[int]:
    """The logical cores that share this one's physical core, itself included."""
    return parse_cores(_read(_CPUS / f"cpu{core}/topology/thread_siblings_list") or str(core))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
