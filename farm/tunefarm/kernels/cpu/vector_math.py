"""Functions of vectors, with no call to libm, and the C printer of elementwise trees."""

import math
from collections.abc import Callable

from tunefarm.core.dtypes import INT32
from tunefarm.core.elementwise import Op, Printer
from tunefarm.kernels.cpu.vectors import Vectors
from tunefarm.kernels.text import Lines, bare, c_printer, float_literal

NEGATIVE_INFINITY = "-__builtin_inff()"
# erfc(z) ≈ t·P(t)·exp(-z²) with t = 1 / (1 + p·z), to 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
_ERFC_P = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def vector_printer(vectors: Vectors, lanes: int) -> Printer[str]:
    def call(name: str, body: Callable[[Vectors, int], Lines]) -> Callable[[str], str]:
        vector = vectors.type(lanes)
        return lambda x: f"{vectors.inline(vector, f'{name}{lanes}', f'{vector} x', body(vectors, lanes))}({bare(x)})"

    functions = {Op.RELU: _relu, Op.SIGMOID: _sigmoid, Op.NORMAL_CDF: _normal_cdf}
    return c_printer({op: call(op.name.lower(), body) for op, body in functions.items()})


def _relu(vectors: Vectors, lanes: int) -> Lines:
    return [f"return ({vectors.type(lanes)})(({vectors.type(lanes, INT32)})x & ~(x < 0.0f));"]


def _normal_cdf(vectors: Vectors, lanes: int) -> Lines:
    vector, bits = vectors.type(lanes), vectors.type(lanes, INT32)
    halved = [term / 2 for term in _ERFC_TERMS]
    return [
        f"{vector} t = 1.0f / (1.0f + {_ERFC_P * math.sqrt(0.5):.9g}f * ({vector})(({bits})x & 0x7fffffff));",
        f"{vector} tail = t * ({_polynomial('t', halved)}) * {exp_negative(vectors, lanes)}(-0.5f * x * x);",
        f"return {select(vectors, lanes)}(x < 0.0f, tail, 1.0f - tail);",
    ]


def _sigmoid(vectors: Vectors, lanes: int) -> Lines:
    vector, bits = vectors.type(lanes), vectors.type(lanes, INT32)
    return [
        f"{vector} e = {exp_negative(vectors, lanes)}(-({vector})(({bits})x & 0x7fffffff));",
        f"return {select(vectors, lanes)}(x < 0.0f, e, {vectors.splat(lanes, '1.0f')}) / (1.0f + e);",
    ]


def exp_negative(vectors: Vectors, lanes: int) -> str:
    vector, bits = vectors.type(lanes), vectors.type(lanes, INT32)
    body = [
        f"{bits} vanishes = x < -69.0f;",
        f"x = ({vector})(({bits})x & ~vanishes);",
        f"{vector} shifted = x * {math.log2(math.e):.9g}f + 12583039.0f; /* Low bits: round(x / ln 2) + 127. */",
        f"{vector} r = x - (shifted - 12583039.0f) * {math.log(2):.9g}f;",
        f"{vector} power = ({vector})(((({bits})shifted & 0xff) << 23) & ~vanishes);",
        f"return power * ({_polynomial('r', [1 / math.factorial(n) for n in range(7)])});",
    ]
    comment = "exp(x) for x <= 0. Results under 1e-30 become 0, so that no slow subnormal follows from them."
    return vectors.inline(vector, f"exp_negative{lanes}", f"{vector} x", body, comment)


def select(vectors: Vectors, lanes: int) -> str:
    vector, bits = vectors.type(lanes), vectors.type(lanes, INT32)
    body = [f"return ({vector})((mask & ({bits})yes) | (~mask & ({bits})no));"]
    return vectors.inline(vector, f"select{lanes}", f"{bits} mask, {vector} yes, {vector} no", body)


def larger(vectors: Vectors, lanes: int) -> str:
    """A NaN in its second argument is passed over."""
    vector, body = vectors.type(lanes), [f"return {select(vectors, lanes)}(y > x, y, x);"]
    return vectors.inline(vector, f"larger{lanes}", f"{vector} x, {vector} y", body)


def lane_numbers(vectors: Vectors, lanes: int) -> str:
    return f"({vectors.type(lanes, INT32)}){{{', '.join(map(str, range(lanes)))}}}"


def square_root(vectors: Vectors) -> str:
    instruction, register = ("fsqrt %s0, %s1", "w") if vectors.isa.name == "neon" else ("vsqrtss %1, %1, %0", "x")
    body = ["float root;", f'__asm__("{instruction}" : "={register}"(root) : "{register}"(x));', "return root;"]
    return vectors.inline("float", "square_root", "float x", body)


def _polynomial(variable: str, terms: list[float]) -> str:
    first = float_literal(terms[0])
    return first if len(terms) == 1 else f"{first} + {variable} * ({_polynomial(variable, terms[1:])})"
