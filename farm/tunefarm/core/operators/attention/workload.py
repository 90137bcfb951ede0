"""The fused attention workload: softmax(scale × q kᵀ + mask) v."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tunefarm.core.dtypes import FLOAT32, DType, storage_dtype
from tunefarm.core.errors import InputError
from tunefarm.core.index import Index, Variable, largest
from tunefarm.core.sizes import BATCH, CAPACITY, KEYS, QUERIES, checked_sizes, positive_float, positive_int, spelt_size
from tunefarm.core.workload import Argument, Array, Computation, changed_options, option_words

LAYOUTS = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3)}
"""The order in memory of batch, head, position and depth."""
MASK_PLACE = 3
"""The mask's place among the arguments, after q, k and v."""
_SCORES_AT_ONCE = 1 << 20
_MAX_CACHE_ELEMENTS = 2**30 - 1
"""A cache may have more room than its range has keys, for as long as a GPU's 32-bit offsets reach it."""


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
    kv_heads: int
    mask_per_head: bool
    causal_lower_right: bool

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
    def group(self) -> int:
        """How many query heads in a row share a KV head."""
        return self.heads // self.kv_heads

    @property
    def is_causal(self) -> bool:
        return self.causal or self.causal_lower_right

    @property
    def diagonal(self) -> Index:
        """Under a causal mask, a query sees the keys up to its own position plus this. It may be negative."""
        return self.num_keys - self.num_queries if self.causal_lower_right and self.num_keys != self.num_queries else 0

    @cached_property
    def capacity(self) -> Variable | None:
        if not (isinstance(keys := self.num_keys, Variable) and keys.name == KEYS):
            return None
        room = _MAX_CACHE_ELEMENTS // (self.batch * self.kv_heads * self.depth)
        return Variable(CAPACITY, keys.low, max(keys.high, room))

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
        order, heads = LAYOUTS[self.layout], self.heads if self.mask_per_head else 1

        def shaped(name: str, heads: int, positions: Index) -> Argument:
            sizes = self.batch_size, heads, positions, self.depth
            return Argument.shaped(name, self.dtype, [sizes[axis] for axis in order])

        cache_axis = None if self.capacity is None else order.index(2)
        mask = Argument.shaped("mask", self.mask_dtype, (self.batch_size, heads, self.num_queries, self.num_keys))
        return (
            shaped("q", self.heads, self.num_queries),
            *(replace(shaped(name, self.kv_heads, self.num_keys), cache_axis=cache_axis) for name in "kv"),
            *([mask] if self.mask else []),
            shaped("out", self.heads, self.num_queries),
        )

    def strides(self, heads: int, positions: Index) -> tuple[Index, Index, Index]:
        """The distances in elements between batches, heads and positions, in a tensor that has so many."""
        inner = (positions * self.depth, self.depth) if self.layout == "bhsd" else (self.depth, heads * self.depth)
        return heads * positions * self.depth, *inner

    @property
    def extents(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.depth, self.keys

    @property
    def flops(self) -> int:
        diagonal = min(self.queries, self.keys)
        unseen = diagonal * self.keys - diagonal * (diagonal + 1) // 2 if self.causal else 0
        if self.causal_lower_right:
            unseen = (self.queries - diagonal) * self.keys + diagonal * (diagonal - 1) // 2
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
        last_seen = np.arange(self.queries) + (self.keys - self.queries if self.causal_lower_right else 0)

        def grouped(left: Array, right: Array) -> Array:
            product: Array = left.reshape(self.kv_heads, -1, left.shape[-1]) @ right
            return product.reshape(self.heads, -1, right.shape[-1])

        for batch in range(self.batch):
            for rows in (slice(first, first + step) for first in range(0, self.queries, step)):
                scores = grouped(q[batch, :, rows] * self.scale, k[batch].swapaxes(1, 2))
                if self.mask:
                    scores += inputs[3][batch, :, rows]
                if self.is_causal:
                    scores[:, last_seen[rows, None] < np.arange(self.keys)] = -np.inf
                scores -= scores.max(axis=-1, keepdims=True, initial=np.finfo(scores.dtype).min)
                weights = np.exp(scores, out=scores)
                total = weights.sum(axis=-1, keepdims=True).clip(1)
                result[batch, :, rows] = grouped(weights, v[batch]) / total
                if norms is not None:
                    self._by_head(norms)[batch, :, rows] = np.linalg.norm(weights, axis=-1, keepdims=True) / total

    def _options(self) -> dict[str, Any]:
        keys = {} if self.num_keys == self.num_queries else {"keys": spelt_size(self.num_keys)}
        usual: dict[str, Any] = {"scale": _usual_scale(self.depth), "kv_heads": self.heads}
        usual |= dict.fromkeys(("mask", "mask_per_head", "causal", "causal_lower_right"), False)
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
    kv_heads: int | None = None,
    mask_per_head: bool = False,
    causal_lower_right: bool = False,
) -> Attention:
    """Computes what PyTorch's `scaled_dot_product_attention` does, so a query that may see no key gives zeros.

    The mask is added to the scores, and has the shape `[batch, 1, queries, keys]`, or with `mask_per_head` one for
    each head. Its type is `mask_dtype`, or else that of the other tensors. Unless `keys` is given, there are as many
    keys as queries. `causal` aligns the first query with the first key, `causal_lower_right` the last with the last.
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
    if shape[1] % (shared := shape[1] if kv_heads is None else positive_int("kv_heads", kv_heads)):
        raise InputError(f"{shared} KV heads do not divide {shape[1]} query heads; give a number that does")
    if causal and causal_lower_right:
        raise InputError("a causal mask has one alignment; give --causal or --causal-lower-right, not both")
    mask = mask or mask_per_head
    if of_mask != own and not mask:
        raise InputError("a mask's dtype is given, but no mask; add --mask, or leave --mask-dtype out")
    common = own, positive_int("threads", threads), of_mask
    decoding = shared, bool(mask_per_head), bool(causal_lower_right)
    return Attention(*shape, scale, bool(mask), bool(causal), order, *common, *decoding)
