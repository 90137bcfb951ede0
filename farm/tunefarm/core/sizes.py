"""Reads and checks the numbers that users give. A size that has a range is a `Variable` with those bounds."""

import math
import numbers
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.index import Index, Variable, bounds, largest

BATCH, ROWS, QUERIES, KEYS = "batch_size", "num_rows", "num_queries", "num_keys"
"""The sizes that may have a range, as generated source and manifests name them."""
CAPACITY = "kv_capacity"
_MAX_PRODUCTS = 2**60
_MAX_RANGE_END = 2**31 - 1
_WHOLE = "[-+]?[0-9]{1,40}"


def positive_int(name: str, value: Any, least: int = 1) -> int:
    try:
        number = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = -1
    if number < least:
        raise InputError(f"{name} is {value!r}; give a whole number of {least} or more")
    return number


def positive_float(name: str, value: Any) -> float:
    """Rounded to float32, in its shortest spelling, so that a model's two formats give one workload."""
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 1e-37 < _saturated(value) < 1e38):
        raise InputError(f"{name} is {value!r}; give a number above 0 that fits float32")
    return float(str(np.float32(float(value))))


def _saturated(value: numbers.Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def checked_sizes(sizes: Mapping[str, Any], ranged: Mapping[str, str]) -> list[Index]:
    """`ranged` has those that may have a range, each with its variable's name."""
    if wrong := [name for name, size in sizes.items() if name not in ranged and is_range(size)]:
        listed = " and ".join(", ".join(ranged).rsplit(", ", 1))
        allowed = f"only {listed} can" if ranged else "no size of this workload can"
        raise InputError(f"size {wrong[0]} cannot have a range: {allowed}; give it one number")
    checked = [size_or_range(name, size, ranged.get(name, "")) for name, size in sizes.items()]
    if math.prod(map(largest, checked)) > _MAX_PRODUCTS:
        raise InputError("the problem is larger than any device's memory; use smaller sizes")
    return checked


def is_range(size: object) -> bool:
    return isinstance(size, range) or (isinstance(size, str) and ".." in size)


def size_or_range(name: str, size: Any, variable: str, least: int = 1) -> Index:
    """A range is Python's, or the text LO..HI. One that holds a single size is that size."""
    if not is_range(size):
        return positive_int(f"size {name}", size, least)
    if isinstance(size, range):
        if size.step != 1:
            raise InputError(f"size {name} is {size!r}; a range holds every size between its ends, so give no step")
        low, high, given = size.start, size.stop - 1, repr(size)
    elif ends := re.fullmatch(rf"\s*({_WHOLE})\s*\.\.\s*({_WHOLE})\s*", size):
        low, high, given = int(ends[1]), int(ends[2]), size
    else:
        raise InputError(f"size {name} is {size[:80]!r}; write a range as LO..HI, with both ends, as in 1..512")
    if low < least:
        raise InputError(f"size {name} is {given}, which starts below {least}; start it at {least} or more")
    if high < low:
        raise InputError(f"size {name} is {given}, which holds no size; give the smaller end first")
    if high > _MAX_RANGE_END:
        raise InputError(f"size {name} is {given}; a range may end at {_MAX_RANGE_END:,} at most")
    return low if low == high else Variable(variable, low, high)


def spelt_size(size: Index) -> int | str:
    """As a stored spec and the command line have it."""
    return size if isinstance(size, int) else "{}..{}".format(*bounds(size))


def named_sizes(words: Sequence[str]) -> dict[str, int]:
    return {name: read_size(name, text) for name, text in named_texts(words).items()}


def named_texts(words: Sequence[str]) -> dict[str, str]:
    texts = {}
    for word in words:
        name, _, text = word.rpartition("=")
        if not name:
            raise InputError(f"cannot read {word!r} as a size; write it as NAME=SIZE, as in m=64")
        if name in texts:
            raise InputError(f"size {name} is given twice; give it once")
        texts[name] = text
    return texts


def read_size(name: str, text: str) -> int:
    if not re.fullmatch(_WHOLE, text):
        raise InputError(f"size {name} is {text!r}; give a whole number of 1 or more")
    return int(text)


def read_size_or_range(name: str, text: str) -> int | str:
    """A range stays text, for its operator to check."""
    if re.fullmatch(r"[0-9]+\s*(-|:|\N{EN DASH}|\N{HORIZONTAL ELLIPSIS})\s*[0-9]+", text):
        raise InputError(f"size {name} is {text!r}; write a range as LO..HI, with two dots, as in 1..512")
    return text if is_range(text) else read_size(name, text)
