"""This host's devices. GPUs are probed in a process of their own, since one that has started CUDA must not fork."""

import contextlib
import ctypes
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tunefarm.core.backends import CPU, CUDA
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.gpus import OLDEST_SM
from tunefarm.core.keys import digest_json
from tunefarm.core.target import Device, Target
from tunefarm.runtime.cores import claim_slot
from tunefarm.runtime.cuda.driver import NO_DEVICE, CudaError, NoDriverError
from tunefarm.runtime.cuda.gpu import Gpu, visible_gpus
from tunefarm.runtime.host import cpu_target, machine_id, memory_bytes, siblings
from tunefarm_agent.gpu.monitor import IfBusy
from tunefarm_agent.gpu.nvml import Nvml
from tunefarm_agent.replay import Replayed

_PROBE_LIMIT_S = 120
_STUB_LIBRARY, _UNKNOWN_ERROR = 34, 999


@dataclass(frozen=True)
class LocalDevice:
    description: Device
    cores: tuple[int, ...] = ()
    """A CPU's, in the order in which to use them."""
    ordinal: int | None = None
    """A GPU's number among those that are visible."""
    bus_id: str = ""
    replayed: Replayed | None = None
    exclusive: bool = False
    """Whether a GPU is in exclusive-process mode."""
    if_busy: IfBusy = IfBusy.AUTO
    waits_if_locked_out: bool = True

    def taking_custom(self) -> "LocalDevice":
        return replace(self, description=replace(self.description, takes_custom=True))


def find_devices(asked: str | None, name: str | None, cores: Sequence[int], isa: str | None) -> list[LocalDevice]:
    """What `agent --device` means. With none asked for: every GPU, else the CPU."""
    if asked is not None and not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", asked.lower()):
        raise InputError(f"unknown device {asked!r}; use cpu, cuda, cuda:N for one GPU, or replay:FILE")
    kind, _, number = (asked or (CPU.name if cores or isa else "")).lower().partition(":")
    if kind == CUDA.name and (cores or isa):
        raise InputError("--cores and --isa are for --device cpu; leave them out")
    gpus = [] if kind == CPU.name else find_gpus(name, expected=bool(kind) or has_gpu_hardware())
    if not gpus and kind != CUDA.name:
        return [find_cpu(name, cores, isa)]
    chosen = [gpu for gpu in gpus if not number or gpu.ordinal == int(number)]
    if not chosen:
        seen = ", ".join(f"cuda:{gpu.ordinal}" for gpu in gpus) or "none"
        raise InputError(f"there is no {asked} here (usable GPUs: {seen}); check CUDA_VISIBLE_DEVICES")
    return chosen


def find_cpu(name: str | None = None, cores: Sequence[int] = (), isa: str | None = None) -> LocalDevice:
    allowed, target, host = os.sched_getaffinity(0), cpu_target(isa), _host(name)
    if foreign := sorted(set(cores) - allowed):
        raise InputError(f"core {foreign[0]} is not open to this process; choose from {sorted(allowed)}")
    # One of each physical core first. Compiles take the lowest free core, so timing starts from the highest.
    order = sorted(cores or allowed, key=lambda core: (max(siblings(core)) != core, -core))
    device_id = f"cpu-{digest_json([machine_id(), host, order, target.name])[:10]}"
    device = Device(device_id, host, target, len(order), memory_bytes(), os.uname().release, takes_ranges=True)
    return LocalDevice(device, tuple(order))


def replay_device(replayed: Replayed, name: str | None = None) -> LocalDevice:
    target, host = replayed.recording.problem.target, _host(name)
    device_id = f"replay-{digest_json([machine_id(), host, target.name])[:10]}"
    return LocalDevice(Device(device_id, host, target, 1, memory_bytes()), replayed=replayed)


def find_gpus(name: str | None = None, *, expected: bool = False) -> list[LocalDevice]:
    """A driver that is absent or sees nothing means no GPU, unless one is `expected`. A broken one is an error."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (expected or _has_driver()):
        return []
    try:
        command = [sys.executable, "-P", "-m", __name__]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=_PROBE_LIMIT_S, check=True).stdout)
    except (subprocess.SubprocessError, ValueError):
        found = {"error": "the CUDA driver crashed or hung when asked for its GPUs; check nvidia-smi", "absent": False}
    if "error" in found:
        if found["absent"] and not expected:
            return []
        raise TunefarmError(found["error"])
    gpus = [
        LocalDevice(
            Device(
                gpu["id"],
                _host(name),
                Target(**gpu["target"]),
                1,
                gpu["memory_bytes"],
                gpu["driver"],
                flushes_l2=True,
                takes_ranges=True,
            ),
            ordinal=ordinal,
            bus_id=gpu["bus_id"],
            exclusive=gpu["exclusive"],
        )
        for ordinal, gpu in enumerate(found["gpus"])
    ]
    usable = [gpu for gpu in gpus if gpu.description.target.properties["sm"] >= OLDEST_SM]
    if gpus and not usable:
        raise TunefarmError(
            f"{gpus[0].description.target.name} is older than sm_{OLDEST_SM}; use a V100 or a newer GPU"
        )
    return usable


@contextlib.contextmanager
def claim(device: LocalDevice) -> Iterator[LocalDevice]:
    """Agents that share a device get different ids, and one that is restarted gets its old id back."""
    with claim_slot(device.description.id) as slot:
        turn = slot % max(1, len(device.cores))
        description = replace(device.description, id=device.description.id + (f"-{slot + 1}" if slot else ""))
        yield replace(device, description=description, cores=device.cores[turn:] + device.cores[:turn])


def _host(name: str | None) -> str:
    return (name or socket.gethostname()).encode(errors="replace").decode()


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return any(Path("/dev").glob("nvidia[0-9]*"))
    return True


def has_gpu_hardware() -> bool:
    with contextlib.suppress(OSError):
        return any(
            (card / "vendor").read_text().strip() == "0x10de" and (card / "class").read_text().startswith("0x03")
            for card in Path("/sys/bus/pci/devices").iterdir()
        )
    return False


def _probe() -> dict[str, object]:
    try:
        gpus = visible_gpus()
    except TunefarmError as error:
        # The driver loads that module through a setuid helper, which a service or a container may not be let run.
        if isinstance(error, CudaError) and error.code == _UNKNOWN_ERROR and not Path("/dev/nvidia-uvm").exists():
            cause = "the CUDA driver does not start, and /dev/nvidia-uvm is missing, as it is after a reboot"
            return {"error": f"{cause}; have root run: nvidia-modprobe -u -c 0", "absent": False}
        absent = isinstance(error, NoDriverError) or (
            isinstance(error, CudaError) and error.code in (NO_DEVICE, _STUB_LIBRARY)
        )
        return {"error": str(error), "absent": absent and not any(Path("/dev").glob("nvidia[0-9]*"))}
    return {"gpus": list(map(_describe, gpus))}


def _describe(gpu: Gpu) -> dict[str, object]:
    driver = Nvml(gpu.bus_id).driver_version()
    with contextlib.suppress(OSError):
        driver = driver or Path("/sys/module/nvidia/version").read_text().strip()
    place = {"id": gpu.id, "bus_id": gpu.bus_id.decode(errors="replace"), "exclusive": gpu.exclusive}
    return {**place, "target": gpu.target.to_spec(), "memory_bytes": gpu.memory_bytes, "driver": driver}


if __name__ == "__main__":
    print(json.dumps(_probe()))
