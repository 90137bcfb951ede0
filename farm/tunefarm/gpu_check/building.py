"""Compiles on every core. The GPU is idle meanwhile, so no timing is disturbed."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tunefarm.core.schedule import Build
from tunefarm.core.target import Target
from tunefarm.core.trial import Measurement
from tunefarm.kernels.backends import compile_for
from tunefarm.kernels.space import Source
from tunefarm.runtime.host import usable_cores


def build_all(sources: Iterable[Source], gpu: Target) -> list[Build | Measurement]:
    """Builds for this GPU, whichever the sources were made for."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(functools.partial(compile_for, gpu), sources))
