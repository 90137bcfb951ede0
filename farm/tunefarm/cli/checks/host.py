"""Checks of this host. Each runs a small case of the real operation."""

import asyncio
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from tunefarm.core.errors import TunefarmError
from tunefarm.core.gpus import catalogued, gpu_target, limits_of
from tunefarm.core.host.cgroups import cpu_quota
from tunefarm.core.host.environment import DAEMON_ENVIRONMENT
from tunefarm.core.host.home import make_state_folder
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement
from tunefarm.kernels.backends import SELF_TEST, build_default
from tunefarm.kernels.confined import COMPILE_LIMIT_S, OUTPUT, run_compiler
from tunefarm.kernels.cpu.compiler import find_compiler
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cuda.nvrtc import find_nvrtc
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.cpu.bench import CpuBench
from tunefarm_agent.devices import find_cpu, find_gpus, has_gpu_hardware
from tunefarm_agent.timing import Timer

_TRIAL_BYTES = 8 << 20
_MIN_FREE_BYTES = 512 << 20
_MAX_SPREAD, _MIN_OWN_SHARE = 0.1, 0.85


def disk() -> str:
    free = []
    for folder, setting in ((make_state_folder(), "TUNEFARM_HOME"), (Path(tempfile.gettempdir()), "TMPDIR")):
        fix = f"free some space or quota, or set {setting} to another folder"
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(_TRIAL_BYTES))
                file.flush()
        except OSError as error:
            raise TunefarmError(
                f"cannot write {_TRIAL_BYTES >> 20} MiB in {folder} ({error.strerror}); {fix}"
            ) from None
        if (free_bytes := shutil.disk_usage(folder).free) < _MIN_FREE_BYTES:
            raise TunefarmError(f"{folder} has only {free_bytes >> 20} MiB free; {fix}")
        free.append(f"{free_bytes / 2**30:.0f} GiB free in {folder}")
    return ", ".join(free)


def driver(sms: set[int]) -> str:
    """Lists the GPUs, and adds their architectures to `sms`."""
    gpus = [one.description for one in find_gpus(expected=has_gpu_hardware())]
    sms.update(gpu.target.properties["sm"] for gpu in gpus)
    if gpus:
        return f"version {gpus[0].driver or 'unknown'}, with {', '.join(gpu.target.name for gpu in gpus)}"
    return "CUDA_VISIBLE_DEVICES hides any GPU" if "CUDA_VISIBLE_DEVICES" in os.environ else "there is no GPU here"


def compiler() -> str:
    target = cpu_target()
    result = CpuBench(SELF_TEST, Timer()).measure(build_default(Problem(SELF_TEST, target)))
    if not result.latency_us:
        raise TunefarmError(f"a known kernel gives {result.outcome} ({result.message}); set CC to another compiler")
    return f"{find_compiler(isa_of(target)).version} builds right kernels for {target.name}"


def cpp_compiler() -> str:
    command = [*find_compiler(isa_of(cpu_target())).command, "-shared", "kernel.cpp", "-o", OUTPUT, "-lstdc++"]
    if isinstance(run_compiler(command, {"kernel.cpp": "#include <cmath>\n"}, COMPILE_LIMIT_S), Measurement):
        raise TunefarmError("the compiler cannot build C++, which only your own C++ kernels need; install g++")
    return "the compiler builds C++ too"


def nvrtc(sm: int) -> str:
    typical = catalogued("sm_75")
    assert typical
    found = find_nvrtc(sm)
    build_default(Problem(SELF_TEST, gpu_target("any", sm, 1, limits_of(typical))))
    return f"{found} builds for it"


def ray() -> str:
    os.environ.update(DAEMON_ENVIRONMENT)
    from tunefarm_tracker.workers.pool import Workers

    async def try_out(workers: Workers) -> int:
        await workers.start()
        return await workers.run(os.getpid)

    started = time.monotonic()
    with contextlib.closing(Workers()) as workers:
        try:
            asyncio.run(try_out(workers))
        except TunefarmError as error:
            cause = str(error).rpartition("; ")[0]
            raise TunefarmError(
                f"{cause}; run `pip install --force-reinstall ray`, and see that 1 GB of memory is free"
            ) from None
        return f"it ran a task {time.monotonic() - started:.0f} s after its start"


def store(url: str | None) -> str:
    from tunefarm_tracker.store.location import Location
    from tunefarm_tracker.store.migrating import inspect_store

    make_state_folder()
    return inspect_store(Location.named(url))


def timing() -> str:
    """Measures timing noise by repeating fixed work on the core that an agent would time on."""
    allowed, values, samples = os.sched_getaffinity(0), np.ones(4096, np.float32), []
    os.sched_setaffinity(0, [core := find_cpu().cores[0]])
    try:
        started, worked = time.perf_counter(), time.thread_time()
        while (before := time.perf_counter()) - started < 1:
            for _ in range(200):
                np.sin(values)
            samples.append(time.perf_counter() - before)
        own_share = (time.thread_time() - worked) / (time.perf_counter() - started)
    finally:
        os.sched_setaffinity(0, allowed)
    low, middle, high = statistics.quantiles(samples * 2, n=4)
    spread, taken = (high - low) / middle, max(0, 1 - own_share)
    found = f"timing noise {spread:.1%} on core {core}, where other processes take {taken:.0%} of the time"
    if (quota := cpu_quota()) and quota < len(allowed):
        raise TunefarmError(
            f"{found}, but the CPU quota covers only {quota:g} of {len(allowed)} cores, and throttles kernels that use "
            "more; tune with no more --threads than that, or limit the agent with --cores"
        )
    if spread > _MAX_SPREAD or own_share < _MIN_OWN_SHARE:
        raise TunefarmError(f"{found}; stop other work, or give the agent cores of its own with --cores")
    return found
