"""The kernel for many rows: a block decodes each tile of the weight into shared memory, and multiplies as usual."""

from dataclasses import dataclass, fields

from tunefarm.core.index import Index, Variable, ceil_div, less, minimum
from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.contraction.source import render_tiled
from tunefarm.kernels.cuda.contraction.tiles import Tile, render_locating
from tunefarm.kernels.cuda.cycles import LINE_BYTES
from tunefarm.kernels.cuda.narrow.dequantizing import call_decode, decoded_type, render_decoding
from tunefarm.kernels.cuda.narrow.layout import COLUMN_STRIDE, LANE_COLUMNS, PANEL, RUN, SLAB, Layout, counter
from tunefarm.kernels.cuda.narrow.packing import render_packer
from tunefarm.kernels.cuda.text import CHUNK_BYTES, device, thread_mapping, thread_number, unrolled, vector_at
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, guarded, struct


@dataclass
class PackedTile(Tile):
    """A copy is one 16-byte vector of the packed weight, with the scales of its columns."""

    layout: Layout

    def __post_init__(self) -> None:
        super().__post_init__()
        self.unaligned, self.alignment, self.width = False, CHUNK_BYTES, CHUNK_BYTES // self.tensor.item_bytes
        self.copy_columns = LANE_COLUMNS // self.layout.vectors
        self.copies = self.size * self.depth // (self.copy_columns * RUN)
        self.passes = ceil_div(self.copies, self.threads)
        self.held_registers = self.passes * (self.width + self.copy_columns * self.layout.scale_words)

    @property
    def stored_bytes(self) -> float:
        return self.layout.bits / 8 + 4 * self.layout.scale_words / min(self.depth, self.layout.group)

    @property
    def cache_lines(self) -> float:
        return self.size * self.depth * self.stored_bytes / LINE_BYTES


@dataclass
class TiledPlan(Plan):
    layout: Layout

    def _right_tile(self, plain: Tile) -> Tile:
        self.packed = PackedTile(**{one.name: getattr(plain, one.name) for one in fields(plain)}, layout=self.layout)
        return self.packed


def render_narrow_tiles(plan: TiledPlan) -> Source:
    tile, layout = plan.packed, plan.layout
    copy = struct("Copy", ["Vector<unsigned, 4> words;", *(["Scales scales;"] if layout.groups else [])])
    copying = [*render_decoding(layout, tile.copy_columns), *copy, *render_locating(tile), *_fetch(plan), *_stage(tile)]
    return render_tiled(plan, copying, f"Copy next_right[{tile.passes}]", render_packer(layout))


def _own(tile: PackedTile) -> tuple[Index, Index, Index, Index]:
    """A copy's panel in the tile, its vector in a slab, its first column in the panel, and its first step."""
    band, place = counter("band", tile.copies // tile.depth), counter("place", tile.depth)
    return band // tile.layout.vectors, band % tile.layout.vectors, place % COLUMN_STRIDE, place // COLUMN_STRIDE * RUN


def _each_copy(tile: PackedTile, body: Lines) -> Lines:
    """Eight threads take one run of eight adjacent columns, so that their stores share no bank."""
    band, place = thread_mapping(
        counter("thread", tile.threads), counter("pass", tile.passes), tile.threads, tile.depth
    )
    if tile.copies % tile.threads:
        body = guarded(less(Variable("band"), tile.copies // tile.depth), body)
    each = [f"const int band = {band}, place = {place};", *body]
    return [thread_number(tile.threads), *unrolled("pass", tile.passes, each)]


def _fetch(plan: TiledPlan) -> Lines:
    tile, layout = plan.packed, plan.layout
    own_panel, vector, column, step = _own(tile)
    first = counter("first", plan.column_tiles * tile.size, tile.size)
    panel, k = Variable("panel"), counter("k", plan.splits * plan.steps * tile.depth, RUN)
    at = layout.values_at(panel, k // SLAB, vector, layout.lane_of(column, k // RUN % (SLAB // RUN)))
    loads = [f"held[pass].words = load_once(b + ({at}));"]
    if layout.groups:
        at = layout.scales_at(panel, layout.group_of(k), column, vector * tile.copy_columns)
        loads.append(f"held[pass].scales = *(const Scales *)(b + ({at}));")
    inside = less(k, layout.depth)
    body = [
        f"const Index panel = {minimum(first // PANEL + own_panel, layout.panels - 1)}, k = k0 + {step};",
        *([] if inside.always else ["held[pass] = {};"]),
        *guarded(inside, loads),
    ]
    parameters = f"Copy *held, const unsigned *b, Index batch, Index first, Index k0{plan.size_parameters[0]}"
    comment = "Past the reduction's end it takes zeros. Past the last panel it repeats that."
    return device(comment, f"void fetch_right({parameters})", _each_copy(tile, body))


def _stage(tile: PackedTile) -> Lines:
    (panel, vector, column, step), (kind, count), j = _own(tile), decoded_type(tile.layout), Variable("j")
    line = panel * PANEL + (vector * tile.copy_columns + j) * COLUMN_STRIDE + column
    chunk = counter("chunk", count // 4)
    target = vector_at(kind, 4, f"tile + right_at({line}, {step + chunk * tile.chunk})", writable=True)
    values = ", ".join(f"weights[{chunk * 4 + v}]" for v in range(4))
    each = [
        f"{kind} weights[{count}];",
        call_decode(tile.layout, "weights", "held[pass].words", j, "held[pass].scales", j),
        *unrolled("chunk", count // 4, [f"{target} = {{{{{values}}}}};"]),
    ]
    signature = f"void stage_right({tile.dtype.c_type} *tile, const Copy *held)"
    return device("", signature, _each_copy(tile, unrolled("j", tile.copy_columns, each)))
