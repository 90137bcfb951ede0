"""Reads and checks the numbers that users give."""

import math
import numbers
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError

_MAX_PRODUCTS = 2**60


def positive_int(name: str, value: Any) -> int:
    try:
        number = 0 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = 0
    if number < 1:
        raise InputError(f"{name} is {value!r}; give a whole number of 1 or more")
    return number


def positive_float(name: str, value: Any) -> float:
    """Rounded to float32, in its shortest spelling, so that a model's two formats give one workload."""
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 1e-37 < float(value) < 1e38):
        raise InputError(f"{name} is {value!r}; give a number above 0 that fits float32")
    return float(str(np.float32(float(value))))


def checked_sizes(**sizes: Any) -> list[int]:
    checked = [positive_int(f"size {name}", size) for name, size in sizes.items()]
    if math.prod(checked) > _MAX_PRODUCTS:
        raise InputError("the problem is larger than any device's memory; use smaller sizes")
    return checked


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
    if not re.fullmatch(r"[-+]?[0-9]{1,40}", text):
        raise InputError(f"size {name} is {text!r}; give a whole number of 1 or more")
    return int(text)
