"""Checks a user's integer weights, and joins them into a kernel's constant. That is done once, so on the host."""

from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.workload import Array, Workload
from tunefarm.runtime import torch_tensors
from tunefarm.runtime.cuda.cupy_framework import is_cupy_array
from tunefarm.runtime.host_call import HostParameter


def joined_weights(workload: Workload, q: Any, scales: Any, zeros: Any) -> Array:
    if not (isinstance(workload, Contraction) and (integers := workload.quantization)):
        raise InputError(f"{workload} has no scales or zeros; pack its constant alone, or tune it with weights='int4'")
    if scales is None or zeros is None or isinstance(zeros, int):
        raise InputError(
            f"integer weights need both scales and zeros, each {integers.parts[1].spelt_shape}; "
            f"for symmetric ones, fill the zeros with {1 << integers.bits - 1}"
        )
    given = zip(integers.parts, (q, scales, zeros), strict=True)
    return integers.join(*(HostParameter(part).array(_on_host(value)) for part, value in given))


def _on_host(value: Any) -> Any:
    if torch_tensors.is_tensor(value) and value.is_cuda:
        return value.cpu()
    return value.get() if is_cupy_array(value) else value
