"""Reads an einsum's equation as numpy does: with or without an output, and with or without an ellipsis."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from tunefarm.core.errors import InputError

ELLIPSIS = "..."
MAX_INDICES = 24
TOO_MANY = f"the einsum has too many indices; use at most {MAX_INDICES}"
_TERM = r"([A-Za-z]*(?:\.\.\.[A-Za-z]*)?)"
_EQUATION = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")


def split_equation(equation: str) -> tuple[str, ...]:
    """The terms of `a`, of `b` and of the output."""
    found = _EQUATION.fullmatch("".join(str(equation).replace("\N{HORIZONTAL ELLIPSIS}", ELLIPSIS).split()))
    if not found:
        raise InputError(f"cannot read the einsum {equation!r}; write two operands in letters, as in 'mk,kn->mn'")
    a, b, out = found.groups()
    if out is None:
        once = sorted(letter for letter in string.ascii_letters if (a + b).count(letter) == 1)
        out = "".join([ELLIPSIS, *once] if ELLIPSIS in a + b else once)
    return a, b, out


def _spare_letters(terms: Sequence[str], count: int) -> str:
    spare = [letter for letter in string.ascii_uppercase + string.ascii_lowercase if letter not in "".join(terms)]
    if count > min(len(spare), MAX_INDICES):
        raise InputError(TOO_MANY)
    return "".join(spare[:count])


def spelt_out(terms: Sequence[str], axes: Sequence[int]) -> tuple[str, ...]:
    """Replaces the ellipsis by letters. It stands for `axes` axes in each operand, aligned at their ends."""
    letters = _spare_letters(terms, most := max(axes))
    return tuple(term.replace(ELLIPSIS, letters[most - own :]) for term, own in zip(terms, (*axes, most), strict=True))


def with_named_axes(terms: Sequence[str], sizes: Mapping[str, Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The size `...` gives the ellipsis its axes: one size, or several. Without it, the ellipsis has none."""
    if ELLIPSIS not in terms[0] + "," + terms[1]:
        return spelt_out(terms, (0, 0)), dict(sizes)
    named = dict(sizes)
    axes = named.pop(ELLIPSIS, ())
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    return spelt_out(terms, [len(axes)] * 2), dict(zip(_spare_letters(terms, len(axes)), axes, strict=True)) | named
