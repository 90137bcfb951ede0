"""A depthwise convolution's source. Vectors run along the last axis, which is the channels or the image's rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Predicate, Variable, all_of, ceil_div, largest, round_up
from tunefarm.core.operators.convolution.workload import Convolution
from tunefarm.core.schedule import Config, Packing
from tunefarm.kernels.accessor import Accessor, Place, strided
from tunefarm.kernels.convolution_view import depthwise_tensors, plane_of
from tunefarm.kernels.cpu.caches import LINE_BYTES
from tunefarm.kernels.cpu.cursor import Cursor
from tunefarm.kernels.cpu.entry import cpu_heading, cpu_source, render_entry, run_tasks, symbol_of
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.cpu.vector_math import vector_printer
from tunefarm.kernels.cpu.vectors import Piece, Vectors, pieces
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, bare, block, function, guarded

_CORNER = {axis: Variable(axis) for axis in ("image", "channel", "y", "x")}
_TAP = {"r": Variable("r"), "s": Variable("s")}
_MAX_UNROLLED_TAPS = 11


def _in_steps(axis: str, positions: range, body: Callable[[int], Lines]) -> Lines:
    """Covers the positions in whole steps and a remainder. `body` is given how many it has."""
    rest = (positions.stop - positions.start) % positions.step
    end = positions.stop - rest
    whole = f"for (long {axis} = {positions.start}; {axis} < {end}; {axis} += {positions.step})"
    lines = block(whole, body(positions.step)) if end > positions.start else []
    return lines + (block("", [f"const long {axis} = {end};", *body(rest)]) if rest else [])


class DepthwiseSource(ABC):
    """A tile has a few positions on one axis, each with a few vectors along another."""

    vector_axis: str
    tile_axis: str
    task_axis: str
    """Each position on it, in each image, is a task."""

    def __init__(self, workload: Convolution, isa: Isa, config: Config, threads: int) -> None:
        self.workload, self.isa, self.config, self.threads, self.vectors = workload, isa, config, threads, Vectors(isa)
        self.tensors, (self.down, self.across) = depthwise_tensors(workload), plane_of(workload)
        self.sizes = {axis: largest(size) for axis, size in self.tensors["out"].extents.items()}
        self.positions, channels = int(config["tile_positions"]), workload.channels
        steps = {"r": (self.down.taps, self.across.taps * channels), "s": (self.across.taps, channels)}
        self.filters = strided("filters", FLOAT32, {**steps, "channel": (channels, 1)})
        self.filter_bytes = round_up(4 * workload.taps * channels, LINE_BYTES)

    @property
    def scratch_bytes(self) -> int:
        return 0

    def start(self) -> Lines:
        """What a thread does before its tasks."""
        return []

    @abstractmethod
    def task(self) -> Lines: ...

    def render(self) -> Source:
        workload, scratch_bytes, packing, packer = self.workload, self.scratch_bytes, None, ""
        body = [
            f"{one.pointer_type}__restrict__ {name} = arguments[{place}];"
            for place, (name, one) in enumerate(self.tensors.items())
            if name != "b"
        ]
        if workload.constant:
            packing = Packing(f"{symbol_of(workload)}_pack", self.filter_bytes)
            packer = "\n".join(self._packer(packing.symbol))
            body.append("const float *filters = arguments[1];")
        else:
            body.append(f"float *filters = (float *)({Variable('scratch') + scratch_bytes});")
            body += self._transpose_filters(self.vectors, "arguments[1]")
            scratch_bytes += self.filter_bytes
        each = self.sizes[self.task_axis]
        task = [f"const long image = task / {each}, {self.task_axis} = task % {each};", *self.task()]
        body += [*self.start(), *block("for (long task = first; task < last; task++)", task)]
        lines = [*cpu_heading(workload, self.isa, self.threads, self.config), *self.vectors.definitions()]
        lines += run_tasks(workload, body)
        lines += render_entry(workload, workload.batch_size * each, self.threads, scratch_bytes)
        lines += [] if workload.ranges else [packer]
        source = cpu_source(workload, self.isa, lines, self.threads, scratch_bytes, {}, packing)
        return replace(source, packer=packer) if workload.ranges else source

    def _packer(self, symbol: str) -> Lines:
        """Renders the filters' packer. A range's lies apart from its variants, so it has definitions of its own."""
        vectors = Vectors(self.isa) if self.workload.ranges else self.vectors
        body = ["float *filters = arguments[1];", *self._transpose_filters(vectors, "arguments[0]"), "return 0;"]
        comment = f"Arguments: b, and {self.filter_bytes} bytes for its packed copy, aligned to 64."
        lines = function(comment, f"int {symbol}(void *const *arguments, void *workspace)", body)
        return [*(vectors.definitions() if self.workload.ranges else []), *lines]

    def _transpose_filters(self, vectors: Vectors, given: str) -> Lines:
        b, channels, taps = self.tensors["b"], self.workload.channels, self.workload.taps
        value = vectors.scalar(b.dtype, f"(({b.pointer_type}){given})[channel * {taps} + tap]")
        copy = f"for (long tap = 0; tap < {taps}; tap++) filters[tap * {channels} + channel] = {value};"
        return block(f"for (long channel = 0; channel < {channels}; channel++)", [copy])

    def tiles(self, image: Accessor, positions: int, valid: Predicate) -> Lines:
        """All the tiles along the vectors' axis. They read `image` only where `valid` holds."""
        steps = range(0, self.sizes[self.vector_axis], int(self.config["tile_vectors"]) * self.isa.lanes)
        return _in_steps(
            self.vector_axis, steps, lambda own: self._tile(image, positions, pieces(self.isa, own), valid)
        )

    def _place(self, position: int) -> Place:
        return {**_CORNER, self.tile_axis: _CORNER[self.tile_axis] + position}

    def _load(self, tensor: Accessor, piece: Piece, place: Place) -> str:
        own = {axis: at for axis, at in place.items() if axis in tensor.index_map}
        cursor = Cursor.at_origin(self.vectors, tensor)
        if self.vector_axis not in tensor.index_map:
            return self.vectors.splat(piece.lanes, cursor.scalar(own))
        return cursor.load(self.vector_axis, piece, own)

    def _tile(self, image: Accessor, positions: int, parts: Sequence[Piece], valid: Predicate) -> Lines:
        types, step, taps = [self.vectors.type(piece.lanes) for piece in parts], [], self.across.taps
        for j, piece in enumerate(parts):
            step.append(f"const {types[j]} w{j} = {self._load(self.filters, piece, {**_CORNER, **_TAP})};")
            for i in range(positions):
                step.append(f"c{i}_{j} += {self._load(image, piece, {**self._place(i), **_TAP})} * w{j};")
        unroll = taps if self.config["unroll_taps"] and taps <= _MAX_UNROLLED_TAPS else 1
        row = [f"#pragma GCC unroll {unroll}", *block(f"for (long s = 0; s < {taps}; s++)", guarded(valid, step))]
        lines = [" ".join(f"{kind} c{i}_{j} = {{0}};" for j, kind in enumerate(types)) for i in range(positions)]
        lines += ["#pragma GCC unroll 1", *block(f"for (long r = 0; r < {self.down.taps}; r++)", row)]
        for i in range(positions):
            for j, piece in enumerate(parts):
                lines += self._finish(f"c{i}_{j}", piece, self._place(i))
        return lines

    def _finish(self, name: str, piece: Piece, place: Place) -> Lines:
        printer, out = vector_printer(self.vectors, piece.lanes), Cursor.at_origin(self.vectors, self.tensors["out"])
        loaded = {one: self._load(self.tensors[one], piece, place) for one in self.workload.epilogue_operands}
        lines = [f"{name} = {bare(printer(step.tree, name, loaded))};" for step in self.workload.epilogue]
        return [*lines, out.store(self.vector_axis, piece, place, name)]


class ChannelsLast(DepthwiseSource):
    """A task is a row of pixels. A tap that lies in the padding does so for all channels, and is skipped."""

    vector_axis, tile_axis, task_axis = "channel", "x", "y"

    def task(self) -> Lines:
        a, interior, width = self.tensors["a"], self.across.interior, self.across.outputs
        image, tests = replace(a, valid=Predicate()), (Predicate((pair,)) for pair in a.valid.pairs)
        in_rows = all_of(*(one for one in tests if one.variables.isdisjoint(("x", "s"))))
        if not interior:
            return block(f"for (long x = 0; x < {width}; x++)", self.tiles(image, 1, a.valid))
        steps = range(interior.start, interior.stop, self.positions)
        lines = _in_steps("x", steps, lambda count: self.tiles(image, count, in_rows))
        if edges := width - len(interior):
            edge = [f"const long x = edge < {interior.start} ? edge : edge + {len(interior)};"]
            lines += block(f"for (long edge = 0; edge < {edges}; edge++)", [*edge, *self.tiles(image, 1, a.valid)])
        return lines


class ChannelsFirst(DepthwiseSource):
    """A task is one channel of an image, which is copied between zeros first.

    With a stride, each row of the copy is sorted by the columns' remainders, so that every load is of adjacent values.
    """

    vector_axis, tile_axis, task_axis = "x", "y", "channel"

    @property
    def _phase_floats(self) -> int:
        return ceil_div(self.across.padded_size, self.across.stride)

    @property
    def _row_floats(self) -> int:
        return self._phase_floats * self.across.stride

    @property
    def scratch_bytes(self) -> int:
        """The padded copy has a margin, since the last vector of a row is loaded whole."""
        return round_up(4 * (self.down.padded_size * self._row_floats + self.isa.lanes), LINE_BYTES)

    def start(self) -> Lines:
        """Without `volatile`, the compiler would call libc's `memset`."""
        vector, count = self.vectors.type(self.isa.lanes), self.scratch_bytes // (4 * self.isa.lanes)
        zeros = f"for (long i = 0; i < {count}; i++) ((volatile {vector} *)padded)[i] = ({vector}){{0}};"
        return ["float *padded = (float *)scratch;", zeros]

    def task(self) -> Lines:
        down, across, tap = self.down, self.across, Variable("s") * self.across.dilation
        index_map = {"y": Variable("y") * (down.stride * self._row_floats), "x": Variable("x")}
        index_map["r"] = Variable("r") * (down.dilation * self._row_floats)
        index_map["s"] = tap % across.stride * self._phase_floats + tap // across.stride
        padded, steps = Accessor("padded", FLOAT32, index_map, self.sizes), range(0, down.outputs, self.positions)
        return [*self._copy(), *_in_steps("y", steps, lambda count: self.tiles(padded, count, Predicate()))]

    def _load(self, tensor: Accessor, piece: Piece, place: Place) -> str:
        return super()._load(tensor, replace(piece, count=piece.lanes) if tensor.name == "padded" else piece, place)

    def _copy(self) -> Lines:
        a, down, across = self.tensors["a"], self.down, self.across
        start = Variable("a") + a.share("image", _CORNER["image"]) + a.share("channel", _CORNER["channel"])
        row = [
            f"{a.pointer_type}from = {start + Variable('h') * across.size};",
            f"float *to = {Variable('padded') + (Variable('h') + down.before) * self._row_floats};",
        ]
        for phase in sorted({tap * across.dilation % across.stride for tap in range(min(across.taps, across.stride))}):
            row += self._copy_phase(phase)
        return block(f"for (long h = 0; h < {min(down.size, down.padded_size - down.before)}; h++)", row)

    def _copy_phase(self, phase: int) -> Lines:
        across, i = self.across, Variable("i")
        first = max(0, ceil_div(across.before - phase, across.stride))
        end = min(self._phase_floats, ceil_div(across.before + across.size - phase, across.stride))
        dtype, vectors = self.workload.dtype, self.vectors

        def copy(count: int) -> Lines:
            (piece,), start = pieces(self.isa, count), i * across.stride + (phase - across.before)
            value = vectors.load(dtype, Variable("from") + start, piece)
            if across.stride > 1:
                lanes = (vectors.scalar(dtype, f"from[{start + lane * across.stride}]") for lane in range(count))
                value = f"({vectors.type(piece.lanes)}){{{', '.join(lanes)}}}"
            return [vectors.store(FLOAT32, Variable("to") + i + phase * self._phase_floats, piece, value)]

        return _in_steps("i", range(first, end, self.isa.lanes), copy) if end > first else []
