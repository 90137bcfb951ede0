"""The backends. Code elsewhere asks one of these objects, and never tests its name.

A backend's parts lie in several layers, and are named here as entry points are. Each loads when it is first used, so an
agent never loads a compiler, nor a client an agent.
"""

import functools
import pkgutil
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tunefarm.core.errors import InputError

Properties = Mapping[str, Any]


class Backend:
    name: ClassVar[str]
    device_word: ClassVar[str]
    """What messages call one of its devices."""
    accelerator: ClassVar[bool] = False
    """Whether a device has memory of its own, takes launches, and has no use for `--threads`."""
    languages: ClassVar[tuple[str, ...]] = ()
    """Those in which users may write kernels for it."""
    device_classes: ClassVar[tuple[str, ...]] = ()
    """What `--target` may name with no such device in the fleet."""
    drift_tolerance: ClassVar[float] = 1.15
    """The slowdown of a known kernel past which a device is suspect."""
    parts: ClassVar[Mapping[str, str]]
    """Its `toolchain` (spaces, compiler and probes), `loader`, `bench`, `exporter` and `advice`."""

    def part(self, role: str) -> Any:
        if role not in self.parts:
            raise InputError(f"a {self.device_word} has no {role}; choose another --target")
        return _resolve(self.parts[role])

    def name_words(self, properties: Properties) -> list[str]:
        """The readable part of a target's name."""
        raise NotImplementedError

    def device_class(self, properties: Properties) -> str:
        return self.name

    def aliases(self, properties: Properties) -> list[str]:
        """The names that a target answers to, beside its own and its device class."""
        return []


class _Cpu(Backend):
    name, device_word, languages, device_classes = "cpu", "CPU", ("c", "c++"), ("cpu",)
    drift_tolerance = 1.6  # It shares its caches and memory with whatever else its host runs.
    parts: ClassVar = {
        "toolchain": "tunefarm.kernels.cpu.toolchain:CpuToolchain",
        "loader": "tunefarm.runtime.host_loader:HostLoader",
        "bench": "tunefarm_agent.cpu.bench:bench_on",
        "exporter": "tunefarm.formats.exports.exporters.cpu:CpuExporter",
        "advice": "tunefarm.explaining.advice:on_a_cpu",
    }

    def name_words(self, properties: Properties) -> list[str]:
        return [str(properties.get(word, "")) for word in ("vendor", "family", "model", "isa")]


class _Cuda(Backend):
    _MODELS: ClassVar = {"v100": r"\bV100", "t4": r"\bT4\b", "rtx2080ti": r"\bRTX 2080 Ti\b"}
    name, device_word, languages, accelerator = "cuda", "GPU", ("cuda",), True
    device_classes = (*_MODELS, "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
    parts: ClassVar = {
        "toolchain": "tunefarm.kernels.cuda.toolchain:CudaToolchain",
        "loader": "tunefarm.runtime.cuda.loader:GpuLoader",
        "bench": "tunefarm_agent.gpu.bench:bench_on",
        "exporter": "tunefarm.formats.exports.exporters.cuda:CudaExporter",
        "advice": "tunefarm.explaining.advice:on_a_gpu",
    }

    def name_words(self, properties: Properties) -> list[str]:
        return [re.sub("(?i)nvidia|tesla|geforce", "", str(properties.get("name", ""))), f"sm{properties.get('sm')}"]

    def device_class(self, properties: Properties) -> str:
        models = (model for model, words in self._MODELS.items() if re.search(words, str(properties.get("name", ""))))
        return next(models, self.aliases(properties)[0])

    def aliases(self, properties: Properties) -> list[str]:
        return [f"sm_{properties.get('sm')}"]


class _Replay(Backend):
    name = device_word = "recording"
    parts: ClassVar = {"toolchain": "tunefarm.kernels.recording_space:ReplayToolchain"}

    def name_words(self, properties: Properties) -> list[str]:
        return [self.name, str(properties.get("device"))]

    def aliases(self, properties: Properties) -> list[str]:
        return [f"{self.name}:{properties.get('device')}".lower()]


CPU, CUDA, REPLAY = _Cpu(), _Cuda(), _Replay()
BACKENDS: Mapping[str, Backend] = {backend.name: backend for backend in (CPU, CUDA, REPLAY)}
_resolve = functools.cache(pkgutil.resolve_name)


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"unknown backend {name[:40]!r}; upgrade tunefarm here")
    return BACKENDS[name]


def backend_requiring(requires: Sequence[str]) -> Backend:
    """The one that runs a binary with these needs. An accelerator's are one of its device classes, such as sm_70."""
    return CUDA if any(re.fullmatch("sm_[0-9]+", need) for need in requires) else CPU
