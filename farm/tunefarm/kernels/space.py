"""A template's schedules for one problem. A space is sampled and mutated, never enumerated."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tunefarm.core.schedule import Config, Entrypoint, Resources, Schedule, Value


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Value, ...]
    """Numbers are in rising order."""

    def nearest(self, value: Value | None) -> Value:
        if value in self.values:
            return self.values[self.values.index(value)]
        if isinstance(value, int | float) and not isinstance(self.values[0], str):
            return min(self.values, key=lambda own: abs(float(own) - value))
        return self.values[0]

    def neighbour(self, value: Value, rng: random.Random) -> Value:
        """Another value. For a number, near ones are likelier."""
        here = self.values.index(value)
        others = [position for position in range(len(self.values)) if position != here]
        weights = [1.0 if isinstance(value, str) else abs(position - here) ** -1.5 for position in others]
        return self.values[rng.choices(others, weights)[0]] if others else value


@dataclass(frozen=True)
class Source:
    text: str
    entrypoint: Entrypoint
    threads: int = 1


def knob_features(config: Config) -> dict[str, float]:
    """A number stands for itself, and a word gets a feature of its own."""
    return dict(
        (f"{name}={value}", 1.0) if isinstance(value, str) else (name, float(value)) for name, value in config.items()
    )


class Space(ABC):
    template: str
    version: int
    """Rises when a config comes to mean other code. Old trials then stop guiding the search."""
    knobs: Sequence[Knob]

    @abstractmethod
    def default(self) -> Config: ...

    @abstractmethod
    def repair(self, config: Config) -> Config:
        """A legal config near this one, which has a listed value for each knob. Knobs without effect are reset."""

    @abstractmethod
    def estimate(self, config: Config) -> float:
        """The analytic policy: a guess at relative speed, above 0, that needs no measurement."""

    @abstractmethod
    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        """What the cost model sees of the schedule, the workload and the target. One of them is `estimate`."""

    @abstractmethod
    def render(self, config: Config) -> Source: ...

    def schedule(self, config: Config) -> Schedule:
        return Schedule(self.template, self.version, config)

    def owns(self, schedule: Schedule) -> bool:
        return (schedule.template, schedule.version) == (self.template, self.version)

    def adapt(self, config: Config) -> Config:
        """Makes a config that was meant for another problem legal for this one."""
        return self.repair({knob.name: knob.nearest(config.get(knob.name)) for knob in self.knobs})

    def best_guess(self, starts: Iterable[Config], free: Collection[str]) -> Config:
        """The analytic policy's choice: the best few of `starts`, each improved one of the `free` knobs at a time."""

        def climb(config: Config) -> Config:
            for knob in [knob for knob in self.knobs if knob.name in free] * 2:
                changed = max((self.repair({**config, knob.name: value}) for value in knob.values), key=self.estimate)
                # The policy is rough, so it leaves a classic choice only for a clear gain.
                if self.estimate(changed) > 1.02 * self.estimate(config):
                    config = changed
            return config

        return max(map(climb, sorted(starts, key=self.estimate, reverse=True)[:3]), key=self.estimate)

    def sample(self, rng: random.Random) -> Config:
        return self.repair({knob.name: rng.choice(knob.values) for knob in self.knobs})

    def mutate(self, config: Config, rng: random.Random) -> Config:
        changed = dict(config)
        free = [knob for knob in self.knobs if len(knob.values) > 1]
        for knob in rng.sample(free, min(len(free), rng.choice((1, 1, 2, 2, 3)))):
            changed[knob.name] = knob.neighbour(config[knob.name], rng)
        return self.repair(changed)
