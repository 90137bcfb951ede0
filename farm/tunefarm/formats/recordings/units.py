"""Units of time, and the names of run times, as files of results spell them."""

import functools
import re
import unicodedata

_SECONDS = "(s|secs?|seconds?)"
_UNITS_US = {
    f"(p|pico){_SECONDS}": 1e-6,
    f"(n|nano){_SECONDS}": 1e-3,
    f"(u|\u03bc|mu|micro|mikro){_SECONDS}": 1.0,
    f"(m|mill?i){_SECONDS}": 1e3,
    _SECONDS: 1e6,
    "mins?|minutes?": 6e7,
    "h|hrs?|hours?": 3.6e9,
}
_QUALIFIER = "(total|kernel|gpu|cpu|device|exec|execution|run|running|elapsed|wall|clock|mean|median|avg|average)"
_RUN_TIME = re.compile(f"{_QUALIFIER}*(time|duration|latency|elapsed){_QUALIFIER}?")
_QUANTITY = re.compile(r"(.*[0-9.])\s*([^\W\d_][^\d]*)")
MILLISECOND_US = 1e3
CHOICES = "ns, us, ms or s"


def words_in(name: str) -> list[str]:
    """Splits `Time (µs)`, `time_us` and `timeUs` alike, into words in lower case."""
    spaced = re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+", spaced.lower())


@functools.lru_cache(maxsize=4096)
def unit_us(unit: str) -> float | None:
    """Returns the microseconds in one of the unit, or None if it is no unit of time. `1/s` and `s^-1` are none."""
    if len(unit) > 40 or re.search(r"/.*\w", unit):
        return None
    word = "".join(words_in(unit))
    return next((scale for pattern, scale in _UNITS_US.items() if re.fullmatch(pattern, word)), None)


@functools.lru_cache(maxsize=4096)
def name_and_unit(name: str) -> tuple[str, str]:
    """Splits a unit of time off the end of a name: `Run time in ms` gives `runtime` and `ms`."""
    words = words_in(name[:200])
    if len(words) > 2 and words[-1].startswith("sec") and unit_us("".join(words[-2:])):
        words[-2:] = ["".join(words[-2:])]
    if len(words) > 1 and unit_us(words[-1]):
        return "".join(words[: -2 if words[-2] == "in" else -1]), words[-1]
    return "".join(words), ""


def is_run_time(name: str) -> bool:
    """Says whether the name is one for the time that a kernel ran, and not, say, for the time that it compiled."""
    return bool(_RUN_TIME.fullmatch(name_and_unit(name)[0]))


def number_and_unit(text: str) -> tuple[str, str]:
    """Splits `1.25 ms`. Text that does not end in a word after a number is returned whole."""
    found = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", text).strip()) if len(text) < 80 else None
    return (found[1].strip(), found[2]) if found else (text, "")


def agreed_us(*units: str) -> float | None:
    """Returns the scale of the units that are stated for one time, or None if all are empty."""
    stated = [unit for unit in units if unit]
    for unit in stated:
        if not unit_us(unit):
            raise ValueError(f"has its time in {unit[:40]!r}, which is no unit of time such as {CHOICES}")
        if unit_us(unit) != unit_us(stated[0]):
            raise ValueError(f"has its time both in {stated[0]!r} and in {unit!r}")
    return unit_us(stated[0]) if stated else None
