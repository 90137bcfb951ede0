"""Turns CUDA source into a cubin, and keeps what a device could not launch from ever reaching it."""

import math
import re

from tunefarm.core.gpus import Limits, limits_of
from tunefarm.core.index import ceil_div, round_up
from tunefarm.core.schedule import Binary, Build, Launch
from tunefarm.core.target import Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.kernels.cuda.nvrtc import Compiled, find_nvrtc
from tunefarm.kernels.space import Source

REGISTERS_PER_SM = 65_536
MAX_REGISTERS = 255
"""The most that one thread may have."""
_REGISTER_FILES = 4
"""A warp's registers lie in one of an SM's files, so a block needs room for a multiple of this many warps."""
_MAX_THREADS = 1024
_MAX_GRID = (2**31 - 1, 65_535, 65_535)


def blocks_per_sm(limits: Limits, threads: int, registers: int, shared_bytes: int) -> int:
    reserved_bytes = limits.shared_bytes_per_sm - limits.shared_bytes_per_block
    warps = REGISTERS_PER_SM // _REGISTER_FILES // (round_up(registers, 8) * 32) * _REGISTER_FILES
    return min(
        limits.blocks_per_sm,
        limits.threads_per_sm // threads,
        warps // ceil_div(threads, 32),
        limits.shared_bytes_per_sm // max(1, round_up(shared_bytes + reserved_bytes, 256)),
    )


def broken_limit(launch: Launch, target: Target, registers: int = 0, static_bytes: int = 0) -> str | None:
    threads, shared_bytes = math.prod(launch.block), launch.shared_bytes + static_bytes
    needs = [
        (shared_bytes, limits_of(target).shared_bytes_per_block, "bytes of shared memory in a block"),
        (threads, _MAX_THREADS, "threads in a block"),
        (launch.block[2], 64, "threads along z"),
        (round_up(registers, 8) * round_up(threads, 32 * _REGISTER_FILES), REGISTERS_PER_SM, "registers in a block"),
        *((size, most, "blocks along an axis") for size, most in zip(launch.grid, _MAX_GRID, strict=True)),
    ]
    over = (f"it needs {need:,} {what}, and {target.name} allows {most:,}" for need, most, what in needs if need > most)
    return next(over, None)


def compile_source(source: Source, target: Target) -> Build | Measurement:
    """The cubin, or the outcome that says why there is none."""
    sm = target.properties["sm"]
    return checked_build(source, find_nvrtc(sm).compile(source.text, sm), target)


def checked_build(source: Source, compiled: Compiled, target: Target) -> Build | Measurement:
    steps, nvrtc = source.entrypoint.steps, find_nvrtc(target.properties["sm"])
    if not compiled.cubin:
        lines = [line for line in compiled.log.splitlines() if "deprecat" not in line]
        return Measurement(Outcome.COMPILE_ERROR, message="\n".join(lines).strip()[:4000])
    reports = [_ptxas_report(compiled.log, step.symbol) for step in steps]
    for step, report in zip(steps, reports, strict=True):
        if limit := broken_limit(step, target, report["registers"], report["static_bytes"]):
            return Measurement(Outcome.INVALID, message=limit)
    if (packing := source.entrypoint.packing) and packing.launch and (limit := broken_limit(packing.launch, target)):
        return Measurement(Outcome.INVALID, message=limit)
    return Build(Binary(source.entrypoint, compiled.cubin), source.text, str(nvrtc), reports[0])


def _ptxas_report(log: str, symbol: str) -> dict[str, int]:
    text = log.partition(f"entry function '{symbol}'")[2].partition("entry function")[0]
    patterns = {
        "registers": r"Used (\d+) registers",
        "spill_bytes": r"(\d+) bytes stack",
        "static_bytes": r"(\d+) bytes smem",
    }
    return {name: int(found[1]) if (found := re.search(pattern, text)) else 0 for name, pattern in patterns.items()}
