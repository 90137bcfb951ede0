"""A schedule, and the kernel that is built from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from tunefarm.core.backends import Backend, backend_requiring
from tunefarm.core.dispatch import Dispatch
from tunefarm.core.keys import digest_bytes, digest_json

Value = int | float | bool | str
Config = Mapping[str, Value]
Resources = Mapping[str, float]
"""What a compiler reports of a kernel, such as its registers."""


@dataclass(frozen=True)
class Schedule:
    template: str
    version: int
    config: Config

    @cached_property
    def digest(self) -> str:
        return digest_json([self.template, self.version, dict(self.config)])

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True)
class Launch:
    """One CUDA kernel's launch. Its parameters are the arguments' addresses, any sizes, and any workspace's address."""

    symbol: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Launch":
        return cls(data["symbol"], tuple(data["grid"]), tuple(data["block"]), data["shared_bytes"])


@dataclass(frozen=True)
class Packing:
    """How a constant is packed. The function's arguments are the constant and its packed copy."""

    symbol: str
    packed_bytes: int
    launch: Launch | None = None


@dataclass(frozen=True)
class Entrypoint:
    """What a caller must know about a binary."""

    symbol: str
    workspace_bytes: int
    requires: tuple[str, ...]
    """Processor features, or one sm."""
    steps: tuple[Launch, ...] = ()
    alignments: tuple[int, ...] = ()
    """Each argument's alignment in bytes. It is empty if their dtypes' will do."""
    packing: Packing | None = None
    dispatch: Dispatch | None = None
    """For a range, `workspace_bytes` and the steps' grids are the largest, and this gives them at any sizes."""

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Entrypoint":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        steps, packing = tuple(map(Launch.from_data, data.get("steps", ()))), data.get("packing")
        if packing:
            launch = packing["launch"] and Launch.from_data(packing["launch"])
            packing = Packing(packing["symbol"], packing["packed_bytes"], launch)
        requires, alignments = tuple(data["requires"]), tuple(data.get("alignments", ()))
        dispatch = Dispatch.from_data(data["dispatch"]) if data.get("dispatch") else None
        return cls(data["symbol"], data["workspace_bytes"], requires, steps, alignments, packing, dispatch)

    def steps_at(self, sizes: Sequence[int]) -> tuple[Launch, ...]:
        if not (dispatch := self.dispatch):
            return self.steps
        named = {step.symbol: step for step in self.steps}
        grids = dispatch.variants[dispatch.variant_for(sizes)].grids
        steps = (replace(named[one.launch], grid=(dispatch.formula(one.blocks)(sizes), 1, 1)) for one in grids)
        return tuple(step for step in steps if step.grid[0])

    def workspace_at(self, sizes: Sequence[int]) -> int:
        return self.dispatch.workspace_bytes(sizes) if self.dispatch else self.workspace_bytes

    @property
    def backend(self) -> Backend:
        return backend_requiring(self.requires)

    @property
    def sm(self) -> int:
        """The compute capability that a cubin is built for, and 0 for any other binary."""
        return next((int(need[3:]) for need in self.requires if re.fullmatch("sm_[0-9]+", need)), 0)


@dataclass(frozen=True)
class Binary:
    entrypoint: Entrypoint
    content: bytes

    @cached_property
    def digest(self) -> str:
        return digest_bytes(self.content)

    @cached_property
    def identity(self) -> str:
        """Equal for two that need not both be measured. One cubin may be launched in several ways."""
        steps = list(map(asdict, self.entrypoint.steps))
        return digest_json([self.digest, steps]) if steps else self.digest


@dataclass(frozen=True)
class Build:
    binary: Binary
    source: str
    compiler: str
    resources: Resources = field(default_factory=dict)
