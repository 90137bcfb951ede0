"""Builds a user's CUDA kernel, and checks that it takes the arguments that its job describes."""

import json
import re
import sys
from dataclasses import replace

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.schedule import Build
from tunefarm.core.target import Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.kernels.confined import COMPILE_LIMIT_S, OUTPUT, run_compiler
from tunefarm.kernels.cuda.compiler import broken_limit, checked_build
from tunefarm.kernels.cuda.nvrtc import Compiled
from tunefarm.kernels.space import Source


def compile_custom(source: Source, workload: CustomKernel, target: Target) -> Build | Measurement:
    (launch,) = source.entrypoint.steps
    if limit := broken_limit(launch, target):
        return Measurement(Outcome.INVALID, message=limit)
    if isinstance(compiled := run_nvrtc(source.text, workload, source.entrypoint.sm), Measurement):
        return compiled
    if not compiled.cubin and (missing := re.search(r'(?:cannot|could not) open source file "([^"]*)"', compiled.log)):
        return Measurement(Outcome.COMPILE_ERROR, message=f"error: {_no_header(missing[1])}\n{compiled.log[:2000]}")
    if compiled.cubin and (mismatch := _mismatch(workload, compiled)):
        return Measurement(Outcome.COMPILE_ERROR, message=f"error: {mismatch}; correct the job's arguments")
    entrypoint = replace(source.entrypoint, steps=(replace(launch, symbol=compiled.symbol),))
    return checked_build(replace(source, entrypoint=entrypoint), compiled, target)


def run_nvrtc(text: str, workload: CustomKernel, sm: int) -> Compiled | Measurement:
    command = [sys.executable, "-P", "-m", "tunefarm.kernels.custom.nvrtc_process", "kernel.cu", OUTPUT, str(sm)]
    command += [workload.spec["kernel"], *workload.spec.get("flags", ())]
    if isinstance(result := run_compiler(command, {"kernel.cu": text}, COMPILE_LIMIT_S), Measurement):
        return result
    written = json.loads(result)
    return Compiled(**{**written, "cubin": bytes.fromhex(written["cubin"])})


def _no_header(name: str) -> str:
    if name.startswith(("cub/", "cuda/", "nv/", "crt/", "cuda_", "cooperative_groups", "mma.h")):
        return f"{name} is not on the tracker's host; install tunefarm's cuda extra there"
    return f"there is no {name} for device code; if it is your own, add its folder to the job's flags with -I"


def _mismatch(workload: CustomKernel, compiled: Compiled) -> str | None:
    """The driver would read as many parameters as the kernel has, whatever it was given."""
    entry = re.search(rf"\.entry {re.escape(compiled.symbol)}\((.*?)\)", compiled.ptx, re.DOTALL)
    if entry is None:
        return f"{workload.kernel} is not a __global__ function"
    kinds, passed = (
        re.findall(r"\.param (?:\.align \d+ )?\.(\w)(\d+) [^,\[]*(?:\[(\d+)\])?", entry[1]),
        [one for one in workload.arguments if one.passed],
    )
    if len(kinds) > len(passed) or not all(one.symbol for one in passed[len(kinds) :]):
        return f"{workload.kernel} takes {len(kinds)} arguments, and the job passes {len(passed)}"
    for (kind, bits, count), one in zip(kinds, passed, strict=False):
        size_bytes, floating = int(bits) // 8 * int(count or 1), one.value is not None and one.dtype.is_float
        if size_bytes != (8 if one.value is None else one.item_bytes) or (kind != "b" and floating != (kind == "f")):
            given = "an array" if one.value is None else one.dtype
            taken = "a float" if kind == "f" else "a value"
            return f"{one.name} is {given}, but the kernel takes {taken} of {size_bytes} bytes there"
    return None
