"""Index expressions: integer arithmetic over constants and bounded variables, which prints as C.

A constant is a plain `int`, and whatever can be folded is. So the same code serves fixed sizes and run-time ones.
Only values that are never negative may be divided, since C rounds toward zero and Python down.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

_UNBOUNDED = 2**63


class Expression:
    def __add__(self, other: "Index") -> "Index":
        return total(self, other)

    def __radd__(self, other: int) -> "Index":
        return total(other, self)

    def __sub__(self, other: "Index") -> "Index":
        return total(self, other * -1)

    def __rsub__(self, other: int) -> "Index":
        return total(other, self * -1)

    def __mul__(self, other: "Index") -> "Index":
        return _product(self, other)

    def __rmul__(self, other: int) -> "Index":
        return _product(self, other)

    def __floordiv__(self, other: "Index") -> "Index":
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> "Index":
        return _quotient(other, self)

    def __mod__(self, other: "Index") -> "Index":
        return _remainder(self, other)

    def __rmod__(self, other: int) -> "Index":
        return _remainder(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known until the kernel runs")


Index: TypeAlias = int | Expression
Size = TypeVar("Size", int, Index)


@dataclass(frozen=True)
class Variable(Expression):
    name: str
    """C text that needs no brackets around it."""
    low: int = 0
    high: int = _UNBOUNDED
    """Included, as `low` is."""
    multiple: int = 1
    """A number that divides each of its values."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Operation(Expression):
    """Made by the operators and functions here, which fold first. A sum's or a product's constant comes last."""

    symbol: str
    operands: tuple[Index, ...]

    def __str__(self) -> str:
        first, *rest = self.operands
        if self.symbol == "minimum":
            return f"minimum({first}, {rest[0]})"
        if self.symbol == "+":
            first, *rest = sorted(self.operands, key=_is_negative) if _is_negative(first) else self.operands
            return str(first) + "".join(map(_signed, rest))
        return f"{_bracketed(first, '+')} {self.symbol} {_bracketed(rest[0], '+', '*', '/', '%')}"


def _is_negative(term: Index) -> bool:
    return _factored(term)[1] < 0


def _signed(term: Index) -> str:
    return f" - {_bracketed(term * -1, '+')}" if _is_negative(term) else f" + {term}"


def _bracketed(index: Index, *symbols: str) -> str:
    return f"({index})" if isinstance(index, Operation) and index.symbol in symbols else str(index)


def _terms(index: Index) -> tuple[Index, ...]:
    return index.operands if isinstance(index, Operation) and index.symbol == "+" else (index,)


def _factored(index: Index) -> tuple[Index, int]:
    """Writes it as something times a constant."""
    if isinstance(index, int):
        return 1, index
    if isinstance(index, Operation) and index.symbol == "*" and isinstance(factor := index.operands[1], int):
        return index.operands[0], factor
    return index, 1


def total(*indices: Index) -> Index:
    terms = [term for index in indices for term in _terms(index)]
    constant = sum(term for term in terms if isinstance(term, int))
    kept: list[Index] = [term for term in terms if not isinstance(term, int)]
    if constant or not kept:
        kept.append(constant)
    return Operation("+", tuple(kept)) if kept[1:] else kept[0]


def _product(one: Index, other: Index) -> Index:
    (left, left_factor), (right, right_factor) = _factored(one), _factored(other)
    rest = right if left == 1 else left if right == 1 else Operation("*", (left, right))
    if (factor := left_factor * right_factor) == 0 or rest == 1:
        return factor
    return rest if factor == 1 else Operation("*", (rest, factor))


def _split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Splits off the terms that the divisor divides, unless the rest might be negative."""
    if not isinstance(divisor, int):
        return 0, index
    terms = [_factored(term) for term in _terms(index)]
    whole = total(*(part * (factor // divisor) for part, factor in terms if factor % divisor == 0))
    rest = total(*(part * factor for part, factor in terms if factor % divisor))
    return (whole, rest) if bounds(rest)[0] >= 0 else (0, index)


def _quotient(index: Index, divisor: Index) -> Index:
    if divisor == 1:
        return index
    if isinstance(index, Operation) and index.symbol == "/":
        return index.operands[0] // (index.operands[1] * divisor)
    whole, rest = _split(index, divisor)
    low, high = bounds(quotient := Operation("/", (rest, divisor)))
    return whole + (low if low == high else quotient)


def _remainder(index: Index, divisor: Index) -> Index:
    rest = _split(index, divisor)[1]
    if isinstance(divisor, int) and isinstance(rest, int):
        return rest % divisor
    if isinstance(divisor, int) and divisor_of(rest) % divisor == 0:
        return 0
    return rest if bounds(rest)[1] < bounds(divisor)[0] else Operation("%", (rest, divisor))


def minimum(one: Index, other: Index) -> Index:
    """Generated source defines a function of this name."""
    if bounds(one)[1] <= bounds(other)[0]:
        return one
    return other if bounds(other)[1] <= bounds(one)[0] else Operation("minimum", (one, other))


def ceil_div(count: Size, step: Size) -> Size:
    return (count + (step - 1)) // step


def round_up(count: Size, step: Size) -> Size:
    return ceil_div(count, step) * step


def next_power_of_two(count: int) -> int:
    """The least that is no smaller."""
    return 1 << (count - 1).bit_length()


def bounds(index: Index) -> tuple[int, int]:
    """No value lies outside these two."""
    if isinstance(index, int):
        return index, index
    if isinstance(index, Variable):
        return index.low, index.high - index.high % index.multiple
    assert isinstance(index, Operation)
    lows, highs = zip(*map(bounds, index.operands), strict=True)
    match index.symbol:
        case "+":
            return sum(lows), sum(highs)
        case "*":
            corners = [one * other for one in (lows[0], highs[0]) for other in (lows[1], highs[1])]
            return min(corners), max(corners)
        case "/":
            return max(0, lows[0]) // highs[1], highs[0] // max(1, lows[1])
        case "%":
            return 0, min(highs[0], highs[1] - 1)
    return min(lows), min(highs)


def largest(index: Index) -> int:
    return bounds(index)[1]


def divisor_of(index: Index) -> int:
    """A number that divides each of its values. That is 0 for 0 itself, which every number divides."""
    if isinstance(index, int):
        return abs(index)
    if isinstance(index, Variable):
        return index.multiple
    assert isinstance(index, Operation)
    divisors = list(map(divisor_of, index.operands))
    if index.symbol == "/":
        exact = isinstance(index.operands[1], int) and divisors[0] % divisors[1] == 0
        return divisors[0] // divisors[1] if exact else 1
    return math.prod(divisors) if index.symbol == "*" else math.gcd(*divisors)


def variables(index: Index) -> frozenset[str]:
    if isinstance(index, Operation):
        return frozenset[str]().union(*map(variables, index.operands))
    return frozenset([index.name] if isinstance(index, Variable) else ())


_BUILDERS: Mapping[str, Callable[..., Index]] = {
    "+": total,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "minimum": minimum,
}


def substitute(index: Index, values: Mapping[str, Index]) -> Index:
    """With a number for every variable, the result is a number."""
    if isinstance(index, Operation):
        return _BUILDERS[index.symbol](*(substitute(one, values) for one in index.operands))
    return values.get(index.name, index) if isinstance(index, Variable) else index


_ON_NUMBERS: Mapping[str, Callable[[int, int], Any]] = {**_BUILDERS, "+": operator.add, "minimum": min}


def evaluator(index: Index, among: Sequence[Variable]) -> Callable[[Sequence[int]], int]:
    """A function of these variables' values, in order. It is many times faster than `substitute`."""
    if isinstance(index, int):
        return lambda _: index
    if isinstance(index, Variable):
        return operator.itemgetter([one.name for one in among].index(index.name))
    assert isinstance(index, Operation)
    *first, last = index.operands
    join, left = _ON_NUMBERS[index.symbol], evaluator(total(*first), among)
    if isinstance(last, int):
        return lambda values: join(left(values), last)
    right = evaluator(last, among)
    return lambda values: join(left(values), right(values))


_SYMBOLS = {ast.Add: "+", ast.Mult: "*", ast.Div: "/", ast.Mod: "%"}


def parse_index(text: str, among: Sequence[Variable]) -> Index:
    """The inverse of `str`. Raises `ValueError` for any other text."""
    named = {one.name: one for one in among}

    def read(node: ast.expr) -> Index:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name) if name in named:
                return named[name]
            case ast.BinOp(left, ast.Sub(), right):
                return read(left) - read(right)
            case ast.BinOp(left, symbol, right) if type(symbol) in _SYMBOLS:
                return _BUILDERS[_SYMBOLS[type(symbol)]](read(left), read(right))
            case ast.Call(ast.Name("minimum"), [left, right], []):
                return minimum(read(left), read(right))
        raise SyntaxError

    try:
        return read(ast.parse(text, mode="eval").body)
    except (SyntaxError, ArithmeticError, RecursionError, MemoryError):
        raise ValueError(f"{text[:80]!r} is no formula of {', '.join(named)}") from None


@dataclass(frozen=True)
class Predicate:
    """That each pair's first is less than its second. With no pair, it always holds."""

    pairs: tuple[tuple[Index, Index], ...] = ()

    def __and__(self, other: "Predicate") -> "Predicate":
        return Predicate(self.pairs + other.pairs)

    def __str__(self) -> str:
        return " && ".join(f"{one} < {other}" for one, other in self.pairs) or "1"

    @property
    def always(self) -> bool:
        return not self.pairs

    @property
    def variables(self) -> frozenset[str]:
        return frozenset[str]().union(*(variables(side) for pair in self.pairs for side in pair))

    def substitute(self, values: Mapping[str, Index]) -> "Predicate":
        return all_of(*(less(substitute(one, values), substitute(other, values)) for one, other in self.pairs))


def less(one: Index, other: Index) -> Predicate:
    return Predicate(() if bounds(one)[1] < bounds(other)[0] else ((one, other),))


def all_of(*predicates: Predicate) -> Predicate:
    return Predicate(tuple(pair for one in predicates for pair in one.pairs))
