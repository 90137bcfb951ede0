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
    layout: tuple[Index, Index]
    """An element's row and column, from the PTX ISA."""

    def position(self, lane: Index, element: Index) -> tuple[Index, Index]:
        row, column = (substitute(one, {_LANE.name: lane, _ELEMENT.name: element}) for one in self.layout)
        return row, column


@dataclass(frozen=True)
class Instruction:
    """It adds a[m, k] × b[k, n] to float32 accumulators c[m, n]. The fragments are those of `row.col`."""

    engine: str
    sms: range
    """The architectures on which it is worth having."""
    opcode: str
    """The opcode has a `{}` for the layouts of a and b."""
    shape: tuple[int, int, int]
    """The sizes m, n and k."""
    dtype: DType
    a: Fragment
    b: Fragment
    c: Fragment

    @property
    def elements_in_a_register(self) -> int:
        return 32 // self.dtype.bits


def _mma(sms: range, depth: int) -> Instruction:
    a = Fragment(depth // 2, (_GROUP + _ELEMENT // 2 % 2 * 8, _PAIR + _ELEMENT // 4 * 8))
    b = Fragment(depth // 4, (_PAIR + _ELEMENT // 2 * 8, _GROUP))
    c = Fragment(4, (_GROUP + _ELEMENT // 2 * 8, _PAIR))
    opcode = f"mma.sync.aligned.m16n8k{depth}.{{}}.f32.f16.f16.f32"
    return Instruction("mma", sms, opcode, (16, 8, depth), FLOAT16, a, b, c)


def _m8n8k4() -> Instruction:
    """Lanes 4q to 4q + 3 and the four that lie 16 further are a quadpair, which has a product of its own."""
    high = _LANE // 16 * 4
    a, b = Fragment(4, (_LANE % 4 + high, _ELEMENT)), Fragment(4, (_ELEMENT, _LANE % 4 + high))
    c = Fragment(8, (_LANE % 2 + _ELEMENT // 2 % 2 * 2 + high, _ELEMENT // 4 * 4 + _LANE // 2 % 2 * 2 + _ELEMENT % 2))
    return Instruction(
        "m8n8k4", range(70, 75), "mma.sync.aligned.m8n8k4.{}.f32.f16.f16.f32", (8, 8, 4), FLOAT16, a, b, c
    )


INSTRUCTIONS = (_m8n8k4(), _mma(range(75, 80), 8), _mma(range(80, 1000), 16))


def instructions_for(dtype: DType, sm: int) -> dict[str, Instruction]:
    """Returns each engine's instruction for operands that are stored in this type."""
    return {one.engine: one for one in INSTRUCTIONS if one.dtype is dtype.arithmetic and sm in one.sms}
