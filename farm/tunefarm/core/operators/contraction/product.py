"""What contractions and convolutions share: sums of products of `a` and `b`, and then an epilogue."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tunefarm.core.dtypes import FLOAT32, STORAGE, DType
from tunefarm.core.elementwise import is_transcendental, operands_of
from tunefarm.core.elementwise_numpy import update
from tunefarm.core.operators.contraction.epilogue import Step, apply_exactly
from tunefarm.core.workload import Argument, Array, Computation


class Product(Computation):
    dtype: DType
    out_dtype: DType
    epilogue: tuple[Step, ...]
    constant: str
    """The operand that is a weight, if one is."""
    weights: str = ""
    """The type in which the constant `b` is kept, if it is not `dtype`."""
    group: int = 0
    """For integer weights, how many steps of the sum share a scale and a zero."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """The number of products in each sum."""

    @abstractmethod
    def _summing(self, a: Array, b: Array, out: Array) -> Callable[[], object]:
        """A call that puts the sums into `out`, in the arrays' own type."""

    @property
    def tensor_cores(self) -> bool:
        """Whether a GPU may multiply in `dtype`. Another float's weights need not fit that."""
        return self.dtype.tensor_cores and self.weights not in STORAGE

    @property
    def arithmetic(self) -> DType:
        return self.dtype if self.tensor_cores else FLOAT32

    @property
    def epilogue_operands(self) -> list[str]:
        return [name for step in self.epilogue for name in operands_of(step.tree)]

    @property
    def has_transcendental(self) -> bool:
        return any(is_transcendental(step.tree) for step in self.epilogue)

    @property
    def _longest_rounded_sum(self) -> int:
        """Past this many terms, rounding in a float32 sum could hide a missing one, so inputs become ±1 and sums exact.

        Tensor cores get there sooner, since they truncate where other units round.
        """
        return 2**13 if self.tensor_cores else 2**18

    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        return [self._random(argument, rng) for argument in self.arguments[:-1]]

    def _random(self, argument: Argument, rng: np.random.Generator) -> Array:
        """Magnitudes lie between 0.5 and 1, so a dropped product moves its sum by 0.25 or more."""
        values = np.asarray(rng.random(argument.shape, np.float32) - np.float32(0.5))
        if self.depth > self._longest_rounded_sum:
            values = np.copysign(np.float32(1), values)
        else:
            values += np.copysign(np.float32(0.5), values)
        return np.asarray(values, argument.dtype)

    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        operands = {name: values.astype(np.float64) for name, values in self._named(inputs, np.float64).items()}
        sums = np.empty(self.arguments[-1].shape)
        self._summing(operands["a"], operands["b"], sums)()
        # Partial sums grow as the root of the length, and so does the number of roundings that add up.
        depth, longest = self.depth, self._longest_rounded_sum
        slack = np.array(2.0**-22 * (min(depth, longest) + 16))
        if self.tensor_cores and depth <= longest:
            # A tensor core may lose a last place of the partial sum for every four products, always toward zero.
            slack = slack + 2.0**-23 * depth / 4 * (np.abs(sums) + 2 * depth**0.5)
        # Integer weights reach 2, and a kernel may take a group's zero off its sum and not off each value.
        return apply_exactly(self.epilogue, sums, slack * (2 if self.group else 1), operands)

    def _named(self, inputs: Sequence[Array], dtype: type[np.floating]) -> Mapping[str, Array]:
        """The inputs as numpy computes with them. Any that must be decoded for that get the type."""
        return {argument.name: values for argument, values in zip(self.arguments, inputs, strict=False)}

    def numpy_call(self, inputs: Sequence[Array], out: Array) -> Callable[[], object]:
        """numpy's BLAS has no 16-bit floats, so such operands are widened on each call, which is its fastest way.

        Integer weights are kept as float32.
        """
        given = self._named(inputs, np.float32)
        wide = {name: np.asarray(values, np.float32) for name, values in given.items()}
        sums = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
        summing = self._summing(wide["a"], wide["b"], sums)
        narrow = [name for name in given if wide[name] is not given[name]]

        def call() -> None:
            for name in narrow:
                np.copyto(wide[name], given[name])
            summing()
            for step in self.epilogue:
                update(step.tree, sums, wide)
            if sums is not out:
                np.copyto(out, sums)

        return call if narrow or self.epilogue or sums is not out else summing
