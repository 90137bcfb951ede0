"""Loads and stores of global memory, as each tensor's accessor says, and the CUDA printer of elementwise trees."""

import math
from collections.abc import Iterable

from tunefarm.core.dtypes import Conversion, DType, Instructions
from tunefarm.core.elementwise import Op
from tunefarm.core.index import Index, Predicate, Variable
from tunefarm.kernels.accessor import Accessor, Place
from tunefarm.kernels.cuda.text import device, unrolled, vector_at
from tunefarm.kernels.cuda.unaligned import fetch_unaligned
from tunefarm.kernels.text import Lines, bare, c_printer, float_literal

V = Variable("v")
"""Counts through a vector's elements."""
printer = c_printer(
    {
        Op.RELU: lambda x: f"({x} < 0.0f ? 0.0f : {x})",
        Op.SIGMOID: lambda x: f"__fdividef(1.0f, 1.0f + __expf(-{x}))",
        Op.NORMAL_CDF: lambda x: f"(0.5f * (1.0f + erff({x} * {float_literal(math.sqrt(0.5))})))",
    }
)


def conversions(dtypes: Iterable[DType]) -> dict[str, Lines]:
    """The functions that `widened` and `narrowed` call, by name."""
    found = {}
    for dtype in dtypes:
        if dtype.conversion:
            widen, narrow = f"widen_{dtype.short_name}", f"narrow_{dtype.short_name}"
            bodies = _conversion_bodies(dtype.conversion, dtype.c_type)
            found[widen] = device("", f"float {widen}({dtype.c_type} h)", bodies[0])
            found[narrow] = device("", f"{dtype.c_type} {narrow}(float x)", bodies[1])
    return found


def _conversion_bodies(conversion: Conversion, c_type: str) -> tuple[Lines, Lines]:
    if isinstance(conversion, Instructions):
        to_float, from_float = conversion.assembly["ptx"]
        widen = ["float x;", f'asm("{to_float}" : "=f"(x) : "h"(h));', "return x;"]
        return widen, [f"{c_type} h;", f'asm("{from_float}" : "=h"(h) : "f"(x));', "return h;"]
    widen = ["const unsigned u = h;", f"return __uint_as_float({conversion.widen});"]
    return widen, [f"const unsigned u = __float_as_uint(x), nan = {conversion.NAN};", f"return {conversion.narrow};"]


def widened(dtype: DType, value: str) -> str:
    return f"widen_{dtype.short_name}({value})" if dtype.conversion else value


def narrowed(dtype: DType, value: str) -> str:
    return f"narrow_{dtype.short_name}({bare(value)})" if dtype.conversion else bare(value)


def register_type(tensor: Accessor, width: int) -> tuple[str, int]:
    """The vector that holds one load of so many elements. Narrow ones stay packed in words."""
    size_bytes = width * tensor.item_bytes
    return (tensor.dtype.c_type, width) if size_bytes < 4 else ("unsigned", size_bytes // 4)


def load_into(target: str, vector: tuple[str, int], tensor: Accessor, place: Place, inside: Predicate) -> Lines:
    """Stored elements, not yet decoded, as so many of a C type. Those that do not exist are 0."""
    load, exists = (
        f"{target} = {vector_at(*vector, f'{tensor.name} + ({tensor.offset(place)})')};",
        inside & tensor.valid_at(place),
    )
    return [load] if exists.always else [f"{target} = {{}};", f"if ({exists}) {load}"]


def read(tensor: Accessor, width: int, place: Place) -> Lines:
    """Declares adjacent elements of the tensor, and of those that its decode step reads, for `element` to give."""
    name, vector = f"{tensor.name}_values", (tensor.dtype.c_type, width)
    *zero, load = load_into(name, vector, tensor, place, Predicate())
    kind = "Vector<{}, {}>".format(*vector)
    own = [f"{kind} {zero[0]}", load] if zero else [f"const {kind} {load}"]
    return [*own, *(line for operand in tensor.operands for line in read(operand, width, place))]


def read_unaligned(tensor: Accessor, width: int, place: Place) -> Lines:
    """Does what `read` does, at a place of any alignment."""
    vector = f"Vector<{tensor.dtype.c_type}, {width}>"
    return [f"const {vector} {tensor.name}_values = shifted<{vector}>({fetch_unaligned(tensor, width, place, width)});"]


def element(tensor: Accessor, number: Index = V) -> str:
    """One of those that `read` declared, as a decoded float."""
    operands = {operand.name: element(operand, number) for operand in tensor.operands}
    return printer(tensor.decode, widened(tensor.dtype, f"{tensor.name}_values.item[{number}]"), operands)


def write(tensor: Accessor, width: int, place: Place, steps: Lines, value: str) -> Lines:
    """Stores adjacent elements at once. For each `v`, the steps run and then `value` is taken."""
    item, address = tensor.dtype.c_type, tensor.address(place)
    plain = f"{vector_at(item, width, address, writable=True)} = result;"
    return [
        f"Vector<{item}, {width}> result;",
        *unrolled(V.name, width, [*steps, f"result.item[{V}] = {narrowed(tensor.dtype, value)};"]),
        f"store_whole({address}, result);" if width * tensor.item_bytes == 16 else plain,
    ]
