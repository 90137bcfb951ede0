"""What every operator provides, so that the tracker, the agent and the search need not know any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tunefarm.core.dtypes import FLOAT32, DType
from tunefarm.core.errors import InputError
from tunefarm.core.index import Index, Variable, largest, substitute
from tunefarm.core.keys import digest_json
from tunefarm.core.schedule import Config
from tunefarm.core.sizes import spelt_size

Array = NDArray[Any]
_COPIES_OF_A_RANGE = 5
_FINALISTS = 9
"""Each holds its own packed copy of a range's constant."""


def changed_options(given: Mapping[str, Any], **defaults: object) -> dict[str, Any]:
    """Those that are not at their default, as plain JSON data."""
    defaults = {"dtype": FLOAT32, "threads": 1, **defaults}
    changed = {name: value for name, value in given.items() if value != defaults[name]}
    return {name: str(value) if isinstance(value, DType) else value for name, value in changed.items()}


def option_words(options: Mapping[str, Any]) -> list[str]:
    """The options as the command line takes them."""
    words = []
    for name, value in options.items():
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:
            words.append(",".join(value) if isinstance(value, list) else str(value))
    return words


@dataclass(frozen=True)
class Argument:
    """One row-major buffer that a kernel reads or writes."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    """Where a size has a range, this has its upper end."""
    role: Literal["in", "out", "inout"] = "in"
    pack_order: tuple[int, ...] | None = None
    """A constant's axes, in the order in which the packing reads them."""
    value: int | float | None = None
    """A scalar's value, which is part of the workload and not given in a call."""
    zeroed: bool = False
    """Whether each call starts by filling it with zeros."""
    symbol: bool = False
    """Whether it is copied to the CUDA constant of its name."""
    passed: bool = True
    ranged_shape: tuple[Index, ...] = ()
    """The shape in terms of the workload's ranges. It is empty if the shape is fixed."""
    cache_axis: int | None = None
    """Along this axis its buffer may be longer than its shape, by the workload's `capacity`."""
    holds: str = ""
    """What its bytes are, if they are several arrays that `Kernel.pack` joins."""

    @classmethod
    def shaped(cls, name: str, dtype: DType, shape: Sequence[Index], pack_order: tuple[int, ...] | None = None) -> Self:
        """One of a built-in operator's, whose output is named `out`."""
        most = tuple(map(largest, shape))
        ranged = () if most == tuple(shape) else tuple(shape)
        return cls(name, dtype, most, "out" if name == "out" else "in", pack_order, ranged_shape=ranged)

    def __post_init__(self) -> None:
        self.dtype.numpy  # noqa: B018  Callers hand the dtype to numpy, which must then know its name.

    @property
    def item_bytes(self) -> int:
        return self.dtype.item_bytes

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def bits(self) -> int:
        """A scalar's bytes, as one number."""
        return int.from_bytes(np.array(self.value, self.dtype.numpy).tobytes(), "little")

    @property
    def spelt_shape(self) -> str:
        return f"[{', '.join(str(spelt_size(size)) for size in self.ranged_shape or self.shape)}]"

    def check(self, dtype: str, shape: tuple[int, ...]) -> None:
        """A shape that has ranges is checked with the call's other tensors, and not here."""
        if dtype != self.dtype or (shape != self.shape and not self.ranged_shape):
            if self.holds:
                raise InputError(f"{self.name} is quantized, and not packed; give it as kernel.pack(q, scales, zeros)")
            given = dtype if self.cache_axis else f"{dtype} {list(shape)}"  # A cache's first row stands in for it.
            raise InputError(
                f"{self.name} is {given}, but the kernel takes {self.dtype} {self.spelt_shape}; "
                "convert it, or load the kernel for that workload"
            )


class Workload(ABC):
    """What to compute. Frozen; `str()` gives the words that the command line takes.

    If some sizes have ranges, then shapes, extents and counts are those at the ranges' upper ends.
    """

    threads: int
    recorded = False
    """Whether it is known only from recordings."""
    custom = False
    """Whether its source is a user's."""

    @property
    def backend(self) -> str:
        """The name of the only backend that can build it, if there is only one."""
        return ""

    @abstractmethod
    def to_spec(self) -> dict[str, Any]:
        """JSON data with an `operator` field. Options at their default are left out, so new ones change no key."""

    @abstractmethod
    def simplified(self) -> Self:
        """The one spelling shared by all workloads that read and write the same bytes in the same way."""

    @property
    @abstractmethod
    def arguments(self) -> tuple[Argument, ...]:
        """The arguments in calling order. A built-in operator's output comes last."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def extents(self) -> tuple[int, ...]:
        """The sizes by which two workloads of one operator are near or far."""

    @property
    def ranges(self) -> tuple[Variable, ...]:
        """The sizes that a kernel takes at run time, in the order in which it takes them."""
        return tuple(dict.fromkeys(one for one in self.rangeable.values() if isinstance(one, Variable)))

    @property
    def capacity(self) -> Variable | None:
        """The positions that its KV cache has room for, if a kernel takes that at run time too."""
        return None

    @property
    def size_parameters(self) -> tuple[Variable, ...]:
        """All that a kernel takes at run time, in order."""
        return self.ranges if self.capacity is None else (*self.ranges, self.capacity)

    @property
    def rangeable(self) -> Mapping[str, Index]:
        """The extents that may have a range, by the names in `core.sizes`."""
        return {}

    @property
    def fixed_extents(self) -> tuple[int, ...]:
        """Its extents, with 1 for each that may have a range."""
        return self.over(dict.fromkeys(self.rangeable, 1)).extents

    def over(self, extents: Mapping[str, Index]) -> Self:
        """The same workload with other values, or with ranges, for some of `rangeable`."""
        return self

    def at(self, sizes: Sequence[int]) -> Self:
        """The workload with a value for each of its ranges."""
        values = {one.name: size for one, size in zip(self.ranges, sizes, strict=True)}
        return self.over({name: substitute(extent, values) for name, extent in self.rangeable.items()})

    @property
    def arithmetic(self) -> DType:
        """The type in which a GPU multiplies."""
        return self.arguments[0].dtype.arithmetic

    @property
    def judged_by_default(self) -> bool:
        """Whether the default schedule's output is the reference."""
        return False

    def allows(self, config: Config) -> bool:
        """Whether a schedule that was tuned under this workload's key may be served for it."""
        return True

    def as_packed(self) -> Self:
        """The workload with its constant in the layout that the packing reads."""
        return self

    @property
    def constant_place(self) -> int | None:
        """The constant's position among the arguments, if there is one."""
        return next((place for place, one in enumerate(self.arguments) if one.pack_order is not None), None)

    def __repr__(self) -> str:
        return f"<Workload {self}>"

    @property
    def variant(self) -> str:
        """Equal for fixed workloads that differ in their sizes alone. A range has its `range_variant`."""
        return self.range_variant if self.ranges else digest_json({**self.simplified().to_spec(), "sizes": None})

    @cached_property
    def range_variant(self) -> str:
        """Equal for a range and for all that it might hold."""
        return digest_json(["range", self.over(dict.fromkeys(self.rangeable, 1)).digest])

    @cached_property
    def digest(self) -> str:
        return digest_json(self.simplified().to_spec())

    @property
    def moved_bytes(self) -> int:
        """The least that a call must read and write."""
        return sum(one.size_bytes * (1 + (one.role == "inout")) for one in self.arguments if one.value is None)

    @property
    def check_bytes(self) -> int:
        """Memory needed to verify a kernel: the buffers, their copies, the float64 reference and its temporaries."""

        def bytes_for(argument: Argument) -> int:
            if argument.ranged_shape:  # The reference repeats along the batch and the rows, and so stays small.
                return _COPIES_OF_A_RANGE * argument.size_bytes
            packed = _FINALISTS * argument.item_bytes if self.ranges and argument.pack_order is not None else 0
            return math.prod(argument.shape) * (packed + (48 if argument.role == "out" else 24))

        return sum(map(bytes_for, self.arguments))


class Computation(Workload):
    """A workload whose meaning is known, so that a kernel for it can be verified."""

    @abstractmethod
    def make_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Random inputs on which any skipped work shows in the output."""

    @abstractmethod
    def reference(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        """The float64 result, and how far from it each element may be before rounding to the output's dtype."""

    @abstractmethod
    def numpy_call(self, inputs: Sequence[Array], out: Array) -> Callable[[], object]:
        """The same computation as a numpy user would run it, to time beside a kernel."""
