"""Dequantizes a run's packed words to eight weights in registers: float16 pairs for tensor cores, or else floats.

An integer becomes a float with no conversion: bit operations set it into the mantissa of a power of two. The same is
done to its zero, so their difference is exact, and only the product with the scale may round.
"""

from tunefarm.core.dtypes import BFLOAT16, DType
from tunefarm.core.index import Index, Variable
from tunefarm.kernels.cuda.access import widened
from tunefarm.kernels.cuda.narrow.layout import RUN, VECTOR_WORDS, Layout
from tunefarm.kernels.cuda.text import device, unrolled
from tunefarm.kernels.text import Lines

HALF_1024 = 0x6400
"""The last place of this float16 is worth 1."""
_FLOAT_32768 = "0x47000000"
"""The last place of this float32's second byte is worth 1."""
_INSTRUCTIONS = {("pairs", 4): 13, ("pairs", 8): 12, ("floats", 4): 19, ("floats", 8): 16, ("floats", 16): 8}

_LOAD_ONCE = [
    "/* It leaves L1 to the activations. */",
    "__device__ __forceinline__ Vector<unsigned, 4> load_once(const unsigned *p) {",
    "    Vector<unsigned, 4> v;",
    '    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"',
    '                 : "=r"(v.item[0]), "=r"(v.item[1]), "=r"(v.item[2]), "=r"(v.item[3])',
    '                 : "l"(__cvta_generic_to_global(p)));',
    "    return v;",
    "}",
    "",
]


def decoded_type(layout: Layout) -> tuple[str, int]:
    """The type and the number of the registers that hold a decoded run."""
    return ("float", RUN) if layout.engine == "fma" else ("unsigned", RUN // 2)


def decoding_instructions(layout: Layout) -> int:
    """Counts the instructions that decode one run."""
    subtractions = RUN if layout.scale_words == 2 else 0
    return _INSTRUCTIONS["floats" if layout.engine == "fma" else "pairs", layout.bits] + subtractions


def call_decode(layout: Layout, weights: str, vector: str, column: Index, scales: str, scale_column: Index) -> str:
    """Decodes one of the columns in a `vector` of words, with one of those in a `Scales`."""
    scale = f", {Variable(f'{scales}.item') + scale_column * layout.scale_words}" if layout.groups else ""
    return f"decode({weights}, {Variable(f'{vector}.item') + column * layout.run_words}{scale});"


def render_decoding(layout: Layout, scaled_columns: int) -> Lines:
    """Defines `load_once`, `decode`, and `Scales`, which holds the scales and zeros of so many columns."""
    signature = f"void decode({decoded_type(layout)[0]} *weights, const unsigned *words"
    if not layout.groups:
        body = unrolled("i", RUN, [f"weights[i] = {float_in_words(layout.source.dtype)};"])
        return [*_LOAD_ONCE, *device("A run of eight weights.", f"{signature})", body)]
    words = scaled_columns * layout.scale_words
    scales = [f"struct __align__({4 * min(words, VECTOR_WORDS)}) Scales {{ unsigned item[{words}]; }};", ""]
    helpers, body = ([], _floats(layout)) if layout.engine == "fma" else _pairs(layout)
    comment = "A run of eight weights, each (q - zero) * scale."
    return [*_LOAD_ONCE, *scales, *helpers, *device(comment, f"{signature}, const unsigned *scales)", body)]


def _instruction(comment: str, name: str, opcode: str, operands: str, ending: str = "") -> Lines:
    places = ", ".join(f"%{number}" for number in range(len(operands) + 1))
    inputs = ", ".join(f'"r"({one})' for one in operands)
    body = ["unsigned result;", f'asm("{opcode} {places}{ending};" : "=r"(result) : {inputs});', "return result;"]
    return device(comment, f"unsigned {name}({', '.join(f'unsigned {one}' for one in operands)})", body)


def _pairs(layout: Layout) -> tuple[Lines, Lines]:
    helpers = _instruction("", "subtract_pairs", "sub.rn.f16x2", "xy")
    helpers += _instruction("", "multiply_pairs", "mul.rn.f16x2", "xy")
    body = [
        "/* The high half is the scale, and the low half 1024 + zero. */",
        "const unsigned scale = __byte_perm(*scales, 0, 0x3232), zero = __byte_perm(*scales, 0, 0x1010);",
    ]
    magic = f"{HALF_1024:#x}{HALF_1024:x}"
    if layout.bits == 8:
        each = [
            f"const unsigned pair = __byte_perm(words[i / 2], {magic}, i % 2 ? 0x5352 : 0x5150); /* 1024 + q */",
            "weights[i] = multiply_pairs(subtract_pairs(pair, zero), scale);",
        ]
        return helpers, body + unrolled("i", 4, each)
    helpers += _instruction("", "multiply_add_pairs", "fma.rn.f16x2", "xyz")
    helpers += _instruction("(x & y) | z, in one instruction.", "and_or", "lop3.b32", "xyz", ", 0xea")
    body += ["const unsigned offset = subtract_pairs(0x63806380, zero); /* 960 - (1024 + zero) */"]
    each = [
        "const unsigned word = *words >> 8 * i;",
        f"const unsigned low = and_or(word, 0x000f000f, {magic}); /* 1024 + q */",
        f"const unsigned high = and_or(word, 0x00f000f0, {magic}); /* 1024 + 16 q */",
        "weights[2 * i] = multiply_pairs(subtract_pairs(low, zero), scale);",
        "weights[2 * i + 1] = multiply_pairs(multiply_add_pairs(high, 0x2c002c00 /* 1 / 16 */, offset), scale);",
    ]
    return helpers, body + unrolled("i", 2, each)


def _floats(layout: Layout) -> Lines:
    def raised(word: str, byte: Index) -> str:
        return f"__uint_as_float(__byte_perm({word}, {_FLOAT_32768}, {Variable('0x7404') + byte * 16}))"

    if layout.workload.dtype is BFLOAT16:
        body = [
            "/* The high half is the scale. It has 8 bits and 32768 + zero has 16, so `offset` is exact. */",
            f"const float scale = __uint_as_float(*scales & 0xffff0000), offset = -{raised('*scales', 0)} * scale;",
        ]
        weight = "fmaf(q, scale, offset)"
    else:
        body = [f"const float scale = __uint_as_float(scales[0]), zero = {raised('scales[1]', 0)};"]
        weight = "(q - zero) * scale"
    if layout.bits == 4:
        body.append("const unsigned bytes[2] = {*words & 0x0f0f0f0f, *words >> 4 & 0x0f0f0f0f};")
        each = [f"const int place = {layout.place_in_run(Variable('i'))};"]
        q = raised("bytes[place % 2]", Variable("place") // 2)
    else:
        each, q = [], raised("words[i / 4]", Variable("i") % 4)
    return body + unrolled("i", RUN, [*each, f"const float q = {q}; /* 32768 + q */", f"weights[i] = {weight};"])


def float_in_words(dtype: DType) -> str:
    """Float `i` of those that `words` hold. Taken from a whole word, a bfloat16 costs one instruction."""
    return widened(dtype, "words[i / 2] >> i % 2 * 16") if dtype.conversion else "__uint_as_float(words[i])"
