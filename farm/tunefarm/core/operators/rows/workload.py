"""The operators that work along each row of a matrix: softmax and the normalisations."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from tunefarm.core.dtypes import FLOAT32, DType, storage_dtype
from tunefarm.core.elementwise import Input, Node, X, operands_of
from tunefarm.core.elementwise_numpy import exactly
from tunefarm.core.index import Index, largest
from tunefarm.core.sizes import ROWS, checked_sizes, positive_float, positive_int, spelt_size
from tunefarm.core.workload import Argument, Array, Computation, changed_options, option_words

_EPS = 1e-5


@dataclass(frozen=True, repr=False)
class RowOperator(Computation):
    operator: ClassVar[str]
    num_rows: Index
    columns: int
    dtype: DType
    threads: int

    def to_spec(self) -> dict[str, Any]:
        return {"operator": self.operator, "sizes": [spelt_size(self.num_rows), self.columns], **self._options()}

    def simplified(self) -> Self:
        return self

    @property
    def rows(self) -> int:
        return largest(self.num_rows)

    @property
    def rangeable(self) -> Mapping[str, Index]:
        return {ROWS: self.num_rows}

    def over(self, extents: Mapping[str, Index]) -> Self:
        return replace(self, num_rows=extents.get(ROWS, self.num_rows))

    @property
    def extents(self) -> tuple[int, ...]:
        return self.rows, self.columns

    @property
    def prologue(self) -> Node:
        """What a row holds, from the argument `x`."""
        return X

    def numpy_call(self, inputs: Sequence[Array], out: Array) -> Callable[[], object]:
        return lambda: np.copyto(out, self._compute(*(np.asarray(values, np.float32) for values in inputs)))

    @abstractmethod
    def _compute(self, *inputs: Array) -> Array: ...

    def _matrix(self, name: str) -> Argument:
        return Argument.shaped(name, self.dtype, (self.num_rows, self.columns))

    def _options(self) -> dict[str, Any]:
        return changed_options({"dtype": self.dtype, "threads": self.threads})

    def __str__(self) -> str:
        return " ".join([self.operator, *map(str, self.to_spec()["sizes"]), *option_words(self._options())])


@dataclass(frozen=True, repr=False)
class Softmax(RowOperator):
    operator = "softmax"

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return self._matrix("x"), self._matrix("out")

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.columns

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Each row lies far from 0, where a kernel that does not take off its maximum overflows or vanishes."""
        x = rng.uniform(-2, 2, self.extents) + rng.choice((-120, 120), (self.rows, 1))
        x[1::3, 1::5] = -np.inf
        return [x.astype(self.dtype.numpy)]

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        exact = self._compute(inputs[0].astype(np.float64))
        return exact, exact * FLOAT32.epsilon * (32 + self.columns**0.5)

    def _compute(self, *inputs: Array) -> Array:
        powers = np.exp(inputs[0] - inputs[0].max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))


@dataclass(frozen=True, repr=False)
class Norm(RowOperator):
    """Divides each row by the root of its mean square."""

    centred: ClassVar[bool]
    """Whether the row's mean is taken off first."""
    affine: ClassVar[Node]
    """The step that follows the normalising. Each of its operands is a vector along the row."""
    eps: float
    residual: bool
    """Whether a second matrix is added before the rows are normalised."""

    @classmethod
    def checked(cls, rows: int | range, columns: int, dtype: object, threads: int, eps: float, residual: bool) -> Self:
        common = storage_dtype(dtype), positive_int("threads", threads)
        return cls(*_checked_shape(rows, columns), *common, positive_float("eps", eps), bool(residual))

    @property
    def prologue(self) -> Node:
        return X + Input("residual") if self.residual else X

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        vectors = (Argument(name, self.dtype, (self.columns,)) for name in operands_of(self.affine))
        return self._matrix("x"), *vectors, *map(self._matrix, operands_of(self.prologue)), self._matrix("out")

    @property
    def flops(self) -> int:
        return (3 + 2 * self.centred + len(self.arguments[1:-1])) * self.rows * self.columns

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Some rows lie far from 0, where a variance from plain squares fails, and some are as small as eps."""
        inputs = [rng.uniform(0.5, 1, one.shape) * rng.choice((-1, 1), one.shape) for one in self.arguments[:-1]]
        inputs[0][1::4] += min(300, 0.3 / self.dtype.epsilon)  # Any further, and the type would round a row flat.
        for matrix in (values for values in inputs if values.ndim == 2):
            matrix[2::4] *= min(1.0, max(self.eps**0.5, 1e-3))
        return [values.astype(self.dtype.numpy) for values in inputs]

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        wide = [values.astype(np.float64) for values in inputs]
        x = exactly(self.prologue, wide[0], self._named(wide))
        # Rounding is relative to the values, and is then magnified by how close together they lie.
        gain = np.abs(x).max(axis=1, keepdims=True) / self._spread(self._centre(x))
        return self._compute(*wide), FLOAT32.epsilon * (8 + self.columns**0.5 / 4) * (2 + gain)

    def _compute(self, *inputs: Array) -> Array:
        named = self._named(inputs)
        x = self._centre(exactly(self.prologue, inputs[0], named))
        return np.asarray(exactly(self.affine, x / self._spread(x), named))

    def _named(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return {argument.name: values for argument, values in zip(self.arguments, inputs, strict=False)}

    def _centre(self, x: Array) -> Array:
        return x - x.mean(axis=1, keepdims=True) if self.centred else x

    def _spread(self, x: Array) -> Array:
        return np.asarray(np.sqrt(np.square(x).mean(axis=1, keepdims=True) + self.eps))

    def _options(self) -> dict[str, Any]:
        own = changed_options({"eps": self.eps, "residual": self.residual}, eps=_EPS, residual=False)
        return own | super()._options()


class LayerNorm(Norm):
    operator, centred, affine = "layernorm", True, X * Input("weight") + Input("bias")


class RmsNorm(Norm):
    operator, centred, affine = "rmsnorm", False, X * Input("weight")


def _checked_shape(rows: int | range, columns: int) -> tuple[Index, int]:
    num_rows, width = checked_sizes({"ROWS": rows, "COLS": columns}, {"ROWS": ROWS})
    return num_rows, largest(width)


def softmax(rows: int | range, columns: int, *, dtype: object = FLOAT32, threads: int = 1) -> Softmax:
    """The softmax along each row. A row of nothing but -inf gives NaN, as in PyTorch."""
    return Softmax(*_checked_shape(rows, columns), storage_dtype(dtype), positive_int("threads", threads))


def layernorm(
    rows: int | range,
    columns: int,
    *,
    eps: float = _EPS,
    residual: bool = False,
    dtype: object = FLOAT32,
    threads: int = 1,
) -> LayerNorm:
    """Normalises each row of `x`, or of `x + residual`, then applies a weight and a bias."""
    return LayerNorm.checked(rows, columns, dtype, threads, eps, residual)


def rmsnorm(
    rows: int | range,
    columns: int,
    *,
    eps: float = _EPS,
    residual: bool = False,
    dtype: object = FLOAT32,
    threads: int = 1,
) -> RmsNorm:
    """Divides each row of `x`, or of `x + residual`, by its root mean square, then applies a weight."""
    return RmsNorm.checked(rows, columns, dtype, threads, eps, residual)
