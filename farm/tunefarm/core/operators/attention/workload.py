"""The fused attention workload: softmax(scale × q kᵀ + mask) v."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tunefarm.core.dtypes import FLOAT32, DType, storage_dtype
from tunefarm.core.errors import InputError
from tunefarm.core.index import Index, largest
from tunefarm.core.sizes import BATCH, KEYS, QUERIES, checked_sizes, positive_float, positive_int, spelt_size
from tunefarm.core.workload import Argument, Array, Computation, changed_options, option_words

LAYOUTS = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3)}
"""The order in memory of batch, head, position and depth."""
_SCORES_AT_ONCE = 1 << 20


@dataclass(frozen=True, repr=False)
class Attention(Computation):
    batch_size: Index
    heads: int
    num_queries: Index
    depth: int
    num_keys: Index
    """Where there are always as many keys as queries, it is the same variable."""
    scale: float
    mask: bool
    causal: bool
    layout: str
    dtype: DType
    threads: int
    mask_dtype: DType

    def to_spec(self) -> dict[str, Any]:
        sizes = map(spelt_size, (self.batch_size, self.heads, self.num_queries, self.depth))
        return {"operator": "attention", "sizes": list(sizes), **self._options()}

    @property
    def batch(self) -> int:
        return largest(self.batch_size)

    @property
    def queries(self) -> int:
        return largest(self.num_queries)

    @property
    def keys(self) -> int:
        return largest(self.num_keys)

    @property
    def rangeable(self) -> Mapping[str, Index]:
        return {BATCH: self.batch_size, QUERIES: self.num_queries, KEYS: self.num_keys}

    def over(self, extents: Mapping[str, Index]) -> Self:
        own = {**self.rangeable, **extents}
        return replace(self, batch_size=own[BATCH], num_queries=own[QUERIES], num_keys=own[KEYS])

    def simplified(self) -> Self:
        return replace(self, layout="bhsd") if self.heads == 1 or self.queries == self.keys == 1 else self

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        def shape(positions: Index) -> list[Index]:
            return [(self.batch_size, self.heads, positions, self.depth)[axis] for axis in LAYOUTS[self.layout]]

        mask = Argument.shaped("mask", self.mask_dtype, (self.batch_size, 1, self.num_queries, self.num_keys))
        return (
            Argument.shaped("q", self.dtype, shape(self.num_queries)),
            *(Argument.shaped(name, self.dtype, shape(self.num_keys)) for name in "kv"),
            *([mask] if self.mask else []),
            Argument.shaped("out", self.dtype, shape(self.num_queries)),
        )

    def strides(self, positions: Index) -> tuple[Index, Index, Index]:
        """The distances in elements between batches, heads and positions, in a tensor of so many positions."""
        inner = (positions * self.depth, self.depth) if self.layout == "bhsd" else (self.depth, self.heads * self.depth)
        return self.heads * positions * self.depth, *inner

    @property
    def extents(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.depth, self.keys

    @property
    def flops(self) -> int:
        diagonal = min(self.queries, self.keys)
        unseen = diagonal * self.keys - diagonal * (diagonal + 1) // 2 if self.causal else 0
        return 4 * self.batch * self.heads * self.depth * (self.queries * self.keys - unseen)

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Most scores have a spread of 1. Some rows' would overflow exp, and some rows are wholly masked."""
        q, k, v, *mask = (rng.standard_normal(one.shape, np.float32) for one in self.arguments[:-1])
        q *= min(100.0, 1 / (self.scale * math.sqrt(self.depth)))
        self._by_head(q)[:, :, 5::16] *= 50
        for values in mask:
            values[values < -1] = values[:, :, 3::16] = -np.inf
        given = zip((q, k, np.tanh(2 * v), *mask), self.arguments, strict=False)
        return [values.astype(argument.dtype.numpy) for values, argument in given]

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        q, k, *_ = wide = [values.astype(np.float64) for values in inputs]
        self._compute(wide, exact := np.empty(q.shape), norms := np.empty((*q.shape[:-1], 1)))
        # A score's rounding grows with its operands.
        largest = self.scale * np.linalg.norm(q, axis=-1, keepdims=True) * np.linalg.norm(k, axis=-1).max()
        # Tensor cores take the weights in their own type. Those roundings are independent, so over many keys they
        # cancel: by Hoeffding's inequality, they pass this bound in under 1 of 10^13 outputs.
        of_weights = self.dtype.epsilon * (4 * norms).clip(max=1) if self.dtype.tensor_cores else 0.0
        return exact, 2.0**-21 * (16 + math.sqrt(self.keys) + largest) + of_weights

    def numpy_call(self, inputs: Sequence[Array], out: Array) -> Callable[[], object]:
        return lambda: self._compute([np.asarray(values, np.float32) for values in inputs], out)

    def _by_head(self, values: Array) -> Array:
        return values.transpose(LAYOUTS[self.layout])

    def _compute(self, inputs: Sequence[Array], out: Array, norms: Array | None = None) -> None:
        """`norms` is given the Euclidean norm of each query's weights."""
        q, k, v, result = map(self._by_head, (*inputs[:3], out))
        step = max(1, _SCORES_AT_ONCE // (self.heads * self.keys))
        for batch in range(self.batch):
            for rows in (slice(first, first + step) for first in range(0, self.queries, step)):
                scores = (q[batch, :, rows] * self.scale) @ k[batch].swapaxes(1, 2)
                if self.mask:
                    scores += inputs[3][batch, :, rows]
                if self.causal:
                    scores[:, np.arange(self.queries)[rows, None] < np.arange(self.keys)] = -np.inf
                scores -= scores.max(axis=-1, keepdims=True, initial=np.finfo(scores.dtype).min)
                weights = np.exp(scores, out=scores)
                total = weights.sum(axis=-1, keepdims=True).clip(1)
                result[batch, :, rows] = weights @ v[batch] / total
                if norms is not None:
                    self._by_head(norms)[batch, :, rows] = np.linalg.norm(weights, axis=-1, keepdims=True) / total

    def _options(self) -> dict[str, Any]:
        keys = {} if self.num_keys == self.num_queries else {"keys": spelt_size(self.num_keys)}
        usual = {"scale": _usual_scale(self.depth), "mask": False, "causal": False}
        given = {name: getattr(self, name) for name in (*usual, "layout", "dtype", "mask_dtype", "threads")}
        return keys | changed_options(given, **usual, layout="bhsd", mask_dtype=self.dtype)

    def __str__(self) -> str:
        return " ".join(["attention", *map(str, self.to_spec()["sizes"]), *option_words(self._options())])


def _usual_scale(depth: int) -> float:
    return positive_float("scale", depth**-0.5)


def attention(
    batch: int | range,
    heads: int,
    queries: int | range,
    depth: int,
    *,
    mask: bool = False,
    causal: bool = False,
    keys: int | range | None = None,
    scale: float | None = None,
    layout: str = "bhsd",
    dtype: object = FLOAT32,
    threads: int = 1,
    mask_dtype: object = None,
) -> Attention:
    """Computes what PyTorch's `scaled_dot_product_attention` does, so a query that may see no key gives zeros.

    The mask is added to the scores, and has the shape `[batch, 1, queries, keys]`. Its type is `mask_dtype`, or else
    that of the other tensors. Unless `keys` is given, there are as many keys as queries.
    """
    given = {"B": batch, "H": heads, "S": queries, "D": depth, "keys": queries if keys is None else keys}
    sizes = checked_sizes(given, {"B": BATCH, "S": QUERIES, "keys": QUERIES if keys is None else KEYS})
    if (order := str(layout).lower()) not in LAYOUTS:
        raise InputError(f"unknown layout {layout!r}; use {' or '.join(LAYOUTS)}")
    shape = sizes[0], largest(sizes[1]), sizes[2], largest(sizes[3]), sizes[4]
    usual = _usual_scale(shape[3])
    if scale is None or math.isclose(scale := positive_float("scale", scale), usual, rel_tol=1e-6):
        scale = usual
    own, of_mask = storage_dtype(dtype), storage_dtype(dtype if mask_dtype is None else mask_dtype)
    if of_mask != own and not mask:
        raise InputError("a mask's dtype is given, but no mask; add --mask, or leave --mask-dtype out")
    common = own, positive_int("threads", threads), of_mask
    return Attention(*shape, scale, bool(mask), bool(causal), order, *common)
