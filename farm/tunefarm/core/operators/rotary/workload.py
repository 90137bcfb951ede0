"""The rotary embedding workload. It turns element i of each head with element i + D / 2, as GPT-NeoX and Llama do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tunefarm.core.dtypes import FLOAT32, storage_dtype
from tunefarm.core.errors import InputError
from tunefarm.core.index import largest
from tunefarm.core.operators.rows.workload import RowOperator
from tunefarm.core.sizes import ROWS, checked_sizes, positive_int, spelt_size
from tunefarm.core.workload import Argument, Array


@dataclass(frozen=True, repr=False)
class Rotary(RowOperator):
    """A row is one position, and `columns` is the head dimension."""

    operator = "rotary"
    heads: int

    def to_spec(self) -> dict[str, Any]:
        return super().to_spec() | {"sizes": [spelt_size(self.num_rows), self.heads, self.columns]}

    @property
    def extents(self) -> tuple[int, ...]:
        return self.rows, self.heads, self.columns

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        x, out = (Argument.shaped(name, self.dtype, (self.num_rows, self.heads, self.columns)) for name in ("x", "out"))
        return x, self._matrix("cos"), self._matrix("sin"), out

    @property
    def flops(self) -> int:
        return 3 * self.rows * self.heads * self.columns

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        inputs = (rng.uniform(0.5, 1, one.shape) * rng.choice((-1, 1), one.shape) for one in self.arguments[:-1])
        return [values.astype(self.dtype.numpy) for values in inputs]

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        return self._compute(*(values.astype(np.float64) for values in inputs)), np.array(4 * FLOAT32.epsilon)

    def _compute(self, *inputs: Array) -> Array:
        x, cos, sin = inputs
        first, second = np.split(x, 2, axis=-1)
        return np.asarray(x * cos[:, None] + np.concatenate([-second, first], axis=-1) * sin[:, None])


def rotary(rows: int | range, heads: int, depth: int, *, dtype: object = FLOAT32, threads: int = 1) -> Rotary:
    """`x * cos + rotate_half(x) * sin`, for `x` of `[rows, heads, depth]`, and `cos` and `sin` of `[rows, depth]`."""
    num_rows, count, width = checked_sizes({"ROWS": rows, "H": heads, "D": depth}, {"ROWS": ROWS})
    if largest(width) % 2:
        raise InputError(f"size D is {width}, but a rotary embedding turns pairs; give an even number")
    return Rotary(num_rows, largest(width), storage_dtype(dtype), positive_int("threads", threads), largest(count))
