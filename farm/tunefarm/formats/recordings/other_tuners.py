"""Reads a Kernel Tuner cache or T4 results."""

import json
import math
import re
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefarm.core.custom.fields import Fields, as_kind, plain_key
from tunefarm.core.errors import InputError
from tunefarm.core.recording import Row
from tunefarm.core.schedule import Value
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.formats.recordings.result_times import Time, cache_time, file_units, lowered, stated_units, t4_time
from tunefarm.formats.recordings.units import agreed_us, is_run_time, number_and_unit
from tunefarm.formats.text import parse_json, tidied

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
_KEYS = ("cache", "results", "tune_params_keys", "kernel_name", "device_name", "problem_size", "metadata")
_MAX_KNOBS = 256
_Pairs = list[tuple[dict[str, Any], Measurement]]


def read_results(path: Path, text: str) -> tuple[Mapping[str, str], list[Row]]:
    """Returns the kernel, the device and the shape, where the file names them, and the file's rows."""
    document = _parse(path, text)
    try:
        if isinstance(document, dict) and "ConfigurationSpace" in document:
            raise InputError("it is a T1 job, and holds no results; `tunefarm tune` takes it")
        top = Fields(document, "", _KEYS, open_ended=True)
        about = Fields(top.get("metadata", default={}), "metadata", _KEYS[3:6], open_ended=True)
        units = file_units(document)
        if "cache" in top:
            objectives = _objectives(lowered(document).get("objective"))
            pairs = _cache_rows(top.get("cache", dict), top.each("tune_params_keys", str), objectives, units)
        elif "results" in top:
            pairs, objectives = _t4_rows(top.get("results", list), units)
        else:
            raise InputError("it has neither a cache nor results; name a Kernel Tuner cache, or T4 results")
        names = {key: source.get(key) for source in (about, top) for key in _KEYS[3:6] if key in source}
        size = names.get("problem_size", [])
        extents = (as_kind(one, int) for one in (size if isinstance(size, list) else [size]))
        names["problem_size"] = "x".join(map(str, extents))
        names, rows = {key: tidied(str(value)) for key, value in names.items()}, _rows(pairs)
        for key in (key for key, name in names.items() if not name.replace("\u200d", "").isprintable()):
            raise InputError(f"its {key} is {names[key][:80]!r}; remove the control characters")
        if others := [name for name in objectives if not is_run_time(name)]:
            warnings.warn(f"{path} was tuned for {others[0][:40]!r}, but only its run times are read", stacklevel=2)
        return names, rows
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


def _cache_rows(cache: Mapping[str, Any], knobs: Sequence[str], objectives: list[str], units: list[str]) -> _Pairs:
    """Older files have the word for a failure in place of the objective's value."""
    pairs, named, marks = [], frozenset(knobs), ("__error__", *objectives)
    for key, entry in cache.items():
        try:
            config = {name: entry[name] if name in entry else lowered(entry)[plain_key(name)] for name in knobs}
            word = next((entry[mark] for mark in marks if isinstance(entry.get(mark), str) and entry[mark]), "")
            if word and (entry.get("__error__") or plain_key(word) in _FAILURES):
                pairs.append((config, _failure(word)))
            else:
                pairs.append((config, _result(cache_time(entry, named, units), objectives)))
        except (KeyError, AttributeError, ValueError, TypeError, OverflowError) as error:
            raise InputError(f"the entry {key[:80]!r} {_cause(error)}; fix it, or remove it") from None
    return pairs


def _t4_rows(results: Sequence[Any], units: list[str]) -> tuple[_Pairs, list[str]]:
    """Also returns the objectives that were not read."""
    pairs, unread = [], dict[str, None]()
    for number, result in enumerate(results, 1):
        try:
            own = lowered(result)
            config, word = dict(own["configuration"].items()), own.get("invalidity", "correct")
            if word != "correct" and plain_key(word) != "correct":
                pairs.append((config, _failure(word)))
            elif as_kind(own.get("correctness"), int, float, bool) == 0:
                pairs.append((config, _FAILURES["correctness"]))
            else:
                time = t4_time(own, objectives := _objectives(own.get("objectives")), units)
                pairs.append((config, _result(time, objectives)))
                unread.update((name, None) for name in objectives if time and name.lower() != time.name.lower())
        except (KeyError, AttributeError, ValueError, TypeError, OverflowError) as error:
            raise InputError(f"result {number} {_cause(error)}; fix it, or remove it") from None
    return pairs, list(unread)


def _objectives(given: Any) -> list[str]:
    return [one for one in (given if isinstance(given, list) else [given]) if isinstance(one, str) and one]


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"has no {error}"
    return str(error) if isinstance(error, ValueError) else "is malformed"


def _failure(word: Any) -> Measurement:
    if (failure := _FAILURES.get(plain_key(word))) is None:
        raise ValueError(f"has the outcome {repr(word)[:40]}, which is no known failure")
    return failure


def _result(time: Time | None, objectives: Sequence[str]) -> Measurement:
    if time is None:
        other = next((f", only the objective {name[:40]!r}" for name in objectives if not is_run_time(name)), "")
        raise ValueError(f"has no run time{other}")
    if isinstance(time.value, str) and plain_key(time.value) in _FAILURES:
        return _failure(time.value)
    if type(time.value) in (int, float) and 1e19 < time.value < math.inf:  # Old files mark a failure with a huge time.
        return _FAILURES["runtime"]
    if isinstance(time.value, list) and time.value:
        latency_us = statistics.median(_microseconds(one, time.unit_us) for one in time.value)
    else:
        latency_us = _microseconds(time.value, time.unit_us)
    if not 1e-6 < latency_us < 1e12:
        raise _no_time(time.value)
    return Measurement(Outcome.OK, (latency_us,))


def _microseconds(given: Any, unit_us: float) -> float:
    value = given
    if isinstance(value, dict):
        value, unit_us = lowered(value)["value"], agreed_us(*stated_units(value)) or unit_us
    if isinstance(value, str):
        number, unit = number_and_unit(value)
        value, unit_us = as_kind(number, float), agreed_us(unit) or unit_us
    if type(value) not in (int, float) or math.isnan(value):
        raise _no_time(given)
    return float(value * unit_us)


def _no_time(value: Any) -> ValueError:
    return ValueError(f"has {repr(value)[:40]} for its time, which is neither a time nor a known failure")


def _rows(pairs: _Pairs) -> list[Row]:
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
    if kinds <= {str, int} and all(re.fullmatch(" *(0|-?[1-9][0-9]{0,17}) *", str(one)) for one in set(values)):
        return list(map(int, values))
    words = [tidied(one) if isinstance(one, str) else json.dumps(one) for one in values]
    if not all(len(word) <= 200 and word.isprintable() for word in set(words)):
        raise InputError(f"{name} has a value that is too long, or is not plain text; shorten it")
    return words
