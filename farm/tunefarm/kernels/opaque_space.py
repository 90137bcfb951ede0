"""The space of a kernel of which only the knobs' names and values are known, with its estimate and features."""

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence

from tunefarm.core.schedule import Config, Resources, Value
from tunefarm.core.workload import Workload
from tunefarm.kernels.space import Knob, Space, is_odd_size, knob_features

_WARP = 32
_ODD_PENALTY = 0.6
_CENTRE, _OFF_CENTRE_PENALTY = 0.4, 1.2
_MAX_PRODUCT = 1e15
_MAX_PAIRED = 8
_MAX_WORDS = 64


class OpaqueSpace(Space):
    """Its features do not depend on the lists of values, so trials from any lists can be pooled."""

    version, opaque = 1, True

    def __init__(self, template: str, workload: Workload, values: Mapping[str, Sequence[Value]]) -> None:
        self.template, self.knobs = template, tuple(Knob(name, tuple(own)) for name, own in values.items())
        worded = (knob for knob in self.knobs if isinstance(knob.values[0], str))
        self.words = [f"knob:{knob.name.lower()}={word}" for knob in worded for word in knob.values[:_MAX_WORDS]]
        self._sizes = {f"size_{number}": float(size) for number, size in enumerate(workload.extents)}

    def adapt(self, config: Config) -> Config:
        values = {name.lower(): value for name, value in config.items()}
        return self.repair({knob.name: knob.nearest(values.get(knob.name.lower())) for knob in self.knobs})

    def estimate(self, config: Config) -> float:
        """Nothing is known of the kernel, but a block or a tile is seldom best at its smallest or its largest."""
        places = [(_log_product(config, names) - low) / (high - low) for names, low, high in self._products]
        off_centre = sum((place - _CENTRE) ** 2 for place in places) / max(1, len(places))
        return _power_of_two_score(config) * math.exp(-_OFF_CENTRE_PENALTY * off_centre)

    @functools.cached_property
    def _products(self) -> list[tuple[tuple[str, ...], float, float]]:
        """Each group of related knobs, with the logarithms of its least and its greatest product."""
        numeric = [knob for knob in self.free_knobs if not isinstance(knob.values[0], str)]
        names = {knob.name.lower(): knob.name for knob in numeric}
        groups = [tuple(map(names.__getitem__, group)) for group in _related_knobs(tuple(names)).values()]
        least, greatest = ({knob.name: knob.values[end] for knob in numeric} for end in (0, -1))
        spans = [(group, _log_product(least, group), _log_product(greatest, group)) for group in groups]
        return [(group, low, high) for group, low, high in spans if high > low]

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        plain = dict(zip(_lower_case(tuple(config)), config.values(), strict=True))
        sizes = {name: max(1.0, value) for name, value in plain.items() if not isinstance(value, str)}
        # With the prefix, no knob's name can be taken for another feature's, or for an output's.
        features = {**self._sizes, **{f"knob:{name}": value for name, value in knob_features(plain).items()}}
        features.update((f"odd:{name}", is_odd_size(size)) for name, size in sizes.items())
        related = _related_knobs(tuple(sizes)).items()
        products = {word: min(_MAX_PRODUCT, math.prod([sizes[name] for name in names])) for word, names in related}
        for word, product in products.items():
            features[f"product:{word}"] = product
            features[f"warp_use:{word}"] = product / (_WARP * math.ceil(product / _WARP))
        for one, other in itertools.combinations(list(products)[:_MAX_PAIRED], 2):
            features[f"product:{one}*{other}"] = products[one] * products[other]
        return {**features, "estimate": _power_of_two_score(config)}


def _power_of_two_score(config: Config) -> float:
    """Scores a config by its share of sizes that are powers of two, which suit hardware."""
    return 1 - _ODD_PENALTY * sum(is_odd_size(value) for value in config.values()) / len(config)


def _log_product(config: Config, names: Sequence[str]) -> float:
    return sum(math.log(max(1.0, float(config[name]))) for name in names)


@functools.lru_cache(maxsize=64)
def _lower_case(names: tuple[str, ...]) -> list[str]:
    """Recordings of one kernel pool whatever the letter case of their headings."""
    return [name.lower() for name in names]


@functools.lru_cache(maxsize=64)
def _related_knobs(names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Knobs whose names share a word, since their product is often what counts: block_x times block_y is threads."""
    words = {name: set(re.findall("[a-z]+|[0-9]+", name)) for name in names}
    groups = {
        tuple(name for name in names if word in words[name]): word for word in sorted(set().union(*words.values()))
    }
    return {word: group for group, word in groups.items() if len(group) > 1}
