"""Small pieces of CUDA source that every part of a kernel uses."""

from collections.abc import Iterable

from tunefarm.core.index import Index
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.text import Lines, block, function

VECTOR = [
    "/* Adjacent values that move in one instruction. */",
    "template <typename T, int N> struct __align__(sizeof(T) * N) Vector { T item[N]; };",
    "",
]
READ_FOUR = [
    "/* In assembly, since the compiler may split a plain load from shared memory, and the parts would share banks. */",
    "__device__ __forceinline__ Vector<float, 4> read_four(const float *p) {",
    "    Vector<float, 4> v;",
    '    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"',
    '                 : "=f"(v.item[0]), "=f"(v.item[1]), "=f"(v.item[2]), "=f"(v.item[3])',
    '                 : "r"((unsigned)__cvta_generic_to_shared(p)) : "memory");',
    "    return v;",
    "}",
    "",
]


def device(comment: str, signature: str, body: Iterable[str]) -> Lines:
    return function(comment, f"static __device__ __forceinline__ {signature}", body)


MINIMUM = device("", "Index minimum(Index x, Index y)", ["return min(x, y);"])
NEGATIVE_INFINITY = "__int_as_float(0xff800000)"


def unrolled(variable: str, count: int, body: Iterable[str], step: int = 1) -> Lines:
    advance = f"{variable}++" if step == 1 else f"{variable} += {step}"
    return ["#pragma unroll", *block(f"for (int {variable} = 0; {variable} < {count}; {advance})", body)]


def vector_at(element: str, count: int, address: Index | str, *, writable: bool = False) -> str:
    return f"*({'' if writable else 'const '}Vector<{element}, {count}> *)({address})"


def pointer(tensor: Accessor, qualifier: str = "") -> str:
    return f"{tensor.pointer_type}{qualifier}{tensor.name}"
