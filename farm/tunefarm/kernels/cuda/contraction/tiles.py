"""A block's tile of one operand: how it lies in shared memory, and how wide the copies are that fill it."""

import math
from dataclasses import dataclass

from tunefarm.core.dtypes import DType
from tunefarm.core.index import Index, Variable, ceil_div, round_up
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cuda.cycles import LINE_BYTES
from tunefarm.kernels.cuda.text import CHUNK_BYTES, device
from tunefarm.kernels.cuda.unaligned import worth_shifting
from tunefarm.kernels.text import Lines

_MIN_LINE = 8


@dataclass
class Tile:
    """Its lines run the way that the operand's do in global memory."""

    name: str
    tensor: Accessor
    axis: str
    size: int
    """How many positions of `axis` it covers."""
    depth: int
    dtype: DType
    """The tile's own type, which is that of the arithmetic."""
    swizzled: bool
    load_bytes: int
    threads: int

    def __post_init__(self) -> None:
        axes = [axis for axis in reversed(list(self.tensor.index_map)) if axis in ("depth", self.axis)]
        self.along_depth = min(axes, key=self._spacing) == "depth"
        """Whether the lines run along the depth. On a tie, they run along the later of the accessor's axes."""
        self.lines, self.length = (self.size, self.depth) if self.along_depth else (self.depth, self.size)
        self.chunk, along = CHUNK_BYTES // self.dtype.item_bytes, "depth" if self.along_depth else self.axis
        self.unaligned = self.load_bytes == CHUNK_BYTES and worth_shifting([self.tensor], along, self.chunk)
        aligned = min(self.chunk, self.tensor.widest_access(along, self.load_bytes))
        self.width = self.chunk if self.unaligned else aligned
        self.alignment = self.tensor.item_bytes * (1 if self.unaligned else aligned)
        self.stride = self.length + (0 if self.swizzled else self.chunk)
        self.size_bytes = round_up(self.lines * self.stride * self.dtype.item_bytes, 128)
        self.copies = self.lines * self.length // self.width
        self.passes = ceil_div(self.copies, self.threads)
        self.held_registers = self.passes * self._registers_of_a_copy()

    def _spacing(self, axis: str) -> float:
        """The few taps in a row of a filter lie side by side, but make no line."""
        stride = self.tensor.strides[axis]
        few_taps = self.tensor.slides and axis == "depth" and not stride.linear and stride.run < _MIN_LINE
        return math.inf if few_taps else stride.step or math.inf

    def _registers_of_a_copy(self) -> int:
        words = ceil_div(self.width * self.tensor.item_bytes, 4)
        return 2 * words + 2 if self.unaligned else words

    @property
    def stored_bytes(self) -> float:
        """What an element takes in global memory."""
        return self.tensor.item_bytes

    @property
    def cache_lines(self) -> float:
        """How many cache lines the tile is fetched from."""
        return self.lines * ceil_div(self.length * self.tensor.item_bytes, LINE_BYTES)

    def address(self, own: tuple[Index, Index], further: tuple[Index, Index]) -> str:
        """The shared address of a lane's position and depth, moved further by constants, where `tile` is this tile."""
        places = own + further if self.along_depth else own[::-1] + further[::-1]
        return f"{self.name}_address(tile, {', '.join(map(str, places))})"

    @property
    def span(self) -> int:
        """The swizzle moves an element only within this many positions."""
        return math.gcd(8, self.length // self.chunk) * self.chunk if self.swizzled else 1


def render_locating(tile: Tile) -> Lines:
    """The swizzle spreads over all banks both one chunk of eight lines, and two adjacent chunks of four lines."""
    offset, comment = f"line * {tile.stride} + at", "Lines are padded to an odd number of 16-byte chunks"
    if tile.swizzled:
        line, chunks = Variable("line"), tile.span // tile.chunk
        flips = (line // (8 // chunks) % (chunks // 2) * 2 + line // 4 % 2) * tile.chunk
        offset = f"line * {tile.stride} + (at ^ {flips})"
        comment = "Each line has its 16-byte chunks in an order of its own"
    along = "the reduction" if tile.along_depth else f"the {tile.axis}s"
    comment = f"The {tile.name} tile: {tile.lines} lines along {along}. {comment}, against bank conflicts."
    return device(comment, f"unsigned {tile.name}_at(unsigned line, unsigned at)", [f"return {offset};"])


def render_addressing(tile: Tile) -> Lines:
    """In a swizzled tile, `down` is a multiple of 8, and `along` shares no bit with `at`."""
    size, along = tile.dtype.item_bytes, Variable("along")
    further = (Variable("down") * tile.stride + along // tile.span * tile.span) * size
    body = [
        f"unsigned own = {tile.name}_at(line, at) * {size};",
        'asm("" : "+r"(own)); /* Or the compiler would mix the constants in, and compute each address anew. */',
        "own += (unsigned)__cvta_generic_to_shared(tile);",
        f"return {f'(own ^ {along % tile.span * size})' if tile.swizzled else 'own'} + {further};",
    ]
    parameters = f"const {tile.dtype.c_type} *tile, unsigned line, unsigned at, unsigned down, unsigned along"
    comment = "The last two are constants, so that all of a lane's loads need few registers for their addresses."
    return device(comment, f"unsigned {tile.name}_address({parameters})", body)
