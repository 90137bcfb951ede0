"""Packs a block of a convolution's input, as im2col would. Its index map's divisions serve many elements each."""

from dataclasses import dataclass, replace

from tunefarm.core.dtypes import FLOAT32, INT32
from tunefarm.core.index import Index, Predicate, Variable, all_of, minimum, substitute
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.contraction.packing import Packer
from tunefarm.kernels.cpu.contraction.plan import TABLE_ROWS, packs_runs, packs_windows
from tunefarm.kernels.cpu.vectors import Piece
from tunefarm.kernels.text import Lines, block

_O, _O0, _I, _L, _FROM, _TO, _PACKED = map(Variable, ("o", "o0", "i", "l", "from", "to", "packed"))


def for_windows(packer: Packer) -> Packer:
    """The packer itself, unless its operand needs the one here."""
    return WindowPacker(**vars(packer)) if packs_windows(packer.tensor, packer.inner, packer.outer) else packer


@dataclass(frozen=True)
class WindowPacker(Packer):
    def body(self) -> Lines:
        return self._by_runs() if packs_runs(self.tensor, self.inner, self.plan.isa.lanes) else self._by_lanes()

    @property
    def _whole(self) -> Piece:
        return Piece(0, self.plan.isa.lanes, self.plan.isa.lanes)

    def _store_masked(self, address: Index, value: str, mask: str) -> str:
        floats, integers = (self.vectors.type(self.plan.isa.lanes, dtype) for dtype in (FLOAT32, INT32))
        return self.vectors.store(FLOAT32, address, self._whole, f"({floats})(({integers}){value} & {mask})")

    def _by_runs(self) -> Lines:
        """A window whose first and last taps are inside the image has no padding, and is copied in its longest runs."""
        tensor, pixel = self.tensor, {self.outer: Variable(self.outer)}
        ends = all_of(*(tensor.valid_at({**pixel, "depth": at}) for at in (0, self.plan.depth - 1)))
        inside = self._runs(replace(tensor, valid=Predicate()))
        row = [f"const unsigned long {self.outer} = outer0 + o;", f"float *to = {_PACKED + _O * self.row_stride};"]
        row += inside if ends.always else [*block(f"if ({ends})", inside)[:-1], *block("} else", self._runs(tensor))]
        return block("for (long o = 0; o < outers; o++)", row)

    def _runs(self, tensor: Accessor) -> Lines:
        vectors, lanes, run, depth = self.vectors, self.plan.isa.lanes, tensor.unbroken_run("depth"), Variable("depth")
        place = {self.outer: Variable(self.outer), "depth": depth}

        def copy(at: Index) -> str:
            return self._store_masked(_TO + _I + at, vectors.load(tensor.dtype, _FROM + at, self._whole), "-valid")

        each = [
            "const unsigned long depth = inner0 + i;",
            f"count = {minimum(run - depth % run, Variable('inners') - _I)};",
            f"const int valid = {tensor.valid_at(place)};",
            f"{tensor.pointer_type}from = source + (valid ? (long)({tensor.offset(place)}) : 0);",
        ]
        whole = ["#pragma GCC unroll 2", f"for (long l = 0; l + {lanes} <= count; l += {lanes}) {copy(_L)}"]
        single = (
            f"for (long l = 0; l < count; l++) to[i + l] = valid ? {vectors.scalar(tensor.dtype, 'from[l]')} : 0.0f;"
        )
        if run % lanes and run > lanes:
            whole += [f"if (count >= {lanes}) {copy(Variable('count') - lanes)}", f"else {single}"]
        return block("for (long i = 0, count; i < inners; i += count)", [*each, *(whole if run >= lanes else [single])])

    def _margins(self, axis: str) -> list[Index]:
        """Each test of the predicate passes where its margins along the two axes add up to over 0."""
        others = {one: 0 for one in self.tensor.index_map if one != axis}
        margins = [substitute(high - low, others) for low, high in self.tensor.valid.pairs]
        return margins if axis == self.outer else [one - substitute(one, {axis: 0}) for one in margins]

    def _by_lanes(self) -> Lines:
        """Tables hold each row's and each lane's share of the offset and of the predicate."""
        tensor, lanes, tests = self.tensor, self.plan.isa.lanes, range(len(self.tensor.valid.pairs))
        row = [
            f"const unsigned long {self.outer} = outer0 + o0 + o;",
            f"offsets[o] = {tensor.offset({self.outer: Variable(self.outer)})};",
            *(f"limits{test}[o] = -({margin});" for test, margin in enumerate(self._margins(self.outer))),
        ]
        lane = [
            f"const unsigned long {self.inner} = inner0 + {minimum(_I + _L, Variable('inners') - 1)};",
            f"at[l] = {tensor.index_map[self.inner]};",
            *(f"margins{test}[l] = {margin};" for test, margin in enumerate(self._margins(self.inner))),
            "adjacent &= at[l] == at[0] + l || i + l >= inners;",
            "low = l && low < at[l] ? low : at[l], high = high > at[l] ? high : at[l];",
        ]
        start = _PACKED + (_I - _I % self.width) * self.panel_scale + _I % self.width + _O0 * self.row_stride
        strip = [
            f"long at[{lanes}], adjacent = 1, low = 0, high = 0;",
            *(f"{self.vectors.type(lanes, INT32)} margins{test} = {{0}};" for test in tests),
            *block(f"for (long l = 0; l < {lanes}; l++)", lane),
            f"if (adjacent) high = low + {lanes - 1};",
            f"float *to = {start};",
            *block("for (long o = 0; o < count; o++)", self._one_vector(tests)),
        ]
        table = [
            f"const long count = {minimum(TABLE_ROWS, Variable('outers') - _O0)};",
            f"long offsets[{TABLE_ROWS}];",
            *(f"int limits{test}[{TABLE_ROWS}];" for test in tests),
            *block("for (long o = 0; o < count; o++)", row),
            *block(f"for (long i = 0; i < inners; i += {lanes})", strip),
        ]
        return block(f"for (long o0 = 0; o0 < outers; o0 += {TABLE_ROWS})", table)

    def _one_vector(self, tests: range) -> Lines:
        """Padding is read from whatever lies there and then masked, unless that would be outside the tensor."""
        tensor, vectors, lanes = self.tensor, self.vectors, self.plan.isa.lanes
        vector, integers = vectors.type(lanes), vectors.type(lanes, INT32)
        valid = " & ".join(f"(margins{test} > limits{test}[o])" for test in tests) or f"~({integers}){{0}}"
        elements = [vectors.scalar(tensor.dtype, f"from[at[{lane}]]") for lane in ("l", *range(lanes))]
        return [
            f"const {integers} valid = {valid};",
            f"{tensor.pointer_type}from = source + offsets[o];",
            f"{vector} v = {{0}};",
            f"if (offsets[o] + low < 0 || offsets[o] + high >= {tensor.footprint})",
            f"    for (long l = 0; l < {lanes}; l++) v[l] = valid[l] ? {elements[0]} : 0.0f;",
            f"else if (adjacent) v = {vectors.load(tensor.dtype, _FROM + Variable('low'), self._whole)};",
            f"else v = ({vector}){{{', '.join(elements[1:])}}};",
            self._store_masked(_TO + _O * self.row_stride, "v", "valid"),
        ]
