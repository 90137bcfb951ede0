"""Finds the run time in a T4 result or in an entry of a Kernel Tuner cache, and the unit that is stated for it.

The statement nearest to a number counts: the number's own text, then its measurement, its result, and the file.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunefarm.core.custom.fields import as_kind, plain_key
from tunefarm.formats.recordings.units import MILLISECOND_US, agreed_us, is_run_time, name_and_unit, unit_us

_NO_UNIT = ("", "-", "none", "n/a")
_SAMPLES = ("runtimes", "times")
_MAX_DEPTH = 4

_plain = functools.lru_cache(maxsize=4096)(plain_key)


@dataclass(frozen=True)
class Time:
    value: Any
    """It is a number, a list of samples, text such as `60 us`, or a word for a failure."""
    unit_us: float
    name: str


def lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {_plain(key): value for key, value in table.items()}


def stated_units(table: Mapping[str, Any]) -> list[str]:
    """Returns what the table says that its times are in, as `timeunit`, `unit` or `units`."""
    found = []
    for key in _unit_keys(tuple(table)):
        if isinstance(given := table[key], dict):
            found += [str(unit) for name, unit in given.items() if is_run_time(name) or _plain(name) in _SAMPLES]
        elif str(given).strip().lower() not in _NO_UNIT:
            found.append(str(given))
    return found


def file_units(document: Mapping[str, Any], depth: int = 0) -> list[str]:
    """Looks through all but the results. Deep in the metadata, a `unit` is that of a fan or a clock."""
    found = stated_units({key: one for key, one in document.items() if depth < 2 or _plain(key).startswith("time")})
    for key, value in document.items():
        if isinstance(value, dict) and depth < _MAX_DEPTH and _plain(key) not in ("cache", "tuneparams"):
            found += file_units(value, depth + (1 if _plain(key) in ("metadata", "general") else 2))
    return found


def cache_time(entry: Mapping[str, Any], knobs: frozenset[str], units: list[str]) -> Time | None:
    name, units_keys = _cache_keys(tuple(entry), knobs)
    if name is None:
        return None
    own = [name_and_unit(name)[1], *stated_units({key: entry[key] for key in units_keys})]
    return Time(entry[name], agreed_us(*own) or agreed_us(*units) or MILLISECOND_US, name)


def t4_time(result: Mapping[str, Any], objectives: list[str], units: list[str]) -> Time | None:
    """Takes the measurement named `time`, or else an objective or a measurement that is a run time, or the samples."""
    units, measured = stated_units(result) or units, list(map(lowered, result.get("measurements") or ()))
    ranks = [_rank(str(one.get("name")), tuple(stated_units(one)), tuple(objectives)) for one in measured]
    if any(ranks):
        table = measured[ranks.index(max(ranks))]
        name, value = str(table["name"]), table["value"]
    else:
        table = result.get("times") or {}
        name = next((key for key in table if name_and_unit(key)[0] in _SAMPLES and table[key]), "")
        if not name:
            return None
        value = table[name]
    scale = agreed_us(name_and_unit(name)[1], *stated_units(table)) or agreed_us(*units)
    first = value[0] if isinstance(value, list) and value else value
    if scale is None and isinstance(as_kind(first, float), int | float):
        times = result.get("times") or {}
        others = [unit for one in (*measured, times) for unit in stated_units(one)]
        others += [name_and_unit(key)[1] for key in times]
        if other := next((unit for unit in others if unit_us(unit) not in (None, MILLISECOND_US)), None):
            raise ValueError(f"has no unit for its {name[:40]}, and has other times in {other!r}")
    return Time(value, scale or MILLISECOND_US, name)


@functools.lru_cache(maxsize=4096)
def _rank(name: str, units: tuple[str, ...], objectives: tuple[str, ...]) -> int:
    """A measurement that cannot stand for the run time gets 0."""
    stem, in_time = name_and_unit(name)[0], any(map(unit_us, units))
    is_objective = _plain(name) in map(_plain, objectives)
    if stem in ("time", "runtime"):
        return 4 if is_objective else 3
    if is_run_time(name):
        return 2 if is_objective else 1
    other_work = ("compil", "build", "overhead", "framework", "strategy", "search", "valid", "verif", "benchmark")
    return 2 if is_objective and in_time and not any(word in stem for word in other_work) else 0


@functools.lru_cache(maxsize=256)
def _unit_keys(keys: tuple[str, ...]) -> list[str]:
    names = ("", "time", "times", "timing", "runtime", "runtimes", "duration")
    return [key for key in keys if _plain(key).removesuffix("s") in (f"{name}unit" for name in names)]


@functools.lru_cache(maxsize=256)
def _cache_keys(keys: tuple[str, ...], knobs: frozenset[str]) -> tuple[str | None, list[str]]:
    """Returns the key of an entry's time, and those that state its unit."""
    others = tuple(key for key in keys if key not in knobs)
    names = [key for key in others if _plain(key) == "time"] + list(filter(is_run_time, others))
    names += [key for key in others if name_and_unit(key)[0] in _SAMPLES]
    return next(iter(names), None), _unit_keys(others)
