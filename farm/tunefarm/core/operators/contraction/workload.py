"""The contraction workload: `einsum`, and its spellings `matmul` and `bmm`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

import numpy as np

from tunefarm.core.dtypes import FLOAT32, DType, storage_dtype
from tunefarm.core.elementwise import is_transcendental, operands_of
from tunefarm.core.elementwise_numpy import update
from tunefarm.core.errors import InputError
from tunefarm.core.index import Index, Variable
from tunefarm.core.operators.contraction.epilogue import Step, apply_exactly, parse_epilogue
from tunefarm.core.operators.contraction.indices import Indices
from tunefarm.core.sizes import positive_int
from tunefarm.core.workload import Argument, Array, Computation, changed_options, option_words


@dataclass(frozen=True, eq=False, repr=False)
class Contraction(Computation):
    indices: Indices
    dtype: DType
    out_dtype: DType
    epilogue: tuple[Step, ...]
    threads: int
    constant: str = ""
    """The operand that is a weight, if one is."""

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
        extra = {"bias": indices.out[-1:], "residual": indices.out}
        used = {name: extra[name] for step in self.epilogue for name in operands_of(step.tree)}
        return {"a": indices.a, "b": indices.b, **used, "out": indices.out}

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return tuple(
            Argument.shaped(
                name,
                self.dtype if name in ("a", "b") else self.out_dtype,
                self.indices.ranged_shape(letters),
                tuple(map(letters.index, self._packed_term)) if name == self.constant else None,
            )
            for name, letters in self.terms.items()
        )

    @property
    def extents(self) -> tuple[int, ...]:
        """Batch, rows, columns and reduction length."""
        indices = self.indices
        return tuple(map(indices.count, (indices.batch, indices.rows, indices.columns, indices.summed)))

    @property
    def flops(self) -> int:
        return 2 * self.indices.count(self.indices.out + self.indices.summed)

    @property
    def has_transcendental(self) -> bool:
        return any(is_transcendental(step.tree) for step in self.epilogue)

    @property
    def _longest_rounded_sum(self) -> int:
        """Past this many terms, rounding in a float32 sum could hide a missing one, so inputs become ±1 and sums exact.

        Tensor cores get there sooner, since they truncate where other units round.
        """
        return 2**13 if self.dtype.tensor_cores else 2**18

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Magnitudes lie between 0.5 and 1, so a dropped product moves its sum by 0.25 or more."""
        inputs = []
        for argument in self.arguments[:-1]:
            values = np.asarray(rng.random(argument.shape, np.float32) - np.float32(0.5))
            if self.extents[-1] > self._longest_rounded_sum:
                values = np.copysign(np.float32(1), values)
            else:
                values += np.copysign(np.float32(0.5), values)
            inputs.append(np.asarray(values, argument.dtype))
        return inputs

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        operands = {name: values.astype(np.float64) for name, values in zip(self.terms, inputs, strict=False)}
        sums = np.empty(self.arguments[-1].shape)
        _contract(self.indices, operands["a"], operands["b"], sums)()
        # Partial sums grow as the root of the length, and so does the number of roundings that add up.
        depth, longest = self.extents[-1], self._longest_rounded_sum
        slack = np.array(2.0**-22 * (min(depth, longest) + 16))
        if self.dtype.tensor_cores and depth <= longest:
            # A tensor core may lose a last place of the partial sum for every four products, always toward zero.
            slack = slack + 2.0**-23 * depth / 4 * (np.abs(sums) + 2 * depth**0.5)
        return apply_exactly(self.epilogue, sums, slack, operands)

    def numpy_call(self, inputs: Sequence[Array], out: Array) -> Callable[[], object]:
        """numpy's BLAS has no 16-bit floats, so such operands are widened on each call, which is its fastest way."""
        given = dict(zip(self.terms, inputs, strict=False))
        wide = {name: np.asarray(values, np.float32) for name, values in given.items()}
        sums = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
        contract = _contract(self.indices, wide["a"], wide["b"], sums)
        narrow = [name for name in given if wide[name] is not given[name]]

        def call() -> None:
            for name in narrow:
                np.copyto(wide[name], given[name])
            contract()
            for step in self.epilogue:
                update(step.tree, sums, wide)
            if sums is not out:
                np.copyto(out, sums)

        return call if narrow or self.epilogue or sums is not out else contract

    def _options(self) -> dict[str, Any]:
        steps = [str(step) for step in self.epilogue]
        given = {"dtype": self.dtype, "out_dtype": self.out_dtype, "epilogue": steps, "threads": self.threads}
        return changed_options({**given, "constant": self.constant}, out_dtype=self.dtype, epilogue=[], constant="")

    def _identity(self) -> tuple[object, ...]:
        return self.indices.renamed(), self.dtype, self.out_dtype, self.epilogue, self.threads, self.constant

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


def einsum(
    equation: str,
    sizes: Mapping[str, int | range] | None = None,
    /,
    *,
    dtype: object = FLOAT32,
    out_dtype: object = None,
    epilogue: str | Iterable[str] = (),
    threads: int = 1,
    constant: str | None = None,
    **named_sizes: int | range,
) -> Contraction:
    """Any contraction of two operands, as in `einsum("bhmk,bhkn->bmhn", b=1, h=16, m=384, n=384, k=64)`.

    Sums are float32 whatever the dtypes. A bias and a residual have the output's dtype.
    `constant` names the operand, `a` or `b`, that is a weight and may be packed once.
    An index that is in both `a` and the output may have a range.
    """
    if unknown := [name for name in named_sizes if len(name) > 1]:
        raise InputError(f"unknown option {unknown[0]!r}; use dtype, out_dtype, epilogue, threads or constant")
    indices, weight = Indices.parse(equation, {**(sizes or {}), **named_sizes}), str(constant or "").lower()
    if weight not in ("", "a", "b"):
        raise InputError(f"the constant is {constant!r}; name one operand, a or b")
    if weight and len(set(term := getattr(indices, weight))) < len(term):
        raise InputError(f"the constant {weight} repeats an index; take its diagonal first")
    return Contraction(
        indices,
        storage_dtype(dtype),
        storage_dtype(dtype if out_dtype is None else out_dtype),
        parse_epilogue(epilogue),
        positive_int("threads", threads),
        weight,
    ).checked()


def matmul(m: int | range, n: int, k: int, **options: Unpack[Options]) -> Contraction:
    """`[m, k] × [k, n] → [m, n]`, with the options of `einsum`."""
    return einsum("MK,KN->MN", {"M": m, "N": n, "K": k}, **options)


def bmm(b: int | range, m: int | range, n: int, k: int, **options: Unpack[Options]) -> Contraction:
    """`[b, m, k] × [b, k, n] → [b, m, n]`, with the options of `einsum`."""
    return einsum("BMK,BKN->BMN", {"B": b, "M": m, "N": n, "K": k}, **options)
