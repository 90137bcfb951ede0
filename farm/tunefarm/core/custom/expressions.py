"""Expressions in a small part of Python's syntax. They are checked once, never passed to `eval`, and cost little."""

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.index import ceil_div

Names = Mapping[str, Any]
_Compute = Callable[[Names], Any]

MAX_ITEMS = 1 << 16
_MAX_CHARACTERS, _MAX_LIST_CHARACTERS = 4000, 1 << 19
_MAX_DEPTH = 100
_MAX_BITS = 256
_MAX_STEPS = 2_000_000
_STEPS = " steps"
"""The remaining step budget is kept under this key, which no name can equal."""
FAILURES = (ArithmeticError, TypeError, ValueError, LookupError)


def _number(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise OverflowError("the number is too large")
    if not isinstance(value, int | float):
        raise TypeError("it needs a real number")
    return value


def _power(base: Any, exponent: Any) -> Any:
    if abs(_number(base)) > 1 and _number(exponent) > _MAX_BITS:
        raise OverflowError("the number is too large")
    return _number(base ** _number(exponent))


def _add(left: Any, right: Any) -> Any:
    if type(left) is list and type(right) is list:
        return _bounded(left + right)
    return +left + right


def _bounded(items: Any) -> Any:
    if len(items) > MAX_ITEMS:
        raise OverflowError(f"a list may have at most {MAX_ITEMS:,} items")
    return items


# The unary plus refuses text and lists, which could grow without bound.
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: _add,
    ast.Sub: operator.sub,
    ast.Mult: lambda left, right: _number(+left * +right),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda left, right: +left % right,
    ast.Pow: _power,
    ast.LShift: lambda left, right: _number(left << min(right, _MAX_BITS + 1)),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: lambda value: ~+value,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "ceil_div": ceil_div,
    "ceil": math.ceil,
    "floor": math.floor,
    "gcd": math.gcd,
    "log2": math.log2,
    "sqrt": math.sqrt,
    **{name: getattr(math, name) for name in ("exp", "log", "sin", "cos")},
    "int": lambda value: _number(int(+value)),
    "float": lambda value: float(+value),
}
_LIST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "range": lambda *bounds: list(_bounded(range(*bounds))),
    "list": list,
    "len": len,
}


class Expression:
    def __init__(self, text: str, names: Collection[str], lists: bool = False) -> None:
        """With `lists` it may build lists, by `range` and comprehensions. That is for what is evaluated only once."""
        self.text, self._lists = text.strip(), lists
        if len(self.text) > (limit := _MAX_LIST_CHARACTERS if lists else _MAX_CHARACTERS):
            raise InputError(f"{self.text[:40]!r}… has more than {limit:,} characters; split it")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.text.replace("\n", " "), mode="eval").body
        except SyntaxError as error:
            raise self._error(error.offset or len(self.text), f"{error.msg}; write it as in Python") from None
        except (ValueError, RecursionError, MemoryError):
            raise self._error(1, "it is too deeply nested, or is not text; simplify it") from None
        self.compute = self._compile(tree, frozenset(names), 0)
        """This evaluates the expression, and raises one of `FAILURES` where Python would raise."""
        parts = tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And) else [tree]
        self.conditions = [(_names_in(part), self._compile(part, frozenset(names), 0)) for part in parts]
        """These are the terms of a top-level `and`, each with the names that it reads."""

    def __call__(self, names: Names) -> Any:
        try:
            return self.compute({**names, _STEPS: [_MAX_STEPS]})
        except FAILURES as error:
            raise InputError(f"{self.shown} cannot be evaluated ({error}); change it") from None

    def whole(self, names: Names, least: int = 1) -> int:
        value = self(names)
        if not (isinstance(value, int | float) and least <= value < 2**62 and value == int(value)):
            raise InputError(f"{self.shown} is {str(value)[:40]}; it must be a whole number of {least} or more")
        return int(value)

    @property
    def shown(self) -> str:
        return repr(self.text if len(self.text) < 120 else f"{self.text[:120]}…")

    def _error(self, column: int, cause: str) -> InputError:
        return InputError(f"{self.shown}, column {column}: {cause}")

    def _compile(self, node: ast.expr, known: frozenset[str], depth: int) -> _Compute:
        if depth > _MAX_DEPTH:
            raise self._error(node.col_offset + 1, "it is too deeply nested; simplify it")
        compute = self._build(node, known, lambda part, more=(): self._compile(part, known | set(more), depth + 1))
        if self._lists:
            return _metered(compute)
        if isinstance(node, ast.BinOp) and not _names_in(node):  # What can never be evaluated is refused now.
            try:
                value = compute({})
            except FAILURES as error:
                raise self._error(node.col_offset + 1, f"{error}; change it") from None
            return lambda _: value
        return compute

    def _build(self, node: ast.expr, known: frozenset[str], part: Callable[..., _Compute]) -> _Compute:
        match node:
            case ast.Constant(str() | float() | int() as value) if not isinstance(value, int) or value < 2**_MAX_BITS:
                return lambda _: value
            case ast.Name(name) if name in known:
                return operator.itemgetter(name)
            case ast.Name("true" | "false" as word):
                return lambda _: word == "true"
            case ast.Name("pi") | ast.Attribute(ast.Name("math"), "pi"):
                return lambda _: math.pi
            case ast.Name(name):
                choices = suggestion(name, known) or f"use {', '.join(sorted(known)[:12]) or 'numbers'}"
                raise self._error(node.col_offset + 1, f"unknown name {name[:40]}; {choices}")
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                apply, first, second = _ARITHMETIC[type(op)], part(left), part(right)
                return lambda names: apply(first(names), second(names))
            case ast.UnaryOp(sign, operand):
                change, inner = _UNARY[type(sign)], part(operand)
                return lambda names: change(inner(names))
            case ast.BoolOp(word, values):
                return _logical(list(map(part, values)), isinstance(word, ast.Or))
            case ast.Compare(left, ops, others) if all(type(one) in _COMPARISONS for one in ops):
                return _chain(
                    part(left), [(_COMPARISONS[type(one)], part(x)) for one, x in zip(ops, others, strict=True)]
                )
            case ast.IfExp(test, body, orelse):
                holds, yes, no = map(part, (test, body, orelse))
                return lambda names: yes(names) if holds(names) else no(names)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                each = list(map(part, items))
                collect: Any = (
                    _flat if self._lists else {ast.List: list, ast.Tuple: tuple, ast.Set: frozenset}[type(node)]
                )
                return lambda names: collect([one(names) for one in each])
            case ast.Subscript(whole, index) if not isinstance(index, ast.Slice):
                listed, place = part(whole), part(index)
                return lambda names: listed(names)[place(names)]
            case ast.Call(callee, arguments, []):
                function, given = self._function(callee), list(map(part, arguments))
                return lambda names: function(*[one(names) for one in given])
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops) if self._lists:
                return self._comprehension(element, loops, part)
        raise self._error(
            node.col_offset + 1, "this is not allowed; use numbers, names, operators and simple functions"
        )

    def _function(self, callee: ast.expr) -> Callable[..., Any]:
        functions = FUNCTIONS | (_LIST_FUNCTIONS if self._lists else {})
        match callee:
            case ast.Name(name) | ast.Attribute(ast.Name("math"), name) if name in functions:
                return functions[name]
        raise self._error(callee.col_offset + 1, f"only these can be called: {', '.join(functions)}")

    def _comprehension(
        self, element: ast.expr, loops: list[ast.comprehension], part: Callable[..., _Compute]
    ) -> _Compute:
        own: list[str] = []
        levels = []
        for loop in loops:
            if not isinstance(loop.target, ast.Name) or loop.is_async or len(own) > 8:
                raise self._error(loop.target.col_offset + 1, "a loop takes one plain name")
            items = part(loop.iter, own)
            own.append(loop.target.id)
            levels.append((loop.target.id, items, [part(test, own) for test in loop.ifs]))
        make = part(element, own)

        def fill(found: list[Any], names: dict[str, Any], level: int) -> list[Any]:
            if level == len(levels):
                found.append(make(names))
                return found
            name, items, tests = levels[level]
            for item in items(names):
                names[name] = item
                if all(test(names) for test in tests):
                    _bounded(fill(found, names, level + 1))
            return found

        return lambda names: _flat(fill([], dict(names), 0))


def _names_in(node: ast.expr) -> frozenset[str]:
    callees = {id(part) for one in ast.walk(node) if isinstance(one, ast.Call) for part in ast.walk(one.func)}
    return frozenset(one.id for one in ast.walk(node) if isinstance(one, ast.Name) and id(one) not in callees)


def _flat(items: list[Any]) -> list[Any]:
    if any(type(item) is list for item in items):
        raise TypeError("a list may not hold lists")
    return items


def _metered(compute: _Compute) -> _Compute:
    """Charges the step budget for each evaluation, and for each item of a list that it returns."""

    def metered(names: Names) -> Any:
        value, steps = compute(names), names[_STEPS]
        steps[0] -= 1 + (len(value) if isinstance(value, list | str) else 0)
        if steps[0] < 0:
            raise OverflowError("it takes too many steps")
        return value

    return metered


def _logical(parts: list[_Compute], stops_at: bool) -> _Compute:
    def compute(names: Names) -> Any:
        for part in parts:
            if bool(value := part(names)) is stops_at:
                break
        return value

    return compute


def _chain(first: _Compute, rest: list[tuple[Callable[[Any, Any], Any], _Compute]]) -> _Compute:
    def compute(names: Names) -> bool:
        left = first(names)
        for holds, part in rest:
            right = part(names)
            if not holds(left, right):
                return False
            left = right
        return True

    return compute


@functools.lru_cache(maxsize=4096)
def expression(text: str, names: frozenset[str]) -> Expression:
    return Expression(text, names)
