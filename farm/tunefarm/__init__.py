"""tunefarm: tune a kernel on a farm of devices, or load one that is tuned already. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunefarm.client.farm import Farm, connect
    from tunefarm.client.jobs import Job
    from tunefarm.core.errors import AccessDeniedError, CacheMissError, InputError, TunefarmError, UnreachableError
    from tunefarm.core.explanation import Explanation
    from tunefarm.core.network import Network, NetworkInfo
    from tunefarm.core.operators.attention.workload import attention
    from tunefarm.core.operators.contraction.workload import bmm, einsum, matmul
    from tunefarm.core.operators.convolution.workload import conv1d, conv2d
    from tunefarm.core.operators.rotary.workload import rotary
    from tunefarm.core.operators.rows.workload import layernorm, rmsnorm, softmax
    from tunefarm.core.reports import DeviceInfo, JobFailedError, JobInfo, ScheduleInfo, TrialInfo
    from tunefarm.core.workload import Workload
    from tunefarm.formats.exports.loading import Bundle, load
    from tunefarm.formats.integer_weights import QuantizedWeight
    from tunefarm.formats.jobs.building import custom_kernel
    from tunefarm.formats.jobs.files import read_job
    from tunefarm.formats.onnx.file import read_onnx
    from tunefarm.formats.quantized_files import read_quantized
    from tunefarm.pytorch.quantized.calls import load_quantized, quantize
    from tunefarm.pytorch.state import backend_reports, refresh
    from tunefarm.runtime.kernel import Kernel

__all__ = [
    "AccessDeniedError",
    "Bundle",
    "CacheMissError",
    "DeviceInfo",
    "Explanation",
    "Farm",
    "InputError",
    "Job",
    "JobFailedError",
    "JobInfo",
    "Kernel",
    "Network",
    "NetworkInfo",
    "QuantizedWeight",
    "ScheduleInfo",
    "TrialInfo",
    "TunefarmError",
    "UnreachableError",
    "Workload",
    "attention",
    "backend_reports",
    "bmm",
    "connect",
    "conv1d",
    "conv2d",
    "custom_kernel",
    "einsum",
    "layernorm",
    "load",
    "load_quantized",
    "matmul",
    "quantize",
    "read_job",
    "read_onnx",
    "read_quantized",
    "refresh",
    "rmsnorm",
    "rotary",
    "softmax",
]

# Names are imported on first use, so that `--help` loads no numpy and an export loads no gRPC.
_MODULES = {
    "client.farm": ("Farm", "connect"),
    "client.jobs": ("Job",),
    "core.explanation": ("Explanation",),
    "core.network": ("Network", "NetworkInfo"),
    "formats.onnx.file": ("read_onnx",),
    "formats.jobs.building": ("custom_kernel",),
    "formats.jobs.files": ("read_job",),
    "formats.integer_weights": ("QuantizedWeight",),
    "formats.quantized_files": ("read_quantized",),
    "pytorch.quantized.calls": ("load_quantized", "quantize"),
    "pytorch.state": ("backend_reports", "refresh"),
    "core.operators.attention.workload": ("attention",),
    "core.operators.rotary.workload": ("rotary",),
    "core.operators.rows.workload": ("layernorm", "rmsnorm", "softmax"),
    "core.operators.contraction.workload": ("bmm", "einsum", "matmul"),
    "core.operators.convolution.workload": ("conv1d", "conv2d"),
    "core.errors": ("AccessDeniedError", "CacheMissError", "InputError", "TunefarmError", "UnreachableError"),
    "core.reports": ("DeviceInfo", "JobFailedError", "JobInfo", "ScheduleInfo", "TrialInfo"),
    "core.workload": ("Workload",),
    "formats.exports.loading": ("Bundle", "load"),
    "runtime.kernel": ("Kernel",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"tunefarm.{module}"), name)
        raise AttributeError(f"module 'tunefarm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
