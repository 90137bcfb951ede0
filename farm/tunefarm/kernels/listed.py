"""The space of a recording: the configs that it lists, of a kernel of which only the knobs' names are known."""

import functools
import itertools
import math
import random
import re

import numpy as np

from tunefarm.core.choices import Choices
from tunefarm.core.keys import canonical_json
from tunefarm.core.recording import Recorded
from tunefarm.core.schedule import Config, Entrypoint, Resources
from tunefarm.kernels.space import Knob, Source, Space, is_odd_size, knob_features

_WARP = 32
_ODD_PENALTY = 0.6
_MOST_PRODUCT = 1e15
_MOST_PAIRED = 8
_MOST_WORDS = 64
_TRIES = 6


class ListedSpace(Space):
    version = 1
    has_baseline = False

    def __init__(self, workload: Recorded, choices: Choices) -> None:
        """Features do not depend on the choices, so an empty list will do for training."""
        self.template, self._rows = f"recording.{workload.kernel}", choices.rows
        self.knobs = tuple(Knob(name, values) for name, values in choices.values.items())
        self._listed = set(choices.rows)
        worded = (knob for knob in self.knobs if isinstance(knob.values[0], str))
        self.words = [f"knob:{knob.name.lower()}={word}" for knob in worded for word in knob.values[:_MOST_WORDS]]
        self._sizes = {f"size_{number}": float(size) for number, size in enumerate(workload.extents)}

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

    def adapt(self, config: Config) -> Config:
        values = {name.lower(): value for name, value in config.items()}
        return self.repair({knob.name: knob.nearest(values.get(knob.name.lower())) for knob in self.knobs})

    def estimate(self, config: Config) -> float:
        """With nothing known of the kernel: hardware likes powers of two."""
        return 1 - _ODD_PENALTY * sum(is_odd_size(value) for value in config.values()) / len(config)

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        plain = dict(zip(_plain_names(tuple(config)), config.values(), strict=True))
        sizes = {name: max(1.0, value) for name, value in plain.items() if not isinstance(value, str)}
        # With the prefix, no knob's name can be taken for another feature's, or for an output's.
        features = {**self._sizes, **{f"knob:{name}": value for name, value in knob_features(plain).items()}}
        features.update((f"odd:{name}", is_odd_size(size)) for name, size in sizes.items())
        kin = _kin(tuple(sizes)).items()
        products = {word: min(_MOST_PRODUCT, math.prod([sizes[name] for name in names])) for word, names in kin}
        for word, product in products.items():
            features[f"product:{word}"] = product
            features[f"warp_use:{word}"] = product / (_WARP * math.ceil(product / _WARP))
        for one, other in itertools.combinations(list(products)[:_MOST_PAIRED], 2):
            features[f"product:{one}*{other}"] = products[one] * products[other]
        return {**features, "estimate": self.estimate(config)}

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


@functools.lru_cache(maxsize=64)
def _plain_names(names: tuple[str, ...]) -> list[str]:
    """Recordings of one kernel pool whatever the letter case of their headings."""
    return [name.lower() for name in names]


@functools.lru_cache(maxsize=64)
def _kin(names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Knobs whose names share a word, since their product is often what counts: block_x times block_y is threads."""
    words = {name: set(re.findall("[a-z]+|[0-9]+", name)) for name in names}
    groups = {
        tuple(name for name in names if word in words[name]): word for word in sorted(set().union(*words.values()))
    }
    return {word: group for group, word in groups.items() if len(group) > 1}
