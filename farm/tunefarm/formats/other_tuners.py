"""Reads a Kernel Tuner cache or T4 results."""

import functools
import json
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefarm.core.custom.fields import Fields
from tunefarm.core.errors import InputError
from tunefarm.core.recording import Row
from tunefarm.core.schedule import Value
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.formats.text import parse_json

KERNEL_TUNER_FAILURES = {
    "CompilationFailedConfig": Outcome.COMPILE_ERROR,
    "RuntimeFailedConfig": Outcome.LAUNCH_ERROR,
    "InvalidConfig": Outcome.INVALID,
    "ErrorConfig": Outcome.LAUNCH_ERROR,
}
T4_FAILURES = {
    "compile": Outcome.COMPILE_ERROR,
    "runtime": Outcome.LAUNCH_ERROR,
    "constraints": Outcome.INVALID,
    "timeout": Outcome.RUN_TIMEOUT,
    "correctness": Outcome.WRONG_RESULT,
}
_FAILURES = {
    word.lower(): Measurement(outcome, message=f"recorded as {word}")
    for word, outcome in (KERNEL_TUNER_FAILURES | T4_FAILURES).items()
}
_UNITS_US = {
    "s|sec(ond)?s?": 1e6,
    "ms|mill?isec(ond)?s?": 1e3,
    "[uµ]s|microsec(ond)?s?": 1.0,
    "ns|nanosec(ond)?s?": 1e-3,
}
_KEYS = ("cache", "results", "tune_params_keys", "kernel_name", "device_name", "problem_size", "metadata")
_MAX_KNOBS = 256


def read_results(path: Path, text: str) -> tuple[Mapping[str, str], list[Row]]:
    """Returns the kernel, the device and the shape, where the file names them, and the file's rows."""
    document = _parse(path, text)
    try:
        if isinstance(document, dict) and "ConfigurationSpace" in document:
            raise InputError("it is a T1 job, and holds no results; `tunefarm tune` takes it")
        top = Fields(document, "", _KEYS, open_ended=True)
        about = Fields(top.get("metadata", default={}), "metadata", (*_KEYS[3:6], "timeunit"), open_ended=True)
        if "cache" in top:
            pairs = _cache_rows(top.get("cache", dict), top.each("tune_params_keys", str))
        elif "results" in top:
            pairs = _t4_rows(top.get("results", list), about.get("timeunit", str, default="ms"))
        else:
            raise InputError("it has neither a cache nor results; name a Kernel Tuner cache, or T4 results")
        names = {key: source.get(key) for source in (about, top) for key in _KEYS[3:6] if key in source}
        size = names.get("problem_size", [])
        names["problem_size"] = "x".join(map(str, size if isinstance(size, list) else [size]))
        return {key: str(value) for key, value in names.items()}, _rows(pairs)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(path: Path, text: str) -> Any:
    """Parses the JSON, even where an interrupted run left its cache open after an entry or inside one."""
    try:
        return parse_json(path, text)
    except InputError:
        start = re.search(r'"cache"\s*:\s*\{', text, re.IGNORECASE)
        end = len(text)
        for _ in range(3 if start else 0):
            end = text.rfind("}", 0, end)
            try:
                document = parse_json(path, text[: end + 1] + "}}")
            except InputError:
                continue
            if start and end > start.end() and text.count("}", end + 1) <= 1:
                return document
        raise


def _cache_rows(cache: Mapping[str, Any], knobs: Sequence[str]) -> list[tuple[dict[str, Any], Measurement]]:
    pairs = []
    for key, entry in cache.items():
        try:
            time = entry.get("__error__") or (entry["time"] if "time" in entry else _any_case(entry, "time"))
            pairs.append(
                ({name: entry[name] if name in entry else _any_case(entry, name) for name in knobs}, _result(time, 1e3))
            )
        except (KeyError, AttributeError, ValueError, OverflowError) as error:
            raise InputError(f"the entry {key[:80]!r} {_cause(error)}; fix it, or remove it") from None
    return pairs


def _t4_rows(results: Sequence[Any], unit: str) -> list[tuple[dict[str, Any], Measurement]]:
    pairs = []
    for number, result in enumerate(results, 1):
        try:
            own = {key.lower(): value for key, value in result.items()}
            if (word := own.get("invalidity", "correct").lower()) == "correct" and own.get("correctness") == 0:
                word = "correctness"
            pairs.append(
                (dict(own["configuration"].items()), _result(*_t4_time(own, unit) if word == "correct" else (word, 1)))
            )
        except (KeyError, AttributeError, ValueError, TypeError, OverflowError) as error:
            raise InputError(f"result {number} {_cause(error)}; fix it, or remove it") from None
    return pairs


def _t4_time(result: Mapping[str, Any], unit: str) -> tuple[Any, float]:
    for measurement in result.get("measurements", ()):
        own = {key.lower(): value for key, value in measurement.items()}
        if (own.get("name") or "").strip().lower() in ("time", "runtime"):
            return own["value"], _unit_us(own.get("unit") or unit)
    return _any_case(result["times"], "runtimes"), _unit_us(unit)


@functools.cache
def _unit_us(unit: str) -> float:
    for pattern, scale in _UNITS_US.items():
        if re.fullmatch(pattern, unit.strip().lower()):
            return scale
    raise ValueError(f"has its time in {unit[:40]!r}, which is no known unit")


def _any_case(table: Mapping[str, Any], name: str) -> Any:
    return {key.lower(): value for key, value in table.items()}[name.lower()]


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"has no {error}"
    return str(error) if isinstance(error, ValueError) else "is malformed"


def _result(time: Any, unit_us: float) -> Measurement:
    if isinstance(time, str) and time.lower() in _FAILURES:
        return _FAILURES[time.lower()]
    if isinstance(time, list) and time and all(type(one) in (int, float) for one in time):
        time = statistics.median(time)
    if type(time) in (int, float) and time > 1e19 and time != math.inf:  # Old files mark a failure with a huge time.
        return _FAILURES["runtime"]
    if not (type(time) in (int, float) and 1e-6 < time * unit_us < 1e12):
        raise ValueError(f"has {repr(time)[:40]} for its time, which is neither a time nor a known failure")
    return Measurement(Outcome.OK, (time * unit_us,))


def _rows(pairs: Sequence[tuple[dict[str, Any], Measurement]]) -> list[Row]:
    if not (pairs and 0 < len(pairs[0][0]) <= _MAX_KNOBS):
        raise InputError("it has no finished trial with parameters; name another file")
    names = list(pairs[0][0])
    for number, (config, _) in enumerate(pairs, 1):
        if config.keys() != pairs[0][0].keys():
            raise InputError(f"result {number} has other parameters than the first; keep one kernel's results")
    columns = [_column(name, [config[name] for config, _ in pairs]) for name in names]
    configs = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
    return list(map(Row, range(len(pairs)), configs, (result for _, result in pairs)))


def _column(name: str, values: list[Any]) -> Iterable[Value]:
    """Gives a column one type: all numbers, all booleans, or else all strings."""
    kinds = set(map(type, values))
    if not (0 < len(name) <= 200 and name.isprintable()):
        raise InputError(f"{name[:40]!r} cannot be a parameter's name")
    if kinds == {bool}:
        return values
    if kinds <= {int, float}:
        if not all(abs(one) < 1e30 for one in set(values)):
            raise InputError(f"{name} has a value that is not a finite number; fix it")
        return values if kinds == {int} else [int(one) if one == int(one) else one for one in values]
    if kinds == {str} and all(re.fullmatch("0|-?[1-9][0-9]{0,17}", one) for one in set(values)):
        return list(map(int, values))
    words = [one if isinstance(one, str) else json.dumps(one) for one in values]
    if not all(len(word) <= 200 and word.isprintable() for word in set(words)):
        raise InputError(f"{name} has a value that is too long, or is not plain text; shorten it")
    return words
