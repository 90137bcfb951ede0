"""Targets (devices whose timings compare), devices, and the problem of tuning a workload for a target."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tunefarm.core.backends import BACKENDS, REPLAY, Backend, backend_named
from tunefarm.core.keys import digest_json
from tunefarm.core.older_agents import older_agents_read
from tunefarm.core.trial import Origin
from tunefarm.core.workload import Workload

DEVICE_CLASSES = tuple(name for backend in BACKENDS.values() for name in backend.device_classes)
KEY_VERSION = 1
WARM, FLUSHED, IMPORTED = "warm", "flushed", "imported"
"""The timing methods: calls repeat on the same buffers; a GPU's L2 is emptied before each; or the rows are a file's."""
RECORDING = REPLAY.name
"""The name of a backend, of a device class and of an operator."""

# Best first, with the features spelt as in /proc/cpuinfo.
ISA_FEATURES = {
    "avx512": ("avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw", "avx512dq"),
    "avx2": ("avx2", "fma", "f16c"),
    "neon": ("asimd",),
}


@dataclass(frozen=True)
class Target:
    backend: str
    properties: Mapping[str, Any]
    """All that sets this target apart. A CPU has CPUID's vendor, family and model, then isa, l1_bytes, l2_bytes and
    l3_bytes. A GPU has name, sm, sms (their count) and its limits. A recording has kernel, shape, device and
    content."""

    def to_spec(self) -> dict[str, Any]:
        return {"backend": self.backend, "properties": dict(self.properties)}

    @property
    def kind(self) -> Backend:
        """The backend that `backend` names."""
        return backend_named(self.backend)

    @cached_property
    def name(self) -> str:
        """Readable, safe in a file name, and unique through its digest."""
        words = self.kind.name_words(self.properties)
        return "-".join([*re.findall("[a-z0-9]+", " ".join(words).lower())[:6], digest_json(self.to_spec())[:6]])

    @property
    def recorded(self) -> bool:
        return self.kind is REPLAY

    @property
    def origin(self) -> Origin:
        """Where the times that its devices report come from."""
        return Origin.REPLAYED if self.recorded else Origin.MEASURED

    def suits(self, workload: Workload) -> bool:
        """A recording answers for its own kernel alone, and a real device for all but recorded ones."""
        if workload.recorded:
            return (
                str(workload)
                == f"{self.backend} {self.properties.get('kernel')} {self.properties.get('shape')}".rstrip()
            )
        return not self.recorded and workload.backend in ("", self.backend)

    @property
    def device_class(self) -> str:
        return self.kind.device_class(self.properties)

    def answers_to(self, name: str) -> bool:
        return name.lower() in (self.name, self.device_class, *self.kind.aliases(self.properties))

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Device:
    """One GPU, or one set of a host's cores. `id` and `host` are opaque text."""

    id: str
    host: str
    target: Target
    cores: int
    memory_bytes: int
    driver: str = ""
    takes_custom: bool = False
    """Whether its agent runs kernels that users wrote."""
    flushes_l2: bool = False
    """Whether its agent knows the flushed timing method."""
    takes_ranges: bool = False
    """Whether its agent knows kernels that take their sizes at run time, and the workloads that came with them."""

    @property
    def abilities(self) -> tuple[object, ...]:
        """Two devices of one target that agree in these refuse the same work."""
        return self.cores, self.memory_bytes, self.takes_custom, self.flushes_l2, self.takes_ranges

    def refusal(self, workload: Workload, timing: str = WARM) -> str | None:
        """Why the workload cannot be measured here, if it cannot."""
        accelerator = self.target.kind.accelerator
        needed_bytes = sum(one.size_bytes for one in workload.arguments) if accelerator else workload.check_bytes
        if not self.target.suits(workload):
            return f"{self.target.name} cannot run {workload}; choose another --target"
        if workload.custom and not self.takes_custom:
            return f"the agent of {self.id} runs no user's source; start one with --allow-custom-kernels"
        if timing == FLUSHED and not self.flushes_l2:
            return f"the agent of {self.id} cannot time with L2 flushed; upgrade tunefarm on its host"
        if workload.ranges and not self.takes_ranges:
            return f"the agent of {self.id} cannot time a range of sizes; upgrade tunefarm on its host"
        if not (self.takes_ranges or older_agents_read(workload.to_spec())):
            return f"the agent of {self.id} is too old to time {workload}; upgrade tunefarm on its host"
        if accelerator and workload.threads > 1:
            return "--threads is for CPUs; leave it out, or pass --target cpu"
        if workload.threads > self.cores:
            return f"{workload.threads} threads are more than the device's {self.cores} cores; lower --threads"
        if needed_bytes > self.memory_bytes:
            remedy = "a narrower range" if workload.ranges else "smaller sizes"
            return (
                f"verifying this problem takes {needed_bytes / 2**30:,.1f} GiB, more than the device's "
                f"{self.memory_bytes / 2**30:,.1f} GiB of memory; use {remedy}"
            )
        return None


@dataclass(frozen=True)
class Problem:
    """A workload on a target: what a job tunes and a cache entry answers."""

    workload: Workload
    target: Target
    timing: str = ""
    """The timing method. Left out, it is flushed for a constant on a GPU, which comes from memory, and else warm."""
    choices: bytes = field(default=b"", repr=False)
    """For a recording, the configs that it lists. The target's content implies them, so they are not in the key."""

    def __post_init__(self) -> None:
        if not self.timing:
            flushed = self.target.kind.accelerator and self.workload.constant_place is not None
            object.__setattr__(self, "timing", FLUSHED if flushed else WARM)

    @property
    def reported_timing(self) -> str | None:
        """Only a GPU has two methods to tell apart."""
        return self.timing if self.target.kind.accelerator else None

    @cached_property
    def key(self) -> str:
        workload, target = self.workload.simplified().to_spec(), self.target.to_spec()
        return digest_json({"version": KEY_VERSION, "workload": workload, "target": target, "timing": self.timing})
