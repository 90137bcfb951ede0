"""The index structure of a two-operand einsum: parsing it, and bringing it to one spelling."""

import math
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.index import Index, Variable, bounds
from tunefarm.core.operators.contraction.equations import (
    ELLIPSIS,
    MAX_INDICES,
    TOO_MANY,
    split_equation,
    with_named_axes,
)
from tunefarm.core.sizes import BATCH, ROWS, checked_sizes, spelt_size

_SCATTERED = "its batch or its rows vary in two indices that do not lie side by side; give one of them a single size"


@dataclass(frozen=True)
class Indices:
    """One letter for each dimension of the operands `a` and `b` and of the output."""

    a: str
    b: str
    out: str
    sizes: Mapping[str, int]
    lows: Mapping[str, int] = field(default_factory=dict)
    """The lower end of each index that has a range. Its upper end is in `sizes`."""

    @classmethod
    def parse(cls, equation: str, sizes: Mapping[str, Any]) -> "Indices":
        (a, b, out), sizes = with_named_axes(split_equation(equation), sizes)
        letters = list(dict.fromkeys(a + b))
        if max(len(letters), len(a), len(b)) > MAX_INDICES:
            raise InputError(TOO_MANY)
        for letter in out:
            if letter not in letters:
                raise InputError(f"output index {letter} is in neither operand of {equation!r}; remove it or add it")
            if out.count(letter) > 1:
                raise InputError(f"output index {letter} appears twice in {equation!r}; name it once")
        if missing := [letter for letter in letters if letter not in sizes]:
            raise InputError(f"no size for {', '.join(missing)}; give each index one, as in {missing[0]}=64")
        if unused := [name for name in sizes if name not in letters]:
            advice = f"give the ellipsis its sizes as {ELLIPSIS}=2,3" if ELLIPSIS in equation else "remove its size"
            raise InputError(f"{unused[0]!r} is not an index of {equation!r}; {advice}")
        checked = checked_sizes(sizes, {letter: letter for letter in out if letter in a})
        return cls(a, b, out, {}).resized(dict(zip(sizes, checked, strict=True)))

    def resized(self, sizes: Mapping[str, Index]) -> "Indices":
        ends = {letter: bounds(size) for letter, size in ({**self.ranged_sizes, **sizes}).items()}
        lows = {letter: low for letter, (low, high) in ends.items() if low < high}
        return replace(self, sizes={letter: high for letter, (_, high) in ends.items()}, lows=lows)

    @property
    def groups(self) -> dict[str, str]:
        """The indices that may have ranges."""
        return {BATCH: self.batch, ROWS: self.rows}

    @cached_property
    def ranged_sizes(self) -> Mapping[str, Index]:
        """The only index of its group to have a range is named for the group."""
        found: dict[str, Index] = dict(self.sizes)
        for name, group in self.groups.items() if self.lows else ():
            ranged = [letter for letter in group if letter in self.lows]
            for letter in ranged:
                found[letter] = Variable(letter if ranged[1:] else name, self.lows[letter], self.sizes[letter])
        return found

    @property
    def spelt_sizes(self) -> dict[str, int | str]:
        return {letter: spelt_size(size) for letter, size in self.ranged_sizes.items()}

    def ranged_shape(self, letters: str) -> list[Index]:
        return [self.ranged_sizes[letter] for letter in letters]

    def ranged_count(self, letters: str) -> Index:
        return math.prod(self.ranged_shape(letters))

    def with_group(self, name: str, size: Index) -> "Indices":
        """Gives the batch or the rows another size. If they have no index, one is put where it usually lies."""
        if size == self.ranged_count(letters := self.groups[name]):
            return self
        if size == 1 or len(letters) == 1:
            return self.resized(dict.fromkeys(letters, size))
        if letters:
            raise InputError(_SCATTERED)
        new = next(letter for letter in string.ascii_letters if letter not in self.sizes)

        def inserted(term: str) -> str:
            place = 0 if name == BATCH else len(term) - len(term.lstrip(self.batch))
            return term[:place] + new + term[place:]

        b = inserted(self.b) if name == BATCH else self.b
        return replace(self, a=inserted(self.a), b=b, out=inserted(self.out), sizes={**self.sizes, new: 1}).resized(
            {new: size}
        )

    def check_ranges(self) -> None:
        """A kernel takes one size for its batch and one for its rows."""
        if any(len(self.lows.keys() & set(group)) > 1 for group in self.groups.values()):
            raise InputError(_SCATTERED)

    @property
    def equation(self) -> str:
        return f"{self.a},{self.b}->{self.out}"

    @property
    def batch(self) -> str:
        return "".join(letter for letter in self.out if letter in self.a and letter in self.b)

    @property
    def rows(self) -> str:
        return "".join(letter for letter in self.out if letter not in self.b)

    @property
    def columns(self) -> str:
        return "".join(letter for letter in self.out if letter not in self.a)

    @property
    def summed(self) -> str:
        return "".join(letter for letter in dict.fromkeys(self.a + self.b) if letter not in self.out)

    def shape(self, letters: str) -> tuple[int, ...]:
        return tuple(self.sizes[letter] for letter in letters)

    def count(self, letters: str) -> int:
        return math.prod(self.shape(letters))

    def renamed(self) -> "Indices":
        """The same structure with the letters a, b, c… in order of first use."""
        names = dict(zip(dict.fromkeys(self.a + self.b), string.ascii_lowercase, strict=False))
        a, b, out = ("".join(names[letter] for letter in term) for term in (self.a, self.b, self.out))
        lows = {name: self.lows[letter] for letter, name in names.items() if letter in self.lows}
        return Indices(a, b, out, {name: self.sizes[letter] for letter, name in names.items()}, lows)

    def simplified(self, keep: str = "") -> "Indices":
        """Drops indices of size 1 and joins those that are neighbours everywhere. Those in `keep` stay as they are."""
        terms, sizes, lows = self.equation, dict(self.sizes), {**self.sizes, **self.lows}
        for letter in self.sizes:
            if sizes[letter] == 1 and letter not in keep:
                terms = terms.replace(letter, "")
        for inner in self.sizes:
            position = terms.find(inner)
            outer = terms[position - 1] if position > 0 else inner
            separate = outer == inner or outer not in sizes or inner in keep or outer in keep
            if not separate and terms.count(outer + inner) == terms.count(outer) == terms.count(inner):
                terms = terms.replace(inner, "")
                sizes[outer] *= sizes[inner]
                lows[outer] *= lows[inner]
        a, b, out = re.split(",|->", terms)
        return Indices(a, b, out, sizes, {letter: low for letter, low in lows.items() if low < sizes[letter]}).renamed()

    def __hash__(self) -> int:
        return hash((self.equation, self.shape(self.a + self.b)))
