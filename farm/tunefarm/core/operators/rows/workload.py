"""The operators that work along each row of a matrix: `softmax` and `layernorm`."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from tunefarm.core.sizes import checked_sizes, positive_float, positive_int
from tunefarm.core.workload import Argument, Array, Computation, changed_options, dtype_name, option_words

_EPS = 1e-5
_LAST_PLACE = 2.0**-23


@dataclass(frozen=True, repr=False)
class RowOperator(Computation):
    operator: ClassVar[str]
    rows: int
    columns: int
    dtype: str
    threads: int

    def to_spec(self) -> dict[str, Any]:
        return {"operator": self.operator, "sizes": [self.rows, self.columns], **self._options()}

    def simplified(self) -> Self:
        return self

    @property
    def extents(self) -> tuple[int, ...]:
        return self.rows, self.columns

    def numpy_call(self, inputs: Sequence[Array], out: Array) -> Callable[[], object]:
        return lambda: np.copyto(out, self._compute(*(np.asarray(values, np.float32) for values in inputs)))

    @abstractmethod
    def _compute(self, *inputs: Array) -> Array: ...

    def _matrix(self, name: str) -> Argument:
        return Argument(name, self.dtype, (self.rows, self.columns), "out" if name == "out" else "in")

    def _options(self) -> dict[str, Any]:
        return changed_options({"dtype": self.dtype, "threads": self.threads})

    def __str__(self) -> str:
        return " ".join([self.operator, *map(str, self.extents), *option_words(self._options())])


@dataclass(frozen=True, repr=False)
class Softmax(RowOperator):
    operator = "softmax"

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self._matrix("x"), self._matrix("out")

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.columns

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Each row lies far from 0, where a kernel that does not take off its maximum overflows or vanishes."""
        x = rng.uniform(-2, 2, self.extents) + rng.choice((-120, 120), (self.rows, 1))
        x[1::3, 1::5] = -np.inf
        return [x.astype(self.dtype)]

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        exact = self._compute(inputs[0].astype(np.float64))
        return exact, exact * _LAST_PLACE * (32 + self.columns**0.5)

    def _compute(self, *inputs: Array) -> Array:
        powers = np.exp(inputs[0] - inputs[0].max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))


@dataclass(frozen=True, repr=False)
class LayerNorm(RowOperator):
    operator = "layernorm"
    eps: float
    residual: bool
    """Whether a second matrix is added before the rows are normalised."""

    @property
    def arguments(self) -> tuple[Argument, ...]:
        vectors = (Argument(name, self.dtype, (self.columns,)) for name in ("weight", "bias"))
        return self._matrix("x"), *vectors, *[self._matrix("residual")] * self.residual, self._matrix("out")

    @property
    def flops(self) -> int:
        return (7 + self.residual) * self.rows * self.columns

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Some rows lie far from 0, where a variance from plain squares fails, and some are as small as eps."""
        inputs = [rng.uniform(0.5, 1, one.shape) * rng.choice((-1, 1), one.shape) for one in self.arguments[:-1]]
        inputs[0][1::4] += 300
        for matrix in inputs[::3]:
            matrix[2::4] *= min(1.0, max(self.eps**0.5, 1e-3))
        return [values.astype(self.dtype) for values in inputs]

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        wide = [values.astype(np.float64) for values in inputs]
        x = np.sum(wide[::3], axis=0)
        # Rounding is relative to the values, and is then magnified by how close together they lie.
        gain = np.abs(x).max(axis=1, keepdims=True) / np.sqrt(x.var(axis=1, keepdims=True) + self.eps)
        return self._compute(*wide), _LAST_PLACE * (8 + self.columns**0.5 / 4) * (2 + gain)

    def _compute(self, *inputs: Array) -> Array:
        x = inputs[0] + inputs[3] if self.residual else inputs[0]
        centred = x - x.mean(axis=1, keepdims=True)
        spread = np.sqrt(np.square(centred).mean(axis=1, keepdims=True) + self.eps)
        return np.asarray(centred / spread * inputs[1] + inputs[2])

    def _options(self) -> dict[str, Any]:
        own = changed_options({"eps": self.eps, "residual": self.residual}, eps=_EPS, residual=False)
        return own | super()._options()


def softmax(rows: int, columns: int, *, dtype: object = "float32", threads: int = 1) -> Softmax:
    """Along each row. A row of nothing but -inf gives NaN, as in PyTorch."""
    rows, columns = checked_sizes(ROWS=rows, COLS=columns)
    return Softmax(rows, columns, dtype_name(dtype), positive_int("threads", threads))


def layernorm(
    rows: int, columns: int, *, eps: float = _EPS, residual: bool = False, dtype: object = "float32", threads: int = 1
) -> LayerNorm:
    """Normalises each row of `x`, or of `x + residual`, then applies a weight and a bias."""
    rows, columns = checked_sizes(ROWS=rows, COLS=columns)
    common = dtype_name(dtype), positive_int("threads", threads)
    return LayerNorm(rows, columns, *common, positive_float("eps", eps), bool(residual))
