"""A space that is given as a list of configs. It holds no result, so a search may see all of it."""

import json
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from tunefarm.core.errors import InputError
from tunefarm.core.keys import canonical_json
from tunefarm.core.schedule import Config, Value

_MAX_BYTES = 128 << 20


@dataclass(frozen=True)
class Choices:
    values: Mapping[str, tuple[Value, ...]]
    """Each knob has its values here, in ascending order."""
    rows: tuple[tuple[int, ...], ...]
    """Each row holds indices into `values`. Rows are sorted, since a file's order might reveal which are fast."""

    @classmethod
    def of(cls, configs: Collection[Config]) -> Self:
        values = {name: tuple(sorted({config[name] for config in configs})) for name in next(iter(configs))}
        places = {name: {value: place for place, value in enumerate(own)} for name, own in values.items()}
        return cls(values, tuple(sorted(tuple(places[name][one[name]] for name in values) for one in configs)))

    def to_bytes(self) -> bytes:
        columns = zip(self.values.items(), zip(*self.rows, strict=True), strict=True)
        return zlib.compress(canonical_json([[name, values, places] for (name, values), places in columns]).encode())

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            columns = json.loads(zlib.decompressobj().decompress(content, _MAX_BYTES))
            if columns and all(_is_sound(*column) for column in columns):
                rows = tuple(zip(*(places for _, _, places in columns), strict=True))
                return cls({name: tuple(values) for name, values, _ in columns}, rows)
        except (zlib.error, ValueError, TypeError, OverflowError, RecursionError):
            pass
        raise InputError("a recording's list of schedules is damaged; send it again")


def _is_sound(name: object, values: list[Value], places: list[int]) -> bool:
    alike = all(isinstance(one, str) for one in values) or all(math.isfinite(one) for one in values)  # type: ignore[arg-type]
    return isinstance(name, str) and alike and bool(places) and set(places) == set(range(len(values)))
