"""Integer weights. Each is (q - zero) × scale, with a scale and a zero for each column and each group of steps."""

from dataclasses import dataclass

import numpy as np

from tunefarm.core.dtypes import UINT8, DType
from tunefarm.core.errors import InputError
from tunefarm.core.index import ceil_div
from tunefarm.core.workload import Argument, Array

GROUP_MULTIPLE = 16


@dataclass(frozen=True)
class Quantization:
    """One weight matrix. A kernel's constant is its scales, its zeros and its values, one after another in one buffer.

    Each is row-major. With 4 bits, a byte of values holds two steps of one column, the earlier in its low half.
    """

    bits: int
    group: int
    depth: int
    columns: int
    dtype: DType
    """The type of the scales."""

    def __post_init__(self) -> None:
        if self.depth % self.group or (self.group % GROUP_MULTIPLE and self.group != self.depth):
            fitting = [size for size in (128, 64, 32, GROUP_MULTIPLE) if self.depth % size == 0]
            raise InputError(
                f"a group of {self.group} does not fit a sum of {self.depth} steps; give a multiple of "
                f"{GROUP_MULTIPLE} that divides it, or the whole sum, such as {[*fitting, self.depth][0]}"
            )

    @property
    def groups(self) -> int:
        return self.depth // self.group

    @property
    def largest(self) -> int:
        return (1 << self.bits) - 1

    @property
    def zeros_offset(self) -> int:
        return self.groups * self.columns * self.dtype.item_bytes

    @property
    def values_offset(self) -> int:
        return self.zeros_offset + self.groups * self.columns

    @property
    def size_bytes(self) -> int:
        return self.values_offset + ceil_div(self.depth * self.bits, 8) * self.columns

    @property
    def parts(self) -> tuple[Argument, Argument, Argument]:
        """What a user gives to be packed."""
        each = self.groups, self.columns
        q = Argument("q", UINT8, (self.depth, self.columns))
        return q, Argument("scales", self.dtype, each), Argument("zeros", UINT8, each)

    @property
    def layout_words(self) -> str:
        q, scales, zeros = self.parts
        pairs = ", with rows 2i and 2i + 1 in the low and high halves of row i's bytes" if self.bits == 4 else ""
        return f"scales ({self.dtype} {scales.spelt_shape}), zeros {zeros.spelt_shape} and q {q.spelt_shape}{pairs}"

    def join(self, q: Array, scales: Array, zeros: Array) -> Array:
        """The constant's bytes."""
        for part, values in zip(self.parts, (q, scales, zeros), strict=True):
            part.check(str(values.dtype), values.shape)
            if part.dtype is UINT8 and (most := int(values.max())) > self.largest:
                raise InputError(
                    f"{part.name} holds {most}, but int{self.bits} ends at {self.largest}; "
                    "give one value in each byte, not packed ones"
                )
        if self.bits == 4:
            q, odd = q[::2].copy(), q[1::2]
            q[: len(odd)] |= odd << 4
        return np.concatenate([np.ravel(one).view(np.uint8) for one in (scales, zeros, q)])

    def split(self, joined: Array) -> tuple[Array, Array, Array]:
        """The inverse of `join`."""
        scales, zeros, q = np.split(joined, [self.zeros_offset, self.values_offset])
        q, each = q.reshape(-1, self.columns), (self.groups, self.columns)
        if self.bits == 4:
            q = np.stack([q & 15, q >> 4], axis=1).reshape(-1, self.columns)[: self.depth]
        return q, scales.view(self.dtype.numpy).reshape(each), zeros.reshape(each)

    def dequantized(self, joined: Array, dtype: type[np.floating]) -> Array:
        q, scales, zeros = self.split(joined)
        weights = q.reshape(self.groups, self.group, self.columns).astype(dtype)
        weights -= zeros[:, None]
        weights *= scales[:, None].astype(dtype)
        return weights.reshape(q.shape)

    def random(self, rng: np.random.Generator, coarse: bool) -> Array:
        """A constant whose weights lie between -2 and 2. With `coarse`, all scales are powers of two.

        Tensor cores may take the weights rounded to their type, so for that type scales have too few bits to round.
        """
        q, scales, zeros = (rng.integers(0, self.largest + 1, one.shape, np.uint8) for one in self.parts)
        digits = self.dtype.mantissa_bits + 1 - (self.bits if self.dtype.tensor_cores else 0)
        sizes: Array = rng.integers(1 << digits - 1, 1 << digits, scales.shape) / 2.0**digits
        if coarse:
            sizes = 2.0 ** np.round(np.log2(sizes))
        signed = np.where(scales & 1, sizes, -sizes) / 2.0 ** (self.bits - 1)
        return self.join(q, signed.astype(self.dtype.numpy), zeros)
