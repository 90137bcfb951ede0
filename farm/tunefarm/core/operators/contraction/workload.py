"""The contraction workload: `einsum`, and its spellings `matmul` and `bmm`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

import numpy as np

from tunefarm.core.dtypes import FLOAT32, INTEGER_WEIGHTS, STORAGE, UINT8, WEIGHTS, DType, storage_dtype, type_name
from tunefarm.core.errors import InputError
from tunefarm.core.index import Index, Variable
from tunefarm.core.operators.contraction.epilogue import Step, parse_epilogue
from tunefarm.core.operators.contraction.indices import Indices
from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.operators.contraction.quantization import Quantization
from tunefarm.core.sizes import positive_int
from tunefarm.core.workload import Argument, Array, changed_options, option_words

USUAL_GROUP = 128


@dataclass(frozen=True, eq=False, repr=False)
class Contraction(Product):
    indices: Indices
    dtype: DType
    out_dtype: DType
    epilogue: tuple[Step, ...]
    threads: int
    constant: str = ""
    weights: str = ""
    group: int = 0

    @cached_property
    def quantization(self) -> Quantization | None:
        if not self.group:
            return None
        return Quantization(INTEGER_WEIGHTS[self.weights], self.group, self.extents[3], self.extents[2], self.dtype)

    def to_spec(self) -> dict[str, Any]:
        indices = self.indices
        return {"operator": "einsum", "equation": indices.equation, "sizes": indices.spelt_sizes, **self._options()}

    def simplified(self) -> "Contraction":
        biased = self.indices.out[-1:] if Step("bias") in self.epilogue else ""
        return replace(self, indices=self.as_packed().indices.simplified(keep=biased))

    @property
    def ranges(self) -> tuple[Variable, ...]:
        sizes = self.indices.ranged_shape(self.indices.batch + self.indices.rows)
        return tuple(size for size in sizes if isinstance(size, Variable))

    @property
    def rangeable(self) -> Mapping[str, Index]:
        return {name: self.indices.ranged_count(group) for name, group in self.indices.groups.items()}

    def over(self, extents: Mapping[str, Index]) -> "Contraction":
        indices = self.simplified().indices
        for name, size in extents.items():
            indices = indices.with_group(name, size)
        return replace(self, indices=indices).checked()

    def at(self, sizes: Sequence[int]) -> "Contraction":
        letters = [letter for letter in self.indices.batch + self.indices.rows if letter in self.indices.lows]
        return replace(self, indices=self.indices.resized(dict(zip(letters, sizes, strict=True))))

    def checked(self) -> "Contraction":
        if self.indices.lows:
            if ranged := [letter for letter in self.terms.get(self.constant, "") if letter in self.indices.lows]:
                raise InputError(
                    f"size {ranged[0]} cannot have a range, since the constant {self.constant} has it; "
                    "give it one number, or make the other operand the constant"
                )
            self.simplified().indices.check_ranges()
        return self

    def as_packed(self) -> "Contraction":
        if not self.constant:
            return self
        return self.with_constant_as(self._packed_term)

    def with_constant_as(self, term: str) -> "Contraction":
        a, b = (term, self.indices.b) if self.constant == "a" else (self.indices.a, term)
        return replace(self, indices=replace(self.indices, a=a, b=b))

    @property
    def _packed_term(self) -> str:
        """The constant's letters as in a plain batched product, whatever the order in which the constant was given."""
        indices = self.indices
        own, other = (indices.a, indices.b) if self.constant == "a" else (indices.b, indices.a)
        summed = "".join(sorted(indices.summed, key=lambda letter: (other + own).index(letter)))
        order = indices.batch + (indices.rows + summed if self.constant == "a" else summed + indices.columns)
        return "".join(letter for letter in order if letter in own)

    @property
    def terms(self) -> dict[str, str]:
        """The index letters of each argument, in calling order."""
        indices = self.indices
        extra = {"bias": indices.out[-1:], "residual": indices.out, "gate": indices.out}
        used = {name: extra[name] for name in self.epilogue_operands}
        return {"a": indices.a, "b": indices.b, **used, "out": indices.out}

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return tuple(map(self._argument, self.terms))

    def _argument(self, name: str) -> Argument:
        if name == "b" and (integers := self.quantization):
            return Argument(name, UINT8, (integers.size_bytes,), pack_order=(0,), holds=integers.layout_words)
        letters, dtypes = self.terms[name], {"a": self.dtype, "b": STORAGE.get(self.weights, self.dtype)}
        order = tuple(map(letters.index, self._packed_term)) if name == self.constant else None
        return Argument.shaped(name, dtypes.get(name, self.out_dtype), self.indices.ranged_shape(letters), order)

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """Batch, rows, columns and reduction length."""
        indices = self.indices
        return tuple(map(indices.count, (indices.batch, indices.rows, indices.columns, indices.summed)))

    @property
    def flops(self) -> int:
        return 2 * self.indices.count(self.indices.out + self.indices.summed)

    @property
    def depth(self) -> int:
        return self.extents[-1]

    def _random(self, argument: Argument, rng: np.random.Generator) -> Array:
        if argument.holds and self.quantization:
            return self.quantization.random(rng, coarse=self.depth > self._longest_rounded_sum)
        return super()._random(argument, rng)

    def _summing(self, a: Array, b: Array, out: Array) -> Callable[[], object]:
        return _contract(self.indices, a, b, out)

    def _named(self, inputs: Sequence[Array], dtype: type[np.floating]) -> dict[str, Array]:
        named = dict(zip(self.terms, inputs, strict=False))
        if self.quantization:
            named["b"] = self.quantization.dequantized(named["b"], dtype).reshape(self.indices.shape(self.indices.b))
        return named

    @property
    def check_bytes(self) -> int:
        return super().check_bytes + (16 * self.indices.count(self.indices.b) if self.group else 0)

    def _options(self) -> dict[str, Any]:
        steps = [str(step) for step in self.epilogue]
        given = {"dtype": self.dtype, "out_dtype": self.out_dtype, "epilogue": steps, "threads": self.threads}
        given |= {"constant": "" if self.weights else self.constant, "weights": self.weights, "group": self.group}
        return changed_options(given, out_dtype=self.dtype, epilogue=[], constant="", weights="", group=0)

    def _identity(self) -> tuple[object, ...]:
        types = self.dtype, self.out_dtype, self.weights, self.group
        return self.indices.renamed(), *types, self.epilogue, self.threads, self.constant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Contraction) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        indices, sizes = self.indices, self.indices.spelt_sizes
        spelling = {"ab,bc->ac": "matmul", "abc,acd->abd": "bmm"}.get(indices.renamed().equation)
        if spelling:
            words = [spelling, *(str(sizes[letter]) for letter in indices.out + indices.summed)]
        else:
            words = ["einsum", f"'{indices.equation}'", *(f"{name}={size}" for name, size in sizes.items())]
        return " ".join([*words, *option_words(self._options())])


def _contract(indices: Indices, a: Array, b: Array, out: Array) -> Callable[[], object]:
    """A call that contracts into `out`: `matmul` on views where the indices allow it, which copies nothing."""
    rows, columns, summed = indices.rows, indices.columns, indices.summed
    orders = (indices.batch + rows + summed, indices.batch + summed + columns, indices.batch + rows + columns)
    terms = (indices.a, indices.b, indices.out)
    if max(map(len, (rows, columns, summed))) > 1 or list(map(sorted, orders)) != list(map(sorted, terms)):
        return lambda: np.einsum(indices.equation, a, b, out=out, optimize=True)
    batch, (m, n, k) = indices.shape(indices.batch), map(indices.count, (rows, columns, summed))
    left, right, result = (
        array.transpose([term.index(letter) for letter in order]).reshape(*batch, *shape)
        for array, term, order, shape in zip((a, b, out), terms, orders, ((m, k), (k, n), (m, n)), strict=True)
    )
    return lambda: np.matmul(left, right, out=result)


class Options(TypedDict, total=False):
    dtype: object
    out_dtype: object
    epilogue: str | Iterable[str]
    threads: int
    constant: str | None
    weights: object
    group: int | None


def einsum(
    equation: str,
    sizes: Mapping[str, int | range | Sequence[int | range]] | None = None,
    /,
    *,
    dtype: object = FLOAT32,
    out_dtype: object = None,
    epilogue: str | Iterable[str] = (),
    threads: int = 1,
    constant: str | None = None,
    weights: object = None,
    group: int | None = None,
    **named_sizes: int | range,
) -> Contraction:
    """Any contraction of two operands, as in `einsum("bhmk,bhkn->bmhn", b=1, h=16, m=384, n=384, k=64)`.

    Sums are float32 whatever the dtypes. A bias, a residual and a gate have the output's dtype.
    `constant` names the operand, `a` or `b`, that is a weight and may be packed once.
    With `weights`, `b` is a constant that is kept in that type. Integers have a scale and a zero per `group` steps.
    The axes of an ellipsis have their sizes under the name `...`.
    An index that is in both `a` and the output may have a range.
    """
    if unknown := [name for name in named_sizes if len(name) > 1]:
        raise InputError(
            f"unknown option {unknown[0]!r}; use dtype, out_dtype, epilogue, threads, constant, weights or group"
        )
    indices, weight = Indices.parse(equation, {**(sizes or {}), **named_sizes}), str(constant or "").lower()
    if weight not in ("", "a", "b"):
        raise InputError(f"the constant is {constant!r}; name one operand, a or b")
    kept, steps = _weights(indices, weight, weights, group)
    weight = "b" if kept else weight
    if weight and len(set(term := getattr(indices, weight))) < len(term):
        raise InputError(f"the constant {weight} repeats an index; take its diagonal first")
    workload = Contraction(
        indices,
        storage_dtype(dtype),
        storage_dtype(dtype if out_dtype is None else out_dtype),
        parse_epilogue(epilogue),
        positive_int("threads", threads),
        weight,
        "" if kept == storage_dtype(dtype) else kept,
        steps,
    ).checked()
    workload.quantization  # noqa: B018  It checks the group.
    return workload


def _weights(indices: Indices, constant: str, weights: object, group: int | None) -> tuple[str, int]:
    name = "" if weights is None else type_name(weights)
    if name and name not in WEIGHTS:
        raise InputError(f"weights cannot be {name!r}; use {', '.join(WEIGHTS)}")
    if name and constant == "a":
        raise InputError("weights says how b is kept, but the constant is a; swap the operands")
    if name not in INTEGER_WEIGHTS:
        if group is not None:
            raise InputError(f"only integer weights have groups; add --weights {' or '.join(INTEGER_WEIGHTS)}")
        return name, 0
    if indices.b != indices.summed + indices.columns or len(indices.summed) > 1 or len(indices.columns) > 1:
        raise InputError(f"{name} weights must be one matrix [K, N], which b is not; use matmul")
    if group == -1:  # As GPTQ spells it.
        return name, indices.count(indices.summed)
    return name, positive_int("the group", USUAL_GROUP if group is None else group)


def matmul(m: int | range, n: int, k: int, **options: Unpack[Options]) -> Contraction:
    """`[m, k] × [k, n] → [m, n]`, with the options of `einsum`."""
    return einsum("MK,KN->MN", {"M": m, "N": n, "K": k}, **options)


def bmm(b: int | range, m: int | range, n: int, k: int, **options: Unpack[Options]) -> Contraction:
    """`[b, m, k] × [b, k, n] → [b, m, n]`, with the options of `einsum`."""
    return einsum("BMK,BKN->BMN", {"B": b, "M": m, "N": n, "K": k}, **options)
