"""How a narrow weight lies once it is packed. That depends on the engine, and on no other knob.

The columns form panels of 32, and a panel's depth forms slabs of 32 steps. A warp reads a slab in whole 16-byte loads,
which give each lane what the engine wants of it: the same run of 8 steps in four columns that lie 8 apart.
"""

from dataclasses import dataclass, replace

from tunefarm.core.dtypes import FLOAT32, UINT32
from tunefarm.core.index import Index, Variable, ceil_div, minimum
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.kernels.accessor import strided
from tunefarm.kernels.cuda.text import WARP
from tunefarm.kernels.view import matrix_view

PANEL = SLAB = 32
RUN = 8
LANE_COLUMNS = 4
COLUMN_STRIDE = PANEL // LANE_COLUMNS
VECTOR_WORDS = 4
_RUN_STRIDES = {"mma": 1, "m8n8k4": 4, "fma": 8}


@dataclass
class Layout:
    """Offsets count 32-bit words. The values come first, by panel and slab, and then the scales, by panel and group."""

    workload: Contraction
    engine: str

    def __post_init__(self) -> None:
        plain, integers = matrix_view(self.workload, a_left=True), self.workload.quantization
        self.source = plain.right
        """The constant as it is given, if it is of floats."""
        self.columns, self.depth = self.workload.extents[2:]
        self.panels, self.slabs = ceil_div(self.columns, PANEL), ceil_div(self.depth, SLAB)
        self.bits = integers.bits if integers else self.source.dtype.bits
        self.run_words = RUN * self.bits // 32
        self.vectors = LANE_COLUMNS * self.run_words // VECTOR_WORDS
        """A lane's loads for one slab."""
        self.run_stride = _RUN_STRIDES[self.engine]
        """How far apart the four lanes lie that have the runs of the same columns."""
        self.group, self.groups = (integers.group, integers.groups) if integers else (self.depth, 0)
        self.scale_words = 0 if not integers else 2 if integers.dtype is FLOAT32 else 1
        """The words that a scale and its zero take."""
        self.value_words = self.panels * self.slabs * PANEL * SLAB * self.bits // 32
        self.words = self.value_words + self.panels * self.groups * PANEL * self.scale_words
        packed = strided("b", UINT32, {"column": (self.columns, self.depth), "depth": (self.depth, 1)})
        self.view = replace(plain, right=packed, tensors={**plain.tensors, "b": packed})
        """Its `b` has the packed copy's type of pointer, and lines along the depth as the decoded weight has."""

    def run_of(self, lane: Index) -> Index:
        return lane // self.run_stride % (SLAB // RUN)

    def column_of(self, lane: Index) -> Index:
        """The first of the lane's columns in a panel."""
        return lane % self.run_stride + lane // (SLAB // RUN * self.run_stride) * self.run_stride

    def lane_of(self, column: Index, run: Index) -> Index:
        return column % self.run_stride + (column // self.run_stride * (SLAB // RUN) + run) * self.run_stride

    def place_in_run(self, step: Index) -> Index:
        """Two adjacent steps of 4 bits lie 16 bits apart, so that one mask takes both as a float16 pair."""
        return step // 2 + step % 2 * 4 if self.bits == 4 else step

    def values_at(self, panel: Index, slab: Index, vector: Index, lane: Index) -> Index:
        return (((panel * self.slabs + slab) * self.vectors + vector) * WARP + lane) * VECTOR_WORDS

    def group_of(self, step: Index) -> Index:
        """The padding past the last step belongs to the last group."""
        return minimum(step // self.group, self.groups - 1) if self.groups > 1 else 0

    def scales_at(self, panel: Index, group: Index, column: Index, skipped: Index = 0) -> Index:
        """A lane's columns have their scales side by side. This is the place of all but `skipped` of them."""
        place = (panel * self.groups + group) * PANEL + column * LANE_COLUMNS + skipped
        return place * self.scale_words + self.value_words


def counter(name: str, count: int, multiple: int = 1) -> Variable:
    return Variable(name, high=count - 1, multiple=multiple)
