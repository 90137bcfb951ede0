"""Builds the check's kernels. The GPU is idle meanwhile, so no timing is disturbed."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Build
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Measurement, Origin
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.writing import ExportedKernel
from tunefarm.kernels.backends import build_source, compile_for, space_for
from tunefarm.kernels.space import Source
from tunefarm.runtime.host import usable_cores


def build_all(sources: Iterable[Source], gpu: Target) -> list[Build | Measurement]:
    """Compiles on every core for this GPU, whichever the sources were made for."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(functools.partial(compile_for, gpu), sources))


def default_kernel(workload: Workload, target: Target) -> ExportedKernel:
    """Builds the default schedule, which is not verified yet."""
    space = space_for(Problem(workload, target))
    build = build_source(target, space.render(space.default()))
    schedule = ScheduleInfo(
        match="predicted",
        verified=False,
        latency_us=None,
        origin=Origin.PREDICTED,
        template=space.template,
        config=space.default(),
        workload=str(workload),
        target=target.name,
    )
    return ExportedKernel(workload, schedule, build.binary, build.source, build.compiler)
