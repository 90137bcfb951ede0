"""A graph's sizes for a whole range of calls, as numbers on which the patterns can match.

Each size is a constant times some irreducible factors, such as `s0` or `s1 + 1`. Each factor is given a large prime
that divides no constant of the graph. So two sizes are equal, or divide each other, just when they do in every call,
and factorising any product of them gives its formula back.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from tunefarm.pytorch.graph.sizes import Factors, Sizes, Symbols, example_of
from tunefarm.runtime.torch_tensors import is_dense

_FIRST_PRIME = 1000
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": min,
    "Max": max,
}


def size_symbols(symbols: Symbols) -> dict[Any, int]:
    """Each symbol that is a size, with its place among the values that are read from a call."""
    found = ((one.node.expr, place) for place, one in enumerate(symbols.listed) if isinstance(one, torch.SymInt))
    return {expression: place for expression, place in found if expression.is_Symbol}


class RangedSizes(Sizes):
    ranged = True

    def __init__(self, graph: fx.Graph, symbols: Symbols, values: Sequence[Any], free: Collection[Any]) -> None:
        """Symbols that are not `free` keep the values that they have in this call."""
        self._current, self._places = symbols.bind(values), size_symbols(symbols)
        super().__init__(
            {one: value for one, value in self._current.known.items() if one.free_symbols.isdisjoint(free)}
        )
        self._free, self.values = set(free), values
        self._shape_env = next((one.node.shape_env for one in symbols.listed if isinstance(one, torch.SymInt)), None)
        self._primes: dict[Any, int] = {}
        self._evaluators: list[Callable[[Sequence[Any]], int]] = []
        self._positive: dict[Any, Callable[[Sequence[Any]], int]] = {}
        """What is taken to be 1 or more, as it is in this call."""
        sizes = {getattr(getattr(one, "node", None), "expr", one) for one in _sizes_in(graph)}
        self._constants = {self._factors_of(sympy.sympify(one).subs(self.known))[0] for one in sizes} - {0}

    @property
    def current(self) -> Sizes:
        return self._current

    def varies(self, node: fx.Node) -> bool:
        example = example_of(node)
        listed = example if isinstance(example, tuple) else (example,)
        symbolic = (one for one in listed if isinstance(one, torch.SymInt))
        return any(not self._free.isdisjoint(one.node.expr.free_symbols) for one in symbolic)

    def factors(self, values: Sequence[Any]) -> list[int]:
        """The factors' values in a call."""
        return [evaluate(values) for evaluate in self._evaluators]

    def factors_if_valid(self, values: Sequence[Any]) -> list[int] | None:
        """Returns the factors, or None for a call in which the formulas of the sizes do not hold."""
        try:
            return self.factors(values) if all(one(values) >= 1 for one in self._positive.values()) else None
        except ZeroDivisionError:
            return None

    def reader(self, size: int) -> Callable[[Factors], int]:
        constant, places = self._decoded(size)
        if not places:
            return lambda _: size
        if places[1:]:
            pick = operator.itemgetter(*places)
            return lambda factors: math.prod(pick(factors), start=constant)
        return lambda factors: constant * factors[places[0]]

    def shape_reader(self, shape: Sequence[int]) -> Callable[[Factors], Sequence[int]]:
        readers = list(map(self.reader, shape))
        return lambda factors: [read(factors) for read in readers]

    def node_reader(self, node: fx.Node) -> Callable[[Factors], Any]:
        """Such a node's constant need not be one of the shapes', so it is kept apart from the primes."""
        example = example_of(node)
        if isinstance(example, tuple):
            shape = self.shape_reader(self.of(example))
            return lambda factors: type(example)(shape(factors))
        constant, parts = self._factors_of(example.node.expr.subs(self.known))
        read = self.reader(math.prod(self._primes[one] for one in parts))
        return lambda factors: constant * read(factors)

    def symbols_in(self, size: int) -> set[Any]:
        factors = list(self._primes)
        return {symbol for place in self._decoded(size)[1] for symbol in factors[place].free_symbols}

    def bounds(self, size: int) -> tuple[int, float]:
        """What PyTorch knows of a size's least and greatest values. Where it says 2, as it does for any size, 1."""
        (constant, places), factors = self._decoded(size), list(self._primes)
        ranges = [self._shape_env.bound_sympy(factors[place]) for place in places] if self._shape_env else []
        lows = [int(one.lower) for one in ranges if one.lower > 2]
        highs = [int(one.upper) if one.upper < 2**31 else math.inf for one in ranges]
        return math.prod(lows, start=constant) if lows else 1, math.prod(highs, start=constant)

    def neighbours(self, symbols: Collection[Any], values: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        """Other calls' values, each with one of the symbols doubled or halved."""
        for place in sorted(map(self._places.__getitem__, symbols), key=values.__getitem__, reverse=True):
            for value in (2 * values[place], max(2, values[place] // 2)):
                yield *values[:place], value, *values[place + 1 :]

    def at(self, values: Sequence[Any]) -> Sizes:
        return Sizes(self.known | {symbol: values[self._places[symbol]] for symbol in self._free})

    def _factors_of(self, expression: Any) -> tuple[int, list[Any]]:
        """PyTorch writes a stride with `Max(1, size)`, which would hide that a tensor is contiguous."""
        constant, parts = _factorised(expression.replace(self._is_redundant_max, lambda one: one.args[1]))
        signs = [-1 if self._now(part) < 0 else 1 for part in parts]  # `64 - s0` would have the factor `s0 - 64`.
        return math.prod(signs, start=constant), [sign * part for sign, part in zip(signs, parts, strict=True)]

    def _is_redundant_max(self, expression: Any) -> bool:
        """Whether it is `Max(1, size)` of a positive size. That size must then stay positive for the plan to hold."""
        if type(expression).__name__ != "Max" or len(expression.args) != 2 or expression.args[0] != 1:
            return False
        if (evaluate := self._evaluator(expression.args[1])) is None or evaluate(self.values) < 1:
            return False
        self._positive[expression.args[1]] = evaluate
        return True

    def _now(self, expression: Any) -> int:
        """Evaluates an expression in this call, or gives 0 if it depends on data."""
        evaluate = self._evaluator(expression)
        return evaluate(self.values) if evaluate else 0

    def _symbolic_size(self, expression: Any) -> int | None:
        constant, parts = self._factors_of(expression)
        for part in parts:
            if part not in self._primes:
                if (evaluate := self._evaluator(part)) is None:
                    return None
                prime = int(sympy.nextprime(max(self._primes.values(), default=_FIRST_PRIME)))
                while any(one % prime == 0 for one in self._constants):
                    prime = int(sympy.nextprime(prime))
                self._primes[part] = prime
                self._evaluators.append(evaluate)
        return math.prod((self._primes[part] for part in parts), start=constant)

    def _decoded(self, size: int) -> tuple[int, list[int]]:
        places = []
        for place, prime in enumerate(list(self._primes.values())):
            while size and size % prime == 0:
                size //= prime
                places.append(place)
        return size, places

    def _evaluator(self, expression: Any) -> Callable[[Sequence[Any]], int] | None:
        """Compiles an expression to a function of a call's values, unless it depends on data or is no whole number."""
        if expression.is_Integer:
            number = int(expression)
            return lambda _: number
        if expression in self._free:
            return operator.itemgetter(self._places[expression])
        if not (expression.is_integer and expression.free_symbols <= self._free):
            return None
        parts = list(filter(None, map(self._evaluator, expression.args)))
        if (join := _OPERATORS.get(type(expression).__name__)) and len(parts) == len(expression.args):
            return lambda values: functools.reduce(join, [part(values) for part in parts])
        symbols = tuple(expression.free_symbols)
        return lambda values: _value_of(expression, tuple((one, values[self._places[one]]) for one in symbols))


@functools.lru_cache(maxsize=4096)
def _value_of(expression: Any, values: tuple[tuple[Any, int], ...]) -> int:
    """Evaluates with sympy, which is slow, but knows all of PyTorch's functions."""
    return int(expression.subs(values))


@functools.lru_cache(maxsize=1024)
def _factorised(expression: Any) -> tuple[int, list[Any]]:
    """Its constant, and its other factors, each as often as it occurs."""
    try:
        constant, powers = sympy.factor_list(expression)
    except sympy.PolynomialError:
        return 1, [expression]
    if not sympy.sympify(constant).is_Integer:
        return 1, [expression]
    return int(constant), [part for part, power in powers for _ in range(power)]


def _sizes_in(graph: fx.Graph) -> Iterator[Any]:
    for example in map(example_of, graph.nodes):
        for one in example if isinstance(example, tuple | list) else (example,):
            if isinstance(one, torch.Tensor) and is_dense(one):
                yield from (*one.shape, *one.stride())
