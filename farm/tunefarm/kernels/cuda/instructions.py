"""Tensor-core instructions as data: their shapes, their types, and which elements each lane holds."""

from dataclasses import dataclass

from tunefarm.core.dtypes import FLOAT16, DType
from tunefarm.core.index import Index, Variable, substitute

_LANE, _ELEMENT = Variable("lane"), Variable("element")
_GROUP, _PAIR = _LANE // 4, _LANE % 4 * 2 + _ELEMENT % 2


@dataclass(frozen=True)
class Fragment:
    """One lane's share of a matrix."""

    elements: int
    layout: tuple[Index, Index] | None = None
    """An element's row and column, from the PTX ISA. WMMA's are opaque."""

    def position(self, lane: Index, element: Index) -> tuple[Index, Index]:
        assert self.layout is not None
        row, column = (substitute(one, {_LANE.name: lane, _ELEMENT.name: element}) for one in self.layout)
        return row, column


@dataclass(frozen=True)
class Instruction:
    """It adds a[m, k] × b[k, n] to float32 accumulators c[m, n]."""

    engine: str
    min_sm: int
    opcode: str
    """It has a place for the layouts of a and b."""
    shape: tuple[int, int, int]
    """The sizes m, n and k."""
    dtype: DType
    a: Fragment
    b: Fragment
    c: Fragment

    @property
    def elements_in_a_register(self) -> int:
        return 32 // self.dtype.bits


def _mma(min_sm: int, depth: int) -> Instruction:
    a = Fragment(depth // 2, (_GROUP + _ELEMENT // 2 % 2 * 8, _PAIR + _ELEMENT // 4 * 8))
    b = Fragment(depth // 4, (_PAIR + _ELEMENT // 2 * 8, _GROUP))
    c = Fragment(4, (_GROUP + _ELEMENT // 2 * 8, _PAIR))
    opcode = f"mma.sync.aligned.m16n8k{depth}.{{}}.f32.f16.f16.f32"
    return Instruction("mma", min_sm, opcode, (16, 8, depth), FLOAT16, a, b, c)


_WMMA = "wmma.mma.sync.aligned.{}.m16n16k16.f32.f32"
INSTRUCTIONS = (
    _mma(80, 16),
    _mma(75, 8),
    Instruction("wmma", 70, _WMMA, (16, 16, 16), FLOAT16, Fragment(16), Fragment(16), Fragment(8)),
)
"""The best come first."""


def instructions_for(dtype: DType, sm: int) -> dict[str, Instruction]:
    """Each engine's best, for operands that are stored in this type."""
    found: dict[str, Instruction] = {}
    for one in INSTRUCTIONS:
        if one.dtype is dtype.arithmetic and one.min_sm <= sm:
            found.setdefault(one.engine, one)
    return found
