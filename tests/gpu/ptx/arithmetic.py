"""Instructions that only turn registers into a register. An opcode is known with all its modifiers, or not at all."""

import operator
from dataclasses import dataclass

import numpy as np

TYPES = {"pred": np.dtype(bool), "f16": np.dtype("f2"), "f32": np.dtype("f4")}
TYPES |= {
    f"{kind}{bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{bits // 8}") for kind in "bus" for bits in (16, 32, 64)
}
_INTEGERS = [name for name in TYPES if name[0] in "us"]
_BITS = [name for name in TYPES if name[0] == "b"]
_COMPARISONS = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}


@dataclass(frozen=True)
class Operation:
    result: np.dtype
    inputs: tuple
    compute: object


OPERATIONS = {}


def _define(opcode, result, inputs, compute):
    OPERATIONS[opcode] = Operation(TYPES[result], tuple(TYPES[one] for one in inputs), compute)


def _shift(x, count, left):
    """Counts past the width act as the width, by which numpy shifts every bit out."""
    count = np.minimum(count, 8 * x.itemsize).astype(x.dtype)
    return x << count if left else x >> count


def _high_half(x, y):
    if x.itemsize == 8:
        return np.array([(int(p) * int(q)) >> 64 for p, q in zip(x, y, strict=True)], x.dtype)
    return (x.astype(f"{x.dtype.kind}8") * y >> 8 * x.itemsize).astype(x.dtype)


def _remainder(x, y):
    return np.fmod(x, np.where(y == 0, x.dtype.type(1), y))


def _insert(field, base, start, length):
    one, start, length = np.uint64(1), np.uint64(start & 255), np.uint64(length & 255)
    mask = _shift(_shift(one + 0 * length, length, left=True) - one, start, left=True)
    return (base & ~mask | _shift(np.uint64(field), start, left=True) & mask).astype(base.dtype)


def _extract(x, start, length):
    one = np.ones_like(x)
    return _shift(x, start & 255, left=False) & _shift(one, length & 255, left=True) - one


def _permute(low, high, selectors):
    """Each of four nibbles picks one of eight bytes, or with its top bit set that byte's sign."""
    pair, result = np.uint64(high) << np.uint64(32) | np.uint64(low), np.uint64(0)
    for place in map(np.uint64, range(4)):
        nibble = np.uint64(selectors) >> np.uint64(4) * place & np.uint64(15)
        byte = pair >> np.uint64(8) * (nibble & np.uint64(7)) & np.uint64(255)
        result = result | np.where(nibble > 7, (byte >> np.uint64(7)) * np.uint64(255), byte) << np.uint64(8) * place
    return result.astype("u4")


def _look_up(a, b, c, table):
    """Each bit of the result is the table's bit number 4a + 2b + c, so the table is the result for 0xF0, 0xCC, 0xAA."""
    rows = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8))
    return sum(np.where(table >> number & 1, row, 0) for number, row in enumerate(rows))


def _on_pairs(compute):
    """Both float16 halves at once, with subnormals kept. float64 is exact here, but for sums of far-apart terms."""
    return lambda *words: compute(*(np.array(one).view("f2").astype("f8") for one in words)).astype("f2").view("u4")


def _flushed(x):
    return np.where(np.abs(x) < np.finfo("f4").tiny, 0 * x, x)


for name in _INTEGERS:
    for opcode, compute in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": _high_half,
        "min": np.minimum,
        "max": np.maximum,
        "rem": _remainder,
        "div": lambda x, y: (x - _remainder(x, y)) // np.where(y == 0, x.dtype.type(1), y),
    }.items():
        _define(f"{opcode}.{name}", name, [name] * 2, compute)
    _define(f"mad.lo.{name}", name, [name] * 3, lambda x, y, z: x * y + z)
    _define(f"neg.{name}", name, [name], operator.neg)
    if (wide := f"{name[0]}{2 * int(name[1:])}") in TYPES:
        _define(f"mul.wide.{name}", wide, [name] * 2, lambda x, y, wide=wide: x.astype(TYPES[wide]) * y)
        _define(f"mad.wide.{name}", wide, [name, name, wide], lambda x, y, z: x.astype(z.dtype) * y + z)
    for other in _INTEGERS:
        _define(f"cvt.{name}.{other}", name, [other], lambda x, name=name: x.astype(TYPES[name]))
for name in (*_INTEGERS, *_BITS):
    _define(f"shr.{name}", name, [name, "u32"], lambda x, count: _shift(x, count, left=False))
    for word, compute in {**_COMPARISONS, "ne": np.not_equal}.items():
        _define(f"setp.{word}.{name}", "pred", [name] * 2, compute)
for name in _BITS:
    _define(f"shl.{name}", name, [name, "u32"], lambda x, count: _shift(x, count, left=True))
for name in ("32", "64"):
    _define(f"bfi.b{name}", f"b{name}", [f"b{name}", f"b{name}", "u32", "u32"], _insert)
    _define(f"bfe.u{name}", f"u{name}", [f"u{name}", "u32", "u32"], _extract)
for name in (*_BITS, "pred"):
    for opcode, compute in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        _define(f"{opcode}.{name}", name, [name] * 2, compute)
    _define(f"not.{name}", name, [name], operator.invert)
for name in TYPES:
    _define(f"mov.{name}", name, [name], lambda x: x)
    _define(f"selp.{name}", name, [name, name, "pred"], lambda x, y, choice: np.where(choice, x, y))
for word, compute in {**_COMPARISONS, "ne": lambda x, y: (x < y) | (x > y)}.items():
    _define(f"setp.{word}.f32", "pred", ["f32"] * 2, compute)
    _define(
        f"setp.{word}u.f32",
        "pred",
        ["f32"] * 2,
        lambda x, y, ordered=compute: ordered(x, y) | np.isnan(x) | np.isnan(y),
    )
for opcode, count, compute in [
    ("add", 2, operator.add),
    ("sub", 2, operator.sub),
    ("mul", 2, operator.mul),
    ("mul.rn", 2, operator.mul),
    ("min", 2, np.fmin),
    ("max", 2, np.fmax),
    ("neg", 1, operator.neg),
    ("abs", 1, np.abs),
    ("copysign", 2, lambda sign, size: np.copysign(size, sign)),
    ("fma.rn", 3, lambda x, y, z: (np.float64(x) * y + z).astype("f4")),
    ("div.approx", 2, operator.truediv),
    ("div.rn", 2, operator.truediv),
    ("rcp.approx", 1, lambda x: 1 / x),
    ("rcp.rn", 1, lambda x: 1 / x),
    ("sqrt.rn", 1, np.sqrt),
    ("rsqrt.approx", 1, lambda x: 1 / np.sqrt(x)),
    ("ex2.approx", 1, np.exp2),
    ("ex2.approx.ftz", 1, lambda x: _flushed(np.exp2(x))),
]:
    _define(f"{opcode}.f32", "f32", ["f32"] * count, compute)
_define(
    "dp2a.lo.u32.u32", "u32", ["u32"] * 3, lambda a, b, c: (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255) + c
)
_define(
    "dp4a.u32.u32", "u32", ["u32"] * 3, lambda a, b, c: sum((a >> n & 255) * (b >> n & 255) for n in (0, 8, 16, 24)) + c
)
_define("shf.r.wrap.b32", "b32", ["b32"] * 3, lambda low, high, count: (np.uint64(high) << 32 | low) >> (count & 31))
_define(
    "shf.l.wrap.b32", "b32", ["b32"] * 3, lambda low, high, count: (np.uint64(high) << 32 | low) << (count & 31) >> 32
)
_define("prmt.b32", "b32", ["b32"] * 3, _permute)
_define("lop3.b32", "b32", ["b32"] * 4, _look_up)
_define("sub.rn.f16x2", "b32", ["b32"] * 2, _on_pairs(operator.sub))
_define("mul.rn.f16x2", "b32", ["b32"] * 2, _on_pairs(operator.mul))
_define("fma.rn.f16x2", "b32", ["b32"] * 3, _on_pairs(lambda x, y, z: x * y + z))
_define("cvt.f32.f16", "f32", ["f16"], lambda x: x.astype("f4"))
_define("cvt.rn.f16.f32", "f16", ["f32"], lambda x: x.astype("f2"))
_define("cvta.to.global.u64", "u64", ["u64"], lambda x: x)
