"""The kernel that packs a narrow weight. Each thread gathers one word of the `Layout`."""

from tunefarm.core.dtypes import UINT32
from tunefarm.core.index import Index, Variable, less
from tunefarm.core.operators.contraction.quantization import Quantization
from tunefarm.kernels.cuda.narrow.dequantizing import HALF_1024
from tunefarm.kernels.cuda.narrow.layout import (
    COLUMN_STRIDE,
    LANE_COLUMNS,
    PANEL,
    RUN,
    SLAB,
    VECTOR_WORDS,
    Layout,
    counter,
)
from tunefarm.kernels.cuda.packing import Packer, packer_of
from tunefarm.kernels.cuda.text import WARP, unrolled
from tunefarm.kernels.text import Lines, block

_N = Variable("n")


def render_packer(layout: Layout) -> Packer:
    body = block(f"if (i < {layout.value_words})", _values(layout))
    if integers := layout.workload.quantization:
        body[-1:] = block(f"}} else if (i < {layout.words})", _scales(layout, integers))
    return packer_of(layout.workload, UINT32, layout.words, body)


def _column(layout: Layout, panel: Index, first: Index, further: Index) -> str:
    """Declares the column `n`. Past the edge it repeats the last, whose sums are dropped."""
    n = panel * PANEL + first + further * COLUMN_STRIDE
    return f"const Index n = {f'min((Index)({n}), (Index){layout.columns - 1})' if layout.columns % PANEL else n};"


def _values(layout: Layout) -> Lines:
    i, in_a_word, vector_words = counter("i", layout.value_words), 32 // layout.bits, WARP * VECTOR_WORDS
    lane, word = counter("lane", WARP), counter("word", layout.vectors * VECTOR_WORDS)
    slab, item = counter("slab", layout.panels * layout.slabs), counter("item", in_a_word)
    first = slab % layout.slabs * SLAB + layout.run_of(lane) * RUN + word % layout.run_words * in_a_word
    each = [
        f"const Index k = {first + item};",
        f"const unsigned value = {_value(layout, counter('k', layout.slabs * SLAB))};",
        f"bits |= value << {layout.place_in_run(item) * layout.bits};",
    ]
    return [
        f"const Index slab = {i // (layout.vectors * vector_words)};",
        f"const int lane = {i // VECTOR_WORDS % WARP};",
        f"const int word = {i // vector_words % layout.vectors * VECTOR_WORDS + i % VECTOR_WORDS};",
        _column(layout, slab // layout.slabs, layout.column_of(lane), word // layout.run_words),
        "unsigned bits = 0;",
        *unrolled("item", in_a_word, each),
        "packed[i] = bits;",
    ]


def _value(layout: Layout, k: Index) -> str:
    """Reads the stored value at step `k`. Past the last step it gives one that decodes to 0."""
    if integers := layout.workload.quantization:
        at = integers.values_offset + k // (8 // layout.bits) * layout.columns + _N
        value = f"b[{at}] >> k % 2 * 4 & 15" if layout.bits == 4 else f"b[{at}]"
        padding = f"b[{integers.zeros_offset + (layout.groups - 1) * layout.columns + _N}]"
    else:
        value, padding = f"b[{layout.source.offset({'depth': k, 'column': _N})}]", "0"
    inside = less(k, layout.depth)
    return value if inside.always else f"{inside} ? {value} : {padding}"


def _scales(layout: Layout, integers: Quantization) -> Lines:
    """The constant may start at any address, so its scales are read by the byte."""
    place, size = counter("place", layout.panels * layout.groups * PANEL), integers.dtype.item_bytes
    zero = "zero" if layout.engine == "fma" else f"{HALF_1024:#x} | zero"
    return [
        f"const Index place = {Variable(f'(i - {layout.value_words})') // layout.scale_words};",
        _column(layout, place // (layout.groups * PANEL), place // LANE_COLUMNS % COLUMN_STRIDE, place % LANE_COLUMNS),
        f"const Index at = {place // PANEL % layout.groups * layout.columns + _N};",
        f"unsigned scale = 0, zero = b[{integers.zeros_offset} + at];",
        *unrolled("byte", size, [f"scale |= (unsigned)b[at * {size} + byte] << 8 * byte;"]),
        f"packed[i] = {'i % 2 ? zero : scale' if layout.scale_words == 2 else f'scale << 16 | {zero}'};",
    ]
