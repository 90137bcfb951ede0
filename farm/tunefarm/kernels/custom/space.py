"""The space of a user's kernel. Legal points may be rare, so every search for one has a bounded cost."""

import functools
import itertools
import random
from collections import deque
from collections.abc import Iterator

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.schedule import Config, Schedule
from tunefarm.core.target import Target
from tunefarm.kernels.custom.source import render_for_cpu, render_for_cuda
from tunefarm.kernels.opaque_space import OpaqueSpace
from tunefarm.kernels.space import Source

_MAX_LISTED = 4096
_MAX_REMEMBERED = 256
_STEPS = 512
_LAST_STEPS = 1_000_000
_LEFTOVERS = 64


class CustomSpace(OpaqueSpace):
    def __init__(self, workload: CustomKernel, target: Target) -> None:
        super().__init__(workload.template, workload, workload.points.values)
        self._workload, self._target, self._points = workload, target, workload.points
        self._found: deque[Config] = deque(maxlen=_MAX_REMEMBERED)

    def default(self) -> Config:
        return self._workload.default

    def owns(self, schedule: Schedule) -> bool:
        return super().owns(schedule) and self._points.allows(schedule.config)

    def repair(self, config: Config) -> Config:
        return self._points.near(config, len(self.knobs) + _STEPS // 8) or self.default()

    def sample(self, rng: random.Random) -> Config:
        """If none turns up soon, one that did earlier is taken."""
        if self._all:
            return rng.choice(self._all)
        if found := next(self._points.draws(rng, _STEPS), None):
            self._found.append(found)
        return found or rng.choice([self.default(), *self._found])

    def leftovers(self, rng: random.Random) -> Iterator[Config]:
        """All that are legal, unless there are too many points to walk. Each is looked for only when asked for."""
        if self._points.count > _LAST_STEPS // 8:
            yield from itertools.islice(self._points.draws(rng, _LAST_STEPS // self._points.step_cost), _LEFTOVERS)
        walk = self._points.walk(self._points.shuffled(rng), _LAST_STEPS // 4)
        found = list(itertools.islice(walk, 4 * _MAX_LISTED))
        yield from rng.sample(found, len(found))

    @functools.cached_property
    def _all(self) -> list[Config]:
        if self._points.count > _MAX_LISTED:
            return []
        return list(self._points.walk(self._points.values.__getitem__, _LAST_STEPS))


class CpuCustom(CustomSpace):
    def render(self, config: Config) -> Source:
        return render_for_cpu(self._workload, self._target, config)


class CudaCustom(CustomSpace):
    def render(self, config: Config) -> Source:
        return render_for_cuda(self._workload, self._target, config)
