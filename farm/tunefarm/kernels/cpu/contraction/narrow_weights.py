"""How a weight of 16 bits or fewer lies once it is packed, and how a vector of it becomes floats in registers.

It lies in panels of the whole depth, each one vector wide. No knob changes that, so a range's variants share one copy.
A panel is a row of units, each of which holds a few steps of the sum. Integers' units come in runs, and each run is
followed by its scales and its zeros.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tunefarm.core.dtypes import BFLOAT16, FLOAT16, UINT8, UINT32, DType
from tunefarm.core.index import Index, Variable, ceil_div, round_up
from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.operators.contraction.quantization import GROUP_MULTIPLE
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.kernels.cpu.vectors import Piece, Vectors

_MAX_RUN = 128
"""A run's sum has its zero taken off afterwards, which would cancel too many digits of a longer one."""


@dataclass
class NarrowWeights:
    workload: Contraction
    lanes: int

    bits: ClassVar[int]
    steps: ClassVar[int] = 1
    """How many steps of the sum one unit holds."""
    decode_operations: ClassVar[float] = 1.0
    """The instructions that decode one vector, not counting its load."""
    base: ClassVar[float] = 0.0
    slope: ClassVar[float] = 1.0
    """An integer q is read as base + slope × q."""
    leak: ClassVar[tuple[float, float]] = 0.0, 0.0
    """Unless it is read exactly, an odd step is too large by the first of these, plus the second × the step before."""

    def __post_init__(self) -> None:
        self.integers = self.workload.quantization
        _, _, self.columns, self.depth = self.workload.extents
        self.unit_bytes = self.lanes * self.steps * self.bits // 8
        self.run = self._run()
        self.values_bytes = self.run // self.steps * self.unit_bytes
        self.zeros_offset = self.values_bytes + (self.lanes * self.integers.dtype.item_bytes if self.integers else 0)
        self.run_bytes = self.zeros_offset + (self.lanes if self.integers else 0)
        self.runs = ceil_div(self.depth, self.run)
        self.panel_bytes = (ceil_div(self.runs * self.run_bytes, 64) | 1) * 64  # Odd lines spread over cache sets.
        self.panels = ceil_div(self.columns, self.lanes)
        self.matrix_bytes = self.panels * self.panel_bytes

    def _run(self) -> int:
        group = self.integers.group if self.integers else GROUP_MULTIPLE
        if group % GROUP_MULTIPLE or group == self.depth > _MAX_RUN:  # The only group, so its last run may be padded.
            return round_up(ceil_div(group, ceil_div(group, _MAX_RUN)), GROUP_MULTIPLE)
        return max(run for run in range(GROUP_MULTIPLE, _MAX_RUN + 1, GROUP_MULTIPLE) if group % run == 0)

    @cached_property
    def _whole(self) -> Piece:
        return Piece(0, self.lanes, self.lanes)

    def byte_of(self, step: Index, lane: Index) -> Index:
        """Where in its unit an element lies."""
        return (lane * self.steps + step) * (self.bits // 8)

    def vector(self, vectors: Vectors, unit: Index, step: int, exact: bool = False) -> str:
        """One step of the unit at that address."""
        raise NotImplementedError

    def scales(self, vectors: Vectors, run: Index) -> str:
        assert self.integers
        return self._load(vectors, self.integers.dtype, run + self.values_bytes)

    def zeros(self, vectors: Vectors, run: Index) -> str:
        return self._load(vectors, UINT8, run + self.zeros_offset)

    def _load(self, vectors: Vectors, dtype: DType, address: Index) -> str:
        return vectors.load(dtype, Variable(f"(const {dtype.c_type} *)({address})"), self._whole)

    def _words(self, vectors: Vectors) -> list[str]:
        return [f"{vectors.type(self.lanes, UINT32)} u;", "__builtin_memcpy(&u, p, sizeof u);"]

    def _helper(self, vectors: Vectors, name: str, body: list[str], unit: Index) -> str:
        return f"{vectors.inline(vectors.type(self.lanes), name, 'const unsigned char *p', body)}({unit})"


class Float16Weights(NarrowWeights):
    bits = 16

    def vector(self, vectors: Vectors, unit: Index, step: int, exact: bool = False) -> str:
        return self._load(vectors, FLOAT16, unit)


class Bfloat16Weights(NarrowWeights):
    """A lane's word holds two steps, so each takes one shift or one mask."""

    bits, steps = 16, 2

    def vector(self, vectors: Vectors, unit: Index, step: int, exact: bool = False) -> str:
        value = f"return ({vectors.type(self.lanes)})(u {'& 0xffff0000' if step else '<< 16'});"
        return self._helper(vectors, f"bf16_step{step}", [*self._words(vectors), value], unit)


class Int8Weights(NarrowWeights):
    bits, decode_operations = 8, 2.0

    def vector(self, vectors: Vectors, unit: Index, step: int, exact: bool = False) -> str:
        return self._load(vectors, UINT8, unit)


class Int4Weights(NarrowWeights):
    """Converting integers would be the slowest step, so there is none. Each value is put at the top of a mantissa.

    With an exponent byte beside each, a word holds two bfloat16. The upper is used with the lower still in its last
    bits, and the left operand makes up for that.
    """

    bits, steps, decode_operations = 4, 8, 1.5
    base, slope, leak = 8.0, 0.5, (0x4080 * 2.0**-20, 2.0**-16)

    def byte_of(self, step: Index, lane: Index) -> Index:
        """Steps 4 to 7 lie in the high halves."""
        return lane // 4 * 16 + step % 4 // 2 * 8 + lane % 4 * 2 + step % 2

    def vector(self, vectors: Vectors, unit: Index, step: int, exact: bool = False) -> str:
        count = 4 * self.lanes
        words, bytes_ = vectors.type(self.lanes, UINT32), vectors.type(count, UINT8)
        order = [at // 16 * 16 + step % 4 // 2 * 8 + at % 16 // 2 + at % 2 * count for at in range(count)]
        body = [
            *self._words(vectors),
            f"const {bytes_} mantissas = ({bytes_})((u {'>> 1' if step // 4 else '<< 3'}) & 0x78787878);",
            f"const {bytes_} exponents = ({bytes_}){{0}} + 0x41;",
            f"return ({words}){vectors.shuffle(count, 'mantissas', 'exponents', order, UINT8)};",
        ]
        comment = f"Steps {step // 2 * 2} and {step // 2 * 2 + 1}, as the bfloat16 halves of each word: 8 + q / 2."
        pair = vectors.inline(words, f"int4_pair{step // 2}", "const unsigned char *p", body, comment)
        half = (" & 0xffff0000" if exact else "") if step % 2 else " << 16"
        return f"({vectors.type(self.lanes)})({pair}({unit}){half})"


_KINDS = {FLOAT16: Float16Weights, BFLOAT16: Bfloat16Weights, "int8": Int8Weights, "int4": Int4Weights}


def narrow_weights(workload: Product, lanes: int) -> NarrowWeights | None:
    """Returns None where operands are packed as float32, as with so few columns that a panel would be padding."""
    kind = _KINDS.get(workload.weights or workload.dtype)
    if kind is None or workload.constant != "b" or not isinstance(workload, Contraction):
        return None
    return kind(workload, lanes) if workload.extents[2] >= lanes or workload.group else None
