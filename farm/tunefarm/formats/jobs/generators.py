"""Fills an array from T1's `Generator`, an expression of the index `i`.

numpy evaluates it a chunk at a time. Wherever numpy's answer might not be Python's, as for an integer past 64 bits or
a division by zero, that chunk goes to the expression evaluator.
"""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tunefarm.core.custom.expressions import FAILURES, FUNCTIONS, Expression, Names
from tunefarm.core.errors import InputError
from tunefarm.core.workload import Array

_INDEX = "i"
_CHUNK = 1 << 15
_EXACT = {"i": 2.0**62, "f": 2.0**53}
"""Below these, an int64 has not wrapped, and a float64 holds any integer that it was mixed with."""
_GROWING: dict[type, Callable[..., Any]] = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.remainder,
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.BitXor: np.bitwise_xor,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Invert: np.invert,
    ast.Not: np.logical_not,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


def generate(text: str, count: int, dtype: str, constants: Names) -> Array:
    expression = Expression(text, {*constants, _INDEX})
    tree, values = ast.parse(expression.text.replace("\n", " "), mode="eval").body, np.empty(count, dtype)
    evaluator = _Evaluator(constants)
    for start in range(0, count, _CHUNK):
        indices = np.arange(start, min(count, start + _CHUNK))
        try:
            with np.errstate(all="raise"):
                values[indices] = _converted(evaluator(tree, indices), dtype)
        except FAILURES:
            values[indices] = _one_by_one(expression, indices, dtype, constants)
    return values


def _converted(values: Array, dtype: str) -> Array:
    with np.errstate(under="ignore"):
        converted = values.astype(dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, values):
        raise ValueError
    return converted


def _one_by_one(expression: Expression, indices: Array, dtype: str, constants: Names) -> list[Any]:
    is_float = np.dtype(dtype).kind == "f"
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)
    low, high = (float(one) if is_float else int(one) for one in (limits.min, limits.max))
    names, values = dict(constants), []
    for names[_INDEX] in indices.tolist():
        try:
            value = expression.compute(names)
        except FAILURES as error:
            raise InputError(f"it cannot be evaluated at i = {names[_INDEX]} ({error}); change it") from None
        fits = isinstance(value, int | float) and low <= value <= high and (is_float or value == int(value))
        if not (fits or (is_float and isinstance(value, float) and not np.isfinite(value))):
            cause = f"at i = {names[_INDEX]} it is {repr(value)[:40]}, which does not fit {dtype}"
            raise InputError(f"{cause}; change it, or the argument's Type")
        values.append(float(value) if is_float else int(value))
    return values


class _Evaluator:
    """Gives an int64 or a float64 for each index, or raises one of `FAILURES`."""

    def __init__(self, constants: Names) -> None:
        self._constants = constants
        self._fixed = functools.cache(self._evaluate_once)

    def __call__(self, node: ast.expr, indices: Array) -> Array:
        if not indices.size:
            return indices
        fixed = self._fixed(node)
        return _numbers(self._varying(node, indices) if fixed is None else np.full(indices.shape, fixed + 0))

    def _evaluate_once(self, node: ast.expr) -> Any:
        """Returns the value of a part that does not read the index, or else None."""
        if any(isinstance(one, ast.Name) and one.id == _INDEX for one in ast.walk(node)):
            return None
        return Expression(ast.unparse(node), self._constants).compute(self._constants)

    def _varying(self, node: ast.expr, indices: Array) -> Any:
        match node:
            case ast.Name():
                return indices
            case ast.BinOp(left, op, right):
                return _arithmetic(type(op), self(left, indices), self(right, indices))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self(operand, indices))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [listed]):
                return np.isin(self(left, indices), self._items(listed), invert=isinstance(op, ast.NotIn))
            case ast.Compare(left, ops, others):
                sides = [self(one, indices) for one in (left, *others)]
                return np.all([_OPERATORS[type(op)](*sides[place : place + 2]) for place, op in enumerate(ops)], 0)
            case ast.IfExp(test, body, orelse):
                holds = self(test, indices) != 0
                return _merged(holds, self(body, indices[holds]), self(orelse, indices[~holds]))
            case ast.BoolOp(word, [first, *others]):
                values = self(first, indices)
                for other in others:
                    goes_on = (values != 0) == isinstance(word, ast.And)
                    values = _merged(goes_on, self(other, indices[goes_on]), values[~goes_on])
                return values
            case ast.Subscript(listed, place):
                return self._items(listed)[self(place, indices)]
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
                return _mapped(FUNCTIONS[name], *(self(one, indices) for one in arguments))
        raise TypeError

    def _items(self, node: ast.expr) -> Array:
        if not isinstance(items := self._fixed(node), list | tuple):
            raise TypeError
        return _listed(items)


def _arithmetic(op: type, left: Array, right: Array) -> Any:
    if op in _GROWING:
        result = _GROWING[op](left, right)
        _check_size(_GROWING[op](left, right, dtype=float), result.dtype.kind)
        return result
    if op is ast.Pow:
        if left.dtype.kind == right.dtype.kind == "i" and (right >= 0).all():
            _check_size(np.power(left, right, dtype=float), "i")
            return np.power(left, right)
        return _mapped(operator.pow, left.astype(float), right)
    if op in (ast.LShift, ast.RShift):
        if not ((right >= 0) & (right < 62)).all():
            raise ValueError
        return left >> right if op is ast.RShift else _arithmetic(ast.Mult, left | 0, 1 << right)
    return _OPERATORS[op](left, right)


def _mapped(function: Callable[..., Any], *arguments: Array) -> Array:
    """numpy's own sine and logarithm differ between processors in the last bit, and the data is part of a cache key."""
    return _listed(list(map(function, *(one.tolist() for one in arguments))))


def _listed(items: list[Any] | tuple[Any, ...]) -> Array:
    values = _numbers(np.array(items))
    _check_size(values, values.dtype.kind)
    return values


def _merged(chosen: Array, these: Array, others: Array) -> Array:
    values = np.empty(chosen.shape, np.result_type(these, others))
    values[chosen], values[~chosen] = these, others
    _check_size(values, values.dtype.kind)
    return values


def _numbers(values: Array) -> Array:
    """Booleans count as integers, as in Python."""
    if values.dtype.kind not in "bif" or values.ndim != 1:
        raise TypeError
    return values.astype(np.int64) if values.dtype.kind == "b" else values


def _check_size(values: Array, kind: str) -> None:
    if not (np.abs(values, dtype=float) < _EXACT[kind]).all():
        raise OverflowError
