"""Element types. All that the code knows of one stands in its record here. Importing this loads no numpy."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from tunefarm.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Instructions:
    """A conversion that the hardware has: for each architecture, the assembly to float32 and the assembly back."""

    assembly: Mapping[str, tuple[str, str]]


@dataclass(frozen=True)
class BitArithmetic:
    """A conversion that any device can make, as C over `unsigned` values or vectors of them."""

    widen: str
    """A float32's bits, from the stored bits `u`."""
    narrow: str
    """The bits to store, from a float32's bits `u`. `nan` is 1 for a NaN, and else 0."""
    NAN = "(0x7f800000 - (u & 0x7fffffff)) >> 31"


Conversion = Instructions | BitArithmetic


class DType(str):
    """It is also its own name, so specs, numpy and users' programs take it as they take text."""

    bits: int
    c_type: str
    """Its spelling in header-free source. A float that C lacks is an unsigned integer of its bits."""
    mantissa_bits: int
    conversion: Conversion | None
    """How a float that C lacks becomes a float32, and how it is made from one."""
    tensor_cores: bool
    """Whether a GPU multiplies it as it is stored. Tensor cores round less well, which tolerances allow for."""
    package: str
    """The Python package that has its numpy type."""

    def __new__(
        cls,
        name: str,
        bits: int,
        c_type: str,
        mantissa_bits: int = 0,
        conversion: Conversion | None = None,
        *,
        tensor_cores: bool = False,
        package: str = "numpy",
    ) -> Self:
        own = super().__new__(cls, name)
        own.bits, own.c_type, own.mantissa_bits = bits, c_type, mantissa_bits
        own.conversion, own.tensor_cores, own.package = conversion, tensor_cores, package
        return own

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (str(self),)

    @property
    def item_bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.mantissa_bits > 0

    @property
    def short_name(self) -> str:
        """Its name in generated source, such as `f16`."""
        return self.replace("float", "f").replace("uint", "u").replace("int", "i")

    @property
    def header_type(self) -> str:
        """Its spelling in a C header that includes stdint.h."""
        if self.conversion:
            return f"uint{self.bits}_t"
        return self.c_type if self.is_float else f"{self}_t"

    @property
    def arithmetic(self) -> "DType":
        """The type in which a GPU multiplies it. A CPU multiplies in float32, and all sums are float32."""
        return self if self.tensor_cores else FLOAT32

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next value."""
        return 2.0**-self.mantissa_bits

    @property
    def largest(self) -> float:
        return float((2 - self.epsilon) * 2.0 ** (2 ** (self.bits - self.mantissa_bits - 2) - 1))

    @cached_property
    def numpy(self) -> "np.dtype[Any]":
        """Once this has been read, numpy also knows the type by name."""
        import numpy as np

        return np.dtype(getattr(importlib.import_module(self.package), self))  # type: ignore[no-any-return]


FLOAT64 = DType("float64", 64, "double", 52)
FLOAT32 = DType("float32", 32, "float", 23)
# Assembly, because compilers disagree on the builtins' names, and older ones lack _Float16.
_HALF_INSTRUCTIONS = {
    "x86_64": ("vcvtph2ps %1, %0", "vcvtps2ph $0, %1, %0"),
    "aarch64": ("fcvtl %0.4s, %1.4h", "fcvtn %0.4h, %1.4s"),
    "ptx": ("cvt.f32.f16 %0, %1;", "cvt.rn.f16.f32 %0, %1;"),
}
FLOAT16 = DType("float16", 16, "unsigned short", 10, Instructions(_HALF_INSTRUCTIONS), tensor_cores=True)
# It is the upper half of a float32, rounded to the nearest even. V100 and Turing tensor cores take only float16, whose
# range is far smaller, so it is multiplied as float32.
_UPPER_HALF = BitArithmetic("u << 16", "(u + ((0x7fff + (u >> 16 & 1)) & (nan - 1))) >> 16 | nan << 6")
BFLOAT16 = DType("bfloat16", 16, "unsigned short", 7, _UPPER_HALF, package="ml_dtypes")

STORAGE: Mapping[str, DType] = {dtype: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16)}
"""The types that the built-in operators take."""
INTEGERS = tuple(
    DType(f"{prefix}int{bits}", bits, f"{sign} {kind}")
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
)
_BY_NAME: Mapping[str, DType] = {dtype: dtype for dtype in (*STORAGE.values(), FLOAT64, *INTEGERS)}
INT32, UINT32, UINT8 = _BY_NAME["int32"], _BY_NAME["uint32"], _BY_NAME["uint8"]
INTEGER_WEIGHTS = {"int8": 8, "int4": 4}
WEIGHTS = (FLOAT16, BFLOAT16, *INTEGER_WEIGHTS)
"""The types in which a product may keep its weight, whatever its other operand's."""


def dtype_named(name: str) -> DType:
    return _BY_NAME[name]


def type_name(given: object) -> str:
    """Reads a type that is given as text, or as numpy's or PyTorch's object."""
    return str(getattr(given, "__name__", given)).lower().removeprefix("torch.")


def storage_dtype(given: object) -> DType:
    if (name := type_name(given)) not in STORAGE:
        raise InputError(f"unknown dtype {name!r}; use {', '.join(STORAGE)}")
    return STORAGE[name]
