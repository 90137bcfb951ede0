"""The index structure of a two-operand einsum: parsing it, and bringing it to one spelling."""

import math
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.sizes import checked_sizes

_EQUATION = re.compile(r"([A-Za-z]*),([A-Za-z]*)(?:->([A-Za-z]*))?")
_MAX_INDICES = 24


@dataclass(frozen=True)
class Indices:
    """One letter for each dimension of the operands `a` and `b` and of the output."""

    a: str
    b: str
    out: str
    sizes: Mapping[str, int]

    @classmethod
    def parse(cls, equation: str, sizes: Mapping[str, Any]) -> "Indices":
        found = _EQUATION.fullmatch("".join(str(equation).split()))
        if not found:
            raise InputError(f"cannot read the einsum {equation!r}; write two operands in letters, as in 'mk,kn->mn'")
        a, b, out = found.groups()
        letters = list(dict.fromkeys(a + b))
        if out is None:
            out = "".join(sorted(letter for letter in letters if (a + b).count(letter) == 1))
        if max(len(letters), len(a), len(b)) > _MAX_INDICES:
            raise InputError(f"the einsum has too many indices; use at most {_MAX_INDICES}")
        for letter in out:
            if letter not in letters:
                raise InputError(f"output index {letter} is in neither operand of {equation!r}; remove it or add it")
            if out.count(letter) > 1:
                raise InputError(f"output index {letter} appears twice in {equation!r}; name it once")
        if missing := [letter for letter in letters if letter not in sizes]:
            raise InputError(f"no size for {', '.join(missing)}; give each index one, as in {missing[0]}=64")
        if unused := [name for name in sizes if name not in letters]:
            raise InputError(f"{unused[0]!r} is not an index of {equation!r}; remove its size")
        return cls(a, b, out, dict(zip(sizes, checked_sizes(**sizes), strict=True)))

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
        return Indices(a, b, out, {name: self.sizes[letter] for letter, name in names.items()})

    def simplified(self, keep: str = "") -> "Indices":
        """Drops indices of size 1 and joins those that are neighbours everywhere. Those in `keep` stay as they are."""
        terms, sizes = self.equation, dict(self.sizes)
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
        a, b, out = re.split(",|->", terms)
        return Indices(a, b, out, sizes).renamed()

    def __hash__(self) -> int:
        return hash((self.equation, self.shape(self.a + self.b)))
