"""How a call's tensors map to a kernel's arguments, on any device."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Workload
from tunefarm.runtime import torch_tensors


@dataclass(frozen=True)
class Packed:
    """A constant in the layout that one binary likes, from `Kernel.pack`."""

    owner: object
    address: int
    memory: object
    streams: set[int] = field(default_factory=set, compare=False)
    """The streams that its memory's allocator knows to read it."""


class Signature:
    def __init__(self, workload: Workload) -> None:
        arguments = self.arguments = workload.arguments
        self.inputs = [place for place, one in enumerate(arguments) if one.role != "out" and one.value is None]
        self.outputs = [place for place, one in enumerate(arguments) if one.role == "out"]
        self.given, self.constant = self.inputs + self.outputs, workload.constant_place
        self.shapes = [one.shape for one in arguments]
        self.updated = [number for number, place in enumerate(self.inputs) if arguments[place].role == "inout"]
        self.scalars = [0 if one.value is None else one.bits for one in arguments]
        """Each scalar's bits in its place, and 0 in a tensor's."""
        # A cache may have more room than its range has keys.
        max_bytes = [one.size_bytes if one.cache_axis is None else sys.maxsize for one in arguments]
        self._apart = [
            (written, other, -max_bytes[other], arguments[written].size_bytes)
            for written in self.given
            for other in self.given
            if arguments[written].role != "in" and other not in (written, self.constant)
        ]

    def listed(self, out: Any) -> Sequence[Any]:
        """What was given as `out=`, with one tensor for each output."""
        outs = out if isinstance(out, tuple) else (out,)
        if len(outs) != len(self.outputs):
            raise InputError(
                f"the kernel has {len(self.outputs)} outputs, but out= has {len(outs)}; give a tuple of all"
            )
        return outs

    def check_apart(self, addresses: Sequence[int], shapes: Sequence[Sequence[int]] = ()) -> None:
        """`shapes` has the arguments', where they follow from ranges."""
        for written, other, before, after in self._apart:
            if shapes and before < addresses[other] - addresses[written] < after:
                before = -math.prod(shapes[other]) * self.arguments[other].item_bytes
                after = math.prod(shapes[written]) * self.arguments[written].item_bytes
            if before < addresses[other] - addresses[written] < after:
                names = self.arguments[written].name, self.arguments[other].name
                raise InputError(f"{names[0]} overlaps {names[1]}; give it memory of its own")

    def note_written(self, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        for value in (*outs, *[inputs[number] for number in self.updated]):
            if type(value) is not np.ndarray and torch_tensors.is_tensor(value):
                torch_tensors.note_written(value)

    def result(self, inputs: Sequence[Any], outs: Sequence[Any]) -> Any:
        """The outputs, or if there are none the inputs that were updated. One alone is not put in a tuple."""
        results = outs or [inputs[number] for number in self.updated]
        return results[0] if len(results) == 1 else tuple(results)


def packed_for(owner: Any, value: Any) -> Packed:
    """The constant as its owner packed it. A plain tensor is packed for this call alone."""
    packed: Packed = value if isinstance(value, Packed) else owner.pack(value)
    check_owner(packed, owner)
    return packed


def check_owner(packed: Packed, owner: object) -> None:
    if packed.owner is not owner:
        raise InputError("this constant was packed for another kernel or device; pack it with this one")
