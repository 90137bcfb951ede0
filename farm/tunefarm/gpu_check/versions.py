"""The versions that a report names."""

import platform
from importlib import metadata
from pathlib import Path

import tunefarm.kernels
from tunefarm.core.errors import InputError
from tunefarm.core.host.libraries import nvidia_libraries
from tunefarm.core.keys import digest_bytes
from tunefarm.kernels.cuda.nvrtc import find_nvrtc
from tunefarm.runtime.cuda.gpu import Gpu
from tunefarm_agent.gpu.nvml import Nvml


def find_versions(gpu: Gpu) -> dict[str, str | None]:
    """Raises if no NVRTC here builds for the GPU. What is missing, or is run from a checkout, has None."""
    if not any(nvidia_libraries("nvrtc")):
        raise InputError("gpu-check compiles here, and needs NVRTC; run: pip install nvidia-cuda-nvrtc-cu12")
    templates = b"".join(path.read_bytes() for path in sorted(Path(tunefarm.kernels.__file__).parent.rglob("*.py")))
    return {
        "tunefarm": _installed("tunefarm"),
        "kernels": digest_bytes(templates)[:12],
        "driver": Nvml(gpu.bus_id).driver_version() or None,
        "nvrtc": ".".join(map(str, find_nvrtc(gpu.sm).version)),
        "torch": _installed("torch"),
        "numpy": _installed("numpy"),
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
