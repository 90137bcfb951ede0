"""Vector types, loads and stores in header-free C. A kernel's source holds only the helpers that it uses."""

from dataclasses import dataclass

from tunefarm.core.dtypes import FLOAT32, INT32, UINT32, DType, Instructions, dtype_named
from tunefarm.core.index import Index, Variable
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.text import Lines, bare, block, function, size_parameters

NARROWEST = 4
"""The lanes of the smallest vector."""
_P, _FIRST, _LANE = map(Variable, ("p", "first", "lane"))


@dataclass(frozen=True)
class Piece:
    """One vector's share of a span: `count` values from `start`, in a vector of `lanes`."""

    start: int
    lanes: int
    count: int


def pieces(isa: Isa, width: int) -> list[Piece]:
    counts = {start: min(isa.lanes, width - start) for start in range(0, width, isa.lanes)}
    return [Piece(start, isa.narrowest(count), count) for start, count in counts.items()]


class Vectors:
    """Each method returns C text, and records the definitions that the text needs."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._types: dict[str, str] = {}
        self._helpers: dict[str, Lines] = {}

    def definitions(self) -> Lines:
        return [*self._types.values(), "", *(line for lines in self._helpers.values() for line in lines)]

    def define(self, name: str, lines: Lines) -> str:
        self._helpers.setdefault(name, lines)
        return name

    def inline(self, result: str, name: str, parameters: str, body: Lines, comment: str = "") -> str:
        return self.define(name, function(comment, f"static inline {result} {name}({parameters})", body))

    def type(self, lanes: int, dtype: DType = FLOAT32) -> str:
        name = f"{dtype.short_name}x{lanes}"
        self._types[name] = f"typedef {dtype.c_type} {name} __attribute__((vector_size({lanes * dtype.item_bytes})));"
        return name

    def splat(self, lanes: int, value: str) -> str:
        vector = self.type(lanes)
        return f"{self.inline(vector, f'splat{lanes}', 'float x', [f'return x - ({vector}){{0}};'])}({value})"

    def low(self, lanes: int, wide_lanes: int, value: str) -> str:
        """The first lanes of a wider vector, in the same register. Without the barrier, gcc would splat twice."""
        narrow = self.type(lanes)
        body = [
            f'__asm__("" : "+{self.isa.register}"(wide));',
            f"{narrow} v;",
            "__builtin_memcpy(&v, &wide, sizeof v);",
        ]
        return f"{self.inline(narrow, f'low{lanes}', f'{self.type(wide_lanes)} wide', [*body, 'return v;'])}({value})"

    def offset(self, tensor: Accessor, axis: str, position: Index) -> Index:
        """One axis's share. Any that divides gets a function, in which it is unsigned and so divides quickly."""
        if tensor.strides[axis].linear:
            return tensor.share(axis, position)
        body = [f"return {tensor.share(axis, Variable('i'))};"]
        declared, passed = size_parameters(tensor.sizes_in(axis))
        name = self.inline("long", f"{tensor.name}_{axis}", f"unsigned long i{declared}", body)
        return Variable(f"{name}({position}{passed})")

    def scalar(self, dtype: DType, element: str) -> str:
        """A stored element as a float."""
        if dtype is FLOAT32:
            return element
        body = [f"return {self._widened(dtype, NARROWEST, f'({self.type(NARROWEST, dtype)}){{x}}')}[0];"]
        return f"{self.inline('float', f'widen_{dtype.short_name}', f'{dtype.c_type} x', body)}({element})"

    def load(self, dtype: DType, address: Index, piece: Piece) -> str:
        """Adjacent elements. Lanes past the piece's count are zero, and their memory is not touched."""
        stored = self.type(piece.lanes, dtype)
        if piece.count == piece.lanes:
            body = [f"{stored} v;", "__builtin_memcpy(&v, p, sizeof v);"]
        elif masked := self._masked(dtype, piece, store=False):
            body = [f"{stored} v = {masked};"]
        else:
            body = [f"{stored} v = {{{', '.join(f'p[{lane}]' for lane in range(piece.count))}}};"]
        body.append(f"return {self._widened(dtype, piece.lanes, 'v')};")
        name = self._name("load", dtype, piece)
        return f"{self.inline(self.type(piece.lanes), name, f'const {dtype.c_type} *p', body)}({address})"

    def store(self, dtype: DType, address: Index, piece: Piece, value: str) -> str:
        body = [f"{self.type(piece.lanes, dtype)} v = {self._narrowed(dtype, piece.lanes, 'wide')};"]
        if piece.count == piece.lanes:
            body.append("__builtin_memcpy(p, &v, sizeof v);")
        elif masked := self._masked(dtype, piece, store=True):
            body.append(f"{masked};")
        else:
            body += [f"p[{lane}] = v[{lane}];" for lane in range(piece.count)]
        name, parameters = self._name("store", dtype, piece), f"{dtype.c_type} *p, {self.type(piece.lanes)} wide"
        return f"{self.inline('void', name, parameters, body)}({address}, {bare(value)});"

    def gather(self, tensor: Accessor, axis: str, base: Index, first: Index, piece: Piece) -> str:
        """Positions from `first` along an axis, wherever they lie. `base` leaves that axis out."""
        vector, element = self.type(piece.lanes), f"p[{self.offset(tensor, axis, _FIRST + _LANE)}]"
        body = []
        if adjacent := self._adjacent(tensor, axis, piece):
            whole = self.load(tensor.dtype, _P + self.offset(tensor, axis, _FIRST), piece)
            body.append(f"if ({adjacent}) return {whole};")
        body += [
            f"{vector} v = {{0}};",
            f"for (long lane = 0; lane < {piece.count}; lane++) v[lane] = {self.scalar(tensor.dtype, element)};",
            "return v;",
        ]
        name = self._name(f"gather_{tensor.name}_{axis}", tensor.dtype, piece)
        declared, passed = size_parameters(tensor.sizes_in(axis))
        parameters = f"const {tensor.dtype.c_type} *p, long first{declared}"
        return f"{self.inline(vector, name, parameters, body)}({base}, {first}{passed})"

    def scatter(self, tensor: Accessor, axis: str, base: Index, first: Index, piece: Piece, value: str) -> str:
        body, dtype = [], tensor.dtype
        if adjacent := self._adjacent(tensor, axis, piece):
            whole = self.store(dtype, _P + self.offset(tensor, axis, _FIRST), piece, "wide")
            body += block(f"if ({adjacent})", [whole, "return;"])
        element = f"p[{self.offset(tensor, axis, _FIRST + _LANE)}]"
        body.append(f"{self.type(piece.lanes, dtype)} v = {self._narrowed(dtype, piece.lanes, 'wide')};")
        body.append(f"for (long lane = 0; lane < {piece.count}; lane++) {element} = v[lane];")
        name = self._name(f"scatter_{tensor.name}_{axis}", dtype, piece)
        declared, passed = size_parameters(tensor.sizes_in(axis))
        parameters = f"{dtype.c_type} *p, long first{declared}, {self.type(piece.lanes)} wide"
        return f"{self.inline('void', name, parameters, body)}({base}, {first}{passed}, {bare(value)});"

    def shuffle(self, lanes: int, low: str, high: str, order: list[int], mask: DType = INT32) -> str:
        macro = [
            "#ifdef __clang__",
            "#define SHUFFLE(mask, x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)",
            "#else",
            "#define SHUFFLE(mask, x, y, ...) __builtin_shuffle(x, y, (mask){__VA_ARGS__})",
            "#endif",
            "",
        ]
        return f"{self.define('SHUFFLE', macro)}({self.type(lanes, mask)}, {low}, {high}, {str(order)[1:-1]})"

    def total(self, lanes: int, value: str) -> str:
        """The sum of a vector's lanes."""
        body = ["return (v[0] + v[2]) + (v[1] + v[3]);"]
        if lanes > NARROWEST:
            halves = f"union {{ {self.type(lanes)} whole; {self.type(lanes // 2)} half[2]; }} u = {{v}};"
            body = [halves, f"return {self.total(lanes // 2, 'u.half[0] + u.half[1]')};"]
        return f"{self.inline('float', f'total{lanes}', f'{self.type(lanes)} v', body)}({value})"

    @staticmethod
    def _name(verb: str, dtype: DType, piece: Piece) -> str:
        return f"{verb}_{dtype.short_name}x{piece.count}" + ("" if piece.count == piece.lanes else f"of{piece.lanes}")

    @staticmethod
    def _adjacent(tensor: Accessor, axis: str, piece: Piece) -> str:
        stride = tensor.strides[axis]
        if stride.step == 1 and stride.run >= piece.count:
            return f"{_FIRST % stride.run} <= {stride.run - piece.count}"
        return ""

    def _masked(self, dtype: DType, piece: Piece, *, store: bool) -> str:
        """AVX-512's masked access to `p`. AVX2's is left out, because its stores are slow on AMD processors."""
        if dtype is not FLOAT32 or self.isa.name != "avx512":
            return ""
        bits, mask = piece.lanes * 32, hex(2**piece.count - 1)
        if store:
            return f"__builtin_ia32_storeups{bits}_mask((void *)p, v, {mask})"
        return f"__builtin_ia32_loadups{bits}_mask((const void *)p, ({self.type(piece.lanes)}){{0}}, {mask})"

    def _widened(self, dtype: DType, lanes: int, value: str) -> str:
        if dtype is FLOAT32:
            return value
        wide = self.type(lanes)
        if (conversion := dtype.conversion) is None:  # It is a byte.
            extended = self._extend(self.isa.zero_extend_bytes, dtype, lanes, INT32)
            body = [*extended, f"return __builtin_convertvector(u, {wide});"]
        elif isinstance(conversion, Instructions):
            body = [*self._extend(conversion.assembly[self.isa.machine][0], dtype, lanes, FLOAT32), "return u;"]
        else:
            body = [*self._extend(self.isa.zero_extend, dtype, lanes, UINT32), f"return ({wide})({conversion.widen});"]
        return (
            f"{self.inline(wide, f'widen_{dtype.short_name}x{lanes}', f'{self.type(lanes, dtype)} v', body)}({value})"
        )

    def _narrowed(self, dtype: DType, lanes: int, value: str) -> str:
        if (conversion := dtype.conversion) is None:
            return value
        narrow = self.type(lanes, dtype)
        if isinstance(conversion, Instructions):
            held = self._register_lanes(dtype, lanes)
            result = "h" if held == lanes else f"({narrow}){{{', '.join(f'h[{lane}]' for lane in range(lanes))}}}"
            body = [f"{self.type(held, dtype)} h;", self._assembly(conversion.assembly[self.isa.machine][1], "h", "v")]
        else:
            bits, result = self.type(lanes, UINT32), f"__builtin_convertvector({conversion.narrow}, {narrow})"
            body = [f"const {bits} u = ({bits})v, nan = {conversion.NAN};"]
        name = f"narrow_{dtype.short_name}x{lanes}"
        return f"{self.inline(narrow, name, f'{self.type(lanes)} v', [*body, f'return {result};'])}({value})"

    def _extend(self, instruction: str, dtype: DType, lanes: int, result: DType) -> Lines:
        """Makes `u` of `v`, by one instruction that gives 32 bits for each lane."""
        lines, source = [f"{self.type(lanes, result)} u;"], "v"
        if (held := self._register_lanes(dtype, lanes)) > lanes:
            each = ", ".join(f"v[{lane}]" for lane in range(lanes))
            if dtype.item_bytes == 1:  # As one number, or the compiler would move each byte by itself.
                whole = self.type(held // lanes, dtype_named(f"uint{8 * lanes}"))
                lines += [f"{whole} padded = {{({dtype_named(f'uint{8 * lanes}').c_type})v}};"]
            else:
                lines.append(f"{self.type(held, dtype)} padded = {{{each}}};")
            source = "padded"
        return [*lines, self._assembly(instruction, "u", source)]

    def _register_lanes(self, dtype: DType, lanes: int) -> int:
        """On x86, assembly takes no vector of under 16 bytes, and on AArch64 none of under 8."""
        return max(lanes, (16 if self.isa.machine == "x86_64" else 8) // dtype.item_bytes)

    def _assembly(self, instruction: str, result: str, source: str) -> str:
        return f'__asm__("{instruction}" : "={self.isa.register}"({result}) : "{self.isa.register}"({source}));'
