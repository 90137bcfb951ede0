"""A template's schedules for one problem. A space is sampled and mutated, never enumerated."""

import functools
import math
import operator
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.dispatch import RangeVariant
from tunefarm.core.schedule import Config, Entrypoint, Resources, Schedule, Value
from tunefarm.core.wording import spelt

_LEFTOVERS = 2000
_LONG_LIST = 256


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Value, ...]
    """Numbers are in rising order."""

    @functools.cached_property
    def places(self) -> dict[Value, int]:
        return {value: place for place, value in enumerate(self.values)}

    def nearest(self, value: Value | None) -> Value:
        if value in self.places:
            return self.values[self.places[value]]
        if isinstance(value, int | float) and not isinstance(self.values[0], str):
            return min(self.values, key=lambda own: abs(float(own) - value))
        return self.values[0]

    def neighbour(self, value: Value, rng: random.Random) -> Value:
        """Draws another value. For a number, near ones are likelier."""
        if len(self.values) == 1:
            return value
        if (count := len(self.values)) > _LONG_LIST:  # The same odds, with no table of them.
            return self.values[(self.places[value] + rng.choice((1, -1)) * int(count ** rng.random())) % count]
        return rng.choices(
            self.values, cum_weights=_cumulative_weights(len(self.values), self.places[value], isinstance(value, str))
        )[0]


@functools.lru_cache(maxsize=4096)
def _cumulative_weights(count: int, here: int, unordered: bool) -> list[float]:
    return list(
        accumulate(0 if place == here else 1 if unordered else abs(place - here) ** -1.0 for place in range(count))
    )


@dataclass(frozen=True)
class Source:
    text: str
    entrypoint: Entrypoint
    threads: int = 1
    custom: CustomKernel | None = None
    variant: RangeVariant | None = None
    """It is set if the text is only one variant of a range's kernel, which its toolchain must join to any others."""
    packer: str = ""
    """A variant's code for packing the constant, which is the same for all, and so is kept apart from its text."""


def knob_features(config: Config) -> dict[str, float]:
    """A number stands for itself, and a word gets a feature of its own."""
    return dict(
        (f"{name}={value}", 1.0) if isinstance(value, str) else (name, float(value)) for name, value in config.items()
    )


def word_features(knobs: Iterable[Knob]) -> set[str]:
    return {f"{knob.name}={value}" for knob in knobs for value in knob.values if isinstance(value, str)}


def is_odd_size(value: Value) -> bool:
    """Whether it is a number above 2 that is no power of two."""
    return not isinstance(value, str) and value > 2 and math.frexp(value)[0] != 0.5


class Space(ABC):
    template: str
    version: int
    """Rises when a config comes to mean other code. Old trials then stop guiding the search."""
    knobs: Sequence[Knob]
    has_baseline = True
    """Whether the default is what a user would run untuned. It is then measured first, and beside every trial."""
    opaque = False
    """Whether nothing is known of the kernel but its knobs."""
    guided = False
    """Whether the analytic policy has proved itself on real devices, so that a search may keep to its guesses."""
    words: Collection[str] = ()
    """The features that stand for knobs' words, on any problem of this template. A config has only some."""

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

    def classic_layouts(self) -> Iterable[Config]:
        """Schedules that are each good for some shapes, and that a search would be slow to reach from each other."""
        return ()

    def serves(self, config: Config, sizes: Sequence[int]) -> bool:
        """Whether a range's variant may be used at these sizes. If so, it may at all smaller ones."""
        return True

    def describe(self, config: Config) -> list[str]:
        """The schedule in a few sentences."""
        return [", ".join(f"{name} is {spelt(value)}" for name, value in config.items()) + "."]

    def schedule(self, config: Config) -> Schedule:
        return Schedule(self.template, self.version, config)

    def owns(self, schedule: Schedule) -> bool:
        return (schedule.template, schedule.version) == (self.template, self.version)

    def adapt(self, config: Config) -> Config:
        """Makes a config that was meant for another problem legal for this one."""
        return self.repair({knob.name: knob.nearest(config.get(knob.name)) for knob in self.knobs})

    def lower(self, config: dict[str, Value], *names: str) -> bool:
        """Lowers the first of these knobs that can go lower, by one value."""
        knobs = {knob.name: knob for knob in self.knobs}
        for name in names:
            if place := knobs[name].places[config[name]]:
                config[name] = knobs[name].values[place - 1]
                return True
        return False

    def lower_to(self, config: dict[str, Value], name: str, needed: int) -> None:
        """Lowers a knob of powers of two for as long as it would still cover what is needed."""
        while int(config[name]) // 2 >= needed and self.lower(config, name):
            pass

    def best_guess(self, starts: Iterable[Config], free: Collection[str]) -> Config:
        """The analytic policy's choice: the best few of `starts`, each improved one of the `free` knobs at a time."""

        @functools.cache
        def repaired(items: tuple[tuple[str, Value], ...]) -> tuple[float, Config]:
            return self.estimate(config := self.repair(dict(items))), config

        def climb(start: tuple[float, Config]) -> tuple[float, Config]:
            speed, config = start
            for knob in [knob for knob in self.knobs if knob.name in free] * 2:
                changed = (repaired(tuple({**config, knob.name: value}.items())) for value in knob.values)
                # The policy is rough, so it leaves a classic choice only for a clear gain.
                if (best := max(changed, key=speed_of))[0] > 1.02 * speed:
                    speed, config = best
            return speed, config

        speed_of = operator.itemgetter(0)
        ranked = sorted(((self.estimate(one), one) for one in starts), key=speed_of, reverse=True)
        return max(map(climb, ranked[:3]), key=speed_of)[1]

    def sample(self, rng: random.Random) -> Config:
        return self.repair({knob.name: rng.choice(knob.values) for knob in self.knobs})

    def leftovers(self, rng: random.Random) -> Iterable[Config]:
        """Where to look when sampling finds nothing new. If all of these are taken, the space counts as used up."""
        return [self.sample(rng) for _ in range(_LEFTOVERS)]

    def mutate(self, config: Config, rng: random.Random) -> Config:
        return self.repair(self.vary(config, rng))

    def vary(self, config: Config, rng: random.Random) -> Config:
        """Changes one to three knobs, without regard for what is legal."""
        changed, free = dict(config), self.free_knobs
        for knob in rng.sample(free, min(len(free), rng.choice((1, 1, 1, 2, 2, 3)))):
            changed[knob.name] = knob.neighbour(config[knob.name], rng)
        return changed

    @functools.cached_property
    def free_knobs(self) -> list[Knob]:
        return [knob for knob in self.knobs if len(knob.values) > 1]

    @functools.cached_property
    def default_estimate(self) -> float:
        """Estimates over this one compare between workloads, as the model's labels do."""
        return self.estimate(self.default())

    def common_features(self, config: Config, **sizes: float) -> dict[str, float]:
        estimate = self.estimate(config)
        logs = {f"log_{name}": math.log2(size) for name, size in sizes.items()}
        return {**logs, "estimate": estimate, "estimate_over_default": estimate / self.default_estimate}

    def feature_names(self) -> list[str]:
        return sorted({*self.features(self.default()), *self.words})
