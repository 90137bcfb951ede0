"""Small pieces of CUDA source that every part of a kernel uses."""

from collections.abc import Iterable

from tunefarm.core.index import Index
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.text import Lines, block, function

WARP = 32
CHUNK_BYTES = 16
"""The widest access. Shared memory serves eight different chunks at once."""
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
STORE_WHOLE = [
    "/* In assembly, since the compiler may split a plain store of 16 bytes into narrow ones. */",
    "template <typename T, int N> __device__ __forceinline__ void store_whole(T *p, const Vector<T, N> &v) {",
    "    unsigned w[4];",
    "    memcpy(w, &v, sizeof w);",
    '    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"',
    '                 :: "l"(__cvta_generic_to_global(p)), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));',
    "}",
    "",
]


def device(comment: str, signature: str, body: Iterable[str]) -> Lines:
    return function(comment, f"static __device__ __forceinline__ {signature}", body)


MINIMUM = device("", "Index minimum(Index x, Index y)", ["return min(x, y);"])
PACK_HALVES = device(
    "",
    "unsigned pack_halves(float low, float high)",
    [
        "unsigned both;",
        'asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"',
        '    : "=r"(both) : "f"(low), "f"(high));',
        "return both;",
    ],
)
NEGATIVE_INFINITY = "__int_as_float(0xff800000)"


def unrolled(variable: str, count: int, body: Iterable[str], step: int = 1) -> Lines:
    advance = f"{variable}++" if step == 1 else f"{variable} += {step}"
    return ["#pragma unroll", *block(f"for (int {variable} = 0; {variable} < {count}; {advance})", body)]


def vector_at(element: str, count: int, address: Index | str, *, writable: bool = False) -> str:
    return f"*({'' if writable else 'const '}Vector<{element}, {count}> *)({address})"


def pointer(tensor: Accessor, qualifier: str = "") -> str:
    return f"{tensor.pointer_type}{qualifier}{tensor.name}"


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def asm_operands(constraint: str, array: str, numbers: Iterable[int]) -> str:
    return ", ".join(f'"{constraint}"({array}[{number}])' for number in numbers)


def assembly(instruction: str, outputs: str, inputs: str, *, memory: bool = False) -> Lines:
    clobber = ' : "memory"' if memory else ""
    return [f'asm volatile("{instruction};"', f"             : {outputs}", f"             : {inputs}{clobber});"]


def shuffle_xor(value: str, bit: Index) -> str:
    """The value as the lane has it whose number differs from this one's in `bit`."""
    return f"__shfl_xor_sync(0xffffffff, {value}, {bit})"


def thread_number(threads: int) -> str:
    """The remainder changes nothing, but shows the compiler that divisions of it are shifts."""
    return f"const int thread = threadIdx.x % {threads};"


def thread_mapping(thread: Index, turn: Index, threads: int, per_line: int) -> tuple[Index, Index]:
    """The line, and the place in it, that a thread takes in a turn. If they can, turns lie at constant distances."""
    if per_line % threads == 0:
        turns = per_line // threads
        return turn // turns, thread + turn % turns * threads
    if threads % per_line == 0:
        return thread // per_line + turn * (threads // per_line), thread % per_line
    return (thread + turn * threads) // per_line, (thread + turn * threads) % per_line
