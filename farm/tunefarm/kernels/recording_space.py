"""The space of a recording: the configs that it lists, of a kernel of which only the knobs' names are known."""

import functools
import random

import numpy as np

from tunefarm.core.choices import Choices
from tunefarm.core.keys import canonical_json
from tunefarm.core.recording import Recorded
from tunefarm.core.schedule import Binary, Build, Config, Entrypoint
from tunefarm.core.target import Problem
from tunefarm.kernels.opaque_space import OpaqueSpace
from tunefarm.kernels.space import Source, Space
from tunefarm.kernels.toolchain import Toolchain

_TRIES = 6


class ListedSpace(OpaqueSpace):
    has_baseline = False

    def __init__(self, workload: Recorded, choices: Choices) -> None:
        """Training needs no list of configs, so `choices` may be empty."""
        super().__init__(f"recording.{workload.kernel}", workload, choices.values)
        self._rows, self._listed = choices.rows, set(choices.rows)

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        return self.repair({knob.name: knob.values[len(knob.values) // 2] for knob in self.knobs})

    def sample(self, rng: random.Random) -> Config:
        return self._config(rng.choice(self._rows))

    def leftovers(self, rng: random.Random) -> list[Config]:
        return list(map(self._config, rng.sample(self._rows, len(self._rows))))

    def mutate(self, config: Config, rng: random.Random) -> Config:
        for _ in range(_TRIES):  # Another draw costs less than finding the nearest row.
            if self._places(changed := self.vary(config, rng)) in self._listed:
                break
        return self.repair(changed)

    def repair(self, config: Config) -> Config:
        places = self._places(config)
        if places in self._listed:
            return config
        distances = sum(
            np.abs(column - place) * scale for (column, scale), place in zip(self._columns, places, strict=True)
        )
        return self._config(self._rows[int(np.argmin(distances))])

    def render(self, config: Config) -> Source:
        """A replay device is sent the config in place of code."""
        return Source(canonical_json(dict(config)), Entrypoint("recorded", 0, ()))

    @functools.cached_property
    def _columns(self) -> list[tuple[np.ndarray[tuple[int], np.dtype[np.float32]], float]]:
        columns = np.ascontiguousarray(np.array(self._rows, np.float32).T)
        return [(column, 1 / len(knob.values)) for column, knob in zip(columns, self.knobs, strict=True)]

    def _places(self, config: Config) -> tuple[int, ...]:
        return tuple([knob.places[config[knob.name]] for knob in self.knobs])

    def _config(self, places: tuple[int, ...]) -> Config:
        return {knob.name: knob.values[place] for knob, place in zip(self.knobs, places, strict=True)}


class ReplayToolchain(Toolchain):
    def space(self, problem: Problem) -> Space:
        if not isinstance(problem.workload, Recorded):
            return super().space(problem)
        return ListedSpace(
            problem.workload, Choices.from_bytes(problem.choices) if problem.choices else Choices({}, ())
        )

    def check(self) -> None:
        """A recording needs no compiler."""

    def compile(self, source: Source) -> Build:
        return Build(Binary(source.entrypoint, source.text.encode()), source.text, compiler="")
