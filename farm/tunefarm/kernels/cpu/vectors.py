"""Vector types, loads and stores in header-free C. A kernel's source holds only the helpers that it uses."""

from dataclasses import dataclass

from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.text import C_TYPES, Lines, block, function, plus, times
from tunefarm.kernels.view import Tensor

_SUFFIXES = {"float32": "f32", "float16": "f16"}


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

    def type(self, lanes: int, kind: str = "f32") -> str:
        element, size = {"f32": ("float", 4), "i32": ("int", 4), "f16": ("unsigned short", 2)}[kind]
        name = f"{kind}x{lanes}"
        self._types[name] = f"typedef {element} {name} __attribute__((vector_size({lanes * size})));"
        return name

    def splat(self, lanes: int, value: str) -> str:
        vector = self.type(lanes)
        return f"{self.inline(vector, f'splat{lanes}', 'float x', [f'return x - ({vector}){{0}};'])}({value})"

    def offset(self, tensor: Tensor, axis: str, position: str | int) -> str | int:
        walk = tensor.walks[axis]
        if walk.linear:
            return times(position, walk.step)
        name = self.inline("long", f"{tensor.name}_{axis}", "unsigned long i", [f"return {walk.offset('i')};"])
        return f"{name}({position})"

    def scalar(self, dtype: str, element: str) -> str:
        """A stored element as a float."""
        if dtype == "float32":
            return element
        body = [f"return {self._widen(4)}(({self.type(4, 'f16')}){{x}})[0];"]
        return f"{self.inline('float', 'widen', 'unsigned short x', body)}({element})"

    def load(self, dtype: str, address: str, piece: Piece) -> str:
        """Adjacent elements. Lanes past the piece's count are zero, and their memory is not touched."""
        stored = self.type(piece.lanes, _SUFFIXES[dtype])
        if piece.count == piece.lanes:
            body = [f"{stored} v;", "__builtin_memcpy(&v, p, sizeof v);"]
        elif masked := self._masked(dtype, piece, store=False):
            body = [f"{stored} v = {masked};"]
        else:
            body = [f"{stored} v = {{{', '.join(f'p[{lane}]' for lane in range(piece.count))}}};"]
        body.append("return v;" if dtype == "float32" else f"return {self._widen(piece.lanes)}(v);")
        name = self._name("load", dtype, piece)
        return f"{self.inline(self.type(piece.lanes), name, f'const {C_TYPES[dtype]} *p', body)}({address})"

    def store(self, dtype: str, address: str, piece: Piece, value: str) -> str:
        parameter, body = "v", []
        if dtype == "float16":
            parameter, body = "wide", [f"{self.type(piece.lanes, 'f16')} v = {self._narrow(piece.lanes)}(wide);"]
        if piece.count == piece.lanes:
            body.append("__builtin_memcpy(p, &v, sizeof v);")
        elif masked := self._masked(dtype, piece, store=True):
            body.append(f"{masked};")
        else:
            body += [f"p[{lane}] = v[{lane}];" for lane in range(piece.count)]
        parameters = f"{C_TYPES[dtype]} *p, {self.type(piece.lanes)} {parameter}"
        return f"{self.inline('void', self._name('store', dtype, piece), parameters, body)}({address}, {value});"

    def gather(self, tensor: Tensor, axis: str, base: str, first: str, piece: Piece) -> str:
        """Positions from `first` along an axis, wherever they lie. `base` leaves that axis out."""
        vector, element = self.type(piece.lanes), f"p[{self.offset(tensor, axis, 'first + lane')}]"
        body = []
        if adjacent := self._adjacent(tensor, axis, piece):
            whole = self.load(tensor.dtype, plus("p", self.offset(tensor, axis, "first")), piece)
            body.append(f"if ({adjacent}) return {whole};")
        body += [
            f"{vector} v = {{0}};",
            f"for (long lane = 0; lane < {piece.count}; lane++) v[lane] = {self.scalar(tensor.dtype, element)};",
            "return v;",
        ]
        name = self._name(f"gather_{tensor.name}_{axis}", tensor.dtype, piece)
        return f"{self.inline(vector, name, f'const {C_TYPES[tensor.dtype]} *p, long first', body)}({base}, {first})"

    def scatter(self, tensor: Tensor, axis: str, base: str, first: str, piece: Piece, value: str) -> str:
        body, lanes = [], "v"
        if adjacent := self._adjacent(tensor, axis, piece):
            whole = self.store(tensor.dtype, plus("p", self.offset(tensor, axis, "first")), piece, "v")
            body += block(f"if ({adjacent})", [whole, "return;"])
        if tensor.dtype == "float16":
            lanes = "narrow"
            body.append(f"{self.type(piece.lanes, 'f16')} narrow = {self._narrow(piece.lanes)}(v);")
        element = f"p[{self.offset(tensor, axis, 'first + lane')}]"
        body.append(f"for (long lane = 0; lane < {piece.count}; lane++) {element} = {lanes}[lane];")
        name = self._name(f"scatter_{tensor.name}_{axis}", tensor.dtype, piece)
        parameters = f"{C_TYPES[tensor.dtype]} *p, long first, {self.type(piece.lanes)} v"
        return f"{self.inline('void', name, parameters, body)}({base}, {first}, {value});"

    def shuffle(self, lanes: int, low: str, high: str, order: list[int]) -> str:
        macro = [
            "#ifdef __clang__",
            "#define SHUFFLE(mask, x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)",
            "#else",
            "#define SHUFFLE(mask, x, y, ...) __builtin_shuffle(x, y, (mask){__VA_ARGS__})",
            "#endif",
            "",
        ]
        return f"{self.define('SHUFFLE', macro)}({self.type(lanes, 'i32')}, {low}, {high}, {str(order)[1:-1]})"

    def total(self, lanes: int, value: str) -> str:
        """The sum of a vector's lanes."""
        body = ["return (v[0] + v[2]) + (v[1] + v[3]);"]
        if lanes > 4:
            halves = f"union {{ {self.type(lanes)} whole; {self.type(lanes // 2)} half[2]; }} u = {{v}};"
            body = [halves, f"return {self.total(lanes // 2, 'u.half[0] + u.half[1]')};"]
        return f"{self.inline('float', f'total{lanes}', f'{self.type(lanes)} v', body)}({value})"

    @staticmethod
    def _name(verb: str, dtype: str, piece: Piece) -> str:
        return f"{verb}_{_SUFFIXES[dtype]}x{piece.count}" + ("" if piece.count == piece.lanes else f"of{piece.lanes}")

    @staticmethod
    def _adjacent(tensor: Tensor, axis: str, piece: Piece) -> str:
        walk = tensor.walks[axis]
        return f"first % {walk.run} <= {walk.run - piece.count}" if walk.step == 1 and walk.run >= piece.count else ""

    def _masked(self, dtype: str, piece: Piece, *, store: bool) -> str:
        """AVX-512's masked access to `p`. AVX2's is left out, because its stores are slow on AMD processors."""
        if dtype != "float32" or self.isa.name != "avx512":
            return ""
        bits, mask = piece.lanes * 32, hex(2**piece.count - 1)
        if store:
            return f"__builtin_ia32_storeups{bits}_mask((void *)p, v, {mask})"
        return f"__builtin_ia32_loadups{bits}_mask((const void *)p, ({self.type(piece.lanes)}){{0}}, {mask})"

    # Conversions are assembly because compilers disagree on the builtins' names, and older ones lack _Float16.
    def _widen(self, lanes: int) -> str:
        wide, narrow = self.type(lanes), self.type(lanes, "f16")
        if self.isa.name == "neon":
            convert = ['__asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(v));']
        elif lanes == 4:
            padded = f"{self.type(8, 'f16')} padded = {{v[0], v[1], v[2], v[3]}};"
            convert = [padded, '__asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(padded));']
        else:
            convert = ['__asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(v));']
        return self.inline(wide, f"widen{lanes}", f"{narrow} v", [f"{wide} wide;", *convert, "return wide;"])

    def _narrow(self, lanes: int) -> str:
        wide, narrow = self.type(lanes), self.type(lanes, "f16")
        if self.isa.name == "neon":
            body = [f"{narrow} h;", '__asm__("fcvtn %0.4h, %1.4s" : "=w"(h) : "w"(v));', "return h;"]
        else:
            result = f"({narrow}){{h[0], h[1], h[2], h[3]}}" if lanes == 4 else "h"
            convert = '__asm__("vcvtps2ph $0, %1, %0" : "=v"(h) : "v"(v));'
            body = [f"{self.type(max(lanes, 8), 'f16')} h;", convert, f"return {result};"]
        return self.inline(narrow, f"narrow{lanes}", f"{wide} v", body)
