"""Stand-ins for the C and C++ standard headers, which NVRTC lacks, with what device code can use of them."""

import math
import re

import numpy as np

PRELUDE = "tunefarm_prelude.h"
_WIDTHS = {8: "char", 16: "short", 32: "int"}
_FROM_LIBCUDACXX = "array|bit|chrono|complex|functional|iterator|limits|numeric|optional|span|tuple|type_traits|utility"
_USES_LIBCUDACXX = re.compile(rf'#\s*include\s*[<"](cub/|cuda/|thrust/|cooperative_g|({_FROM_LIBCUDACXX})>)')
# What device code takes from these is built in. The rest is for the host, and is often included all the same.
_EMPTY = """stdio.h stdlib.h stddef.h string.h assert.h stdbool.h time.h sys/time.h unistd.h cassert ctime
    cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h device_functions.h cuda_profiler_api.h
    initializer_list new iostream iomanip fstream sstream string vector memory random stdexcept"""
_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs fdim floor
    fma fmax fmin fmod hypot ilogb lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint nextafter
    pow remainder rint round sin sinh sqrt tan tanh tgamma trunc"""
_NOT_PROMOTING = ("frexp", "ldexp", "modf", "nan", "remquo", "scalbn")
# As in C++, integers and mixed types are taken as doubles.
_PROMOTING = """template <class... Numbers>
auto {0}(Numbers... given) -> decltype({0}(static_cast<double>(given)...)) {{
    return {0}(static_cast<double>(given)...);
}}
"""
_MATH_CONSTANTS: dict[str, object] = {
    "M_E": math.e,
    "M_LOG2E": math.log2(math.e),
    "M_LOG10E": math.log10(math.e),
    "M_LN2": math.log(2),
    "M_LN10": math.log(10),
    "M_PI": math.pi,
    "M_PI_2": math.pi / 2,
    "M_PI_4": math.pi / 4,
    "M_1_PI": 1 / math.pi,
    "M_2_PI": 2 / math.pi,
    "M_2_SQRTPI": 2 / math.sqrt(math.pi),
    "M_SQRT2": math.sqrt(2),
    "M_SQRT1_2": math.sqrt(0.5),
    **dict.fromkeys(("INFINITY", "HUGE_VALF"), "__builtin_bit_cast(float, 0x7f800000)"),
    "HUGE_VAL": "((double)HUGE_VALF)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
}
# CUB's own cub.cuh also brings its device-wide algorithms, which only a host can call.
_CUB = {
    "block/block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_rank radix_sort reduce "
    "run_length_decode scan shuffle store",
    "thread/thread": "load operators reduce scan store",
    "warp/warp": "exchange load merge_sort reduce scan store",
    "util": "ptx type",
}
# nvcc gives every source these, with no include.
_PRELUDE = """#include <limits.h>
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long ulong;
"""
_PRELUDE_MACROS: dict[str, object] = {
    "RAND_MAX": 2**31 - 1,
    "EXIT_SUCCESS": 0,
    "EXIT_FAILURE": 1,
    "offsetof(type, member)": "((size_t)__INTADDR__(&((type *)0)->member))",
}
_ALGORITHM = """namespace std {
template <class T> constexpr const T &min(const T &a, const T &b) { return b < a ? b : a; }
template <class T> constexpr const T &max(const T &a, const T &b) { return a < b ? b : a; }
template <class T> constexpr const T &clamp(const T &x, const T &low, const T &high) { return min(max(x, low), high); }
template <class T> void swap(T &a, T &b) { T first = a; a = b; b = first; }
}"""


def stand_ins(source: str) -> dict[str, str]:
    """Each header's text, by its name."""
    # On a host int64_t is a long. libcu++ declares it as a long long, and two declarations must agree.
    integers = _integer_types("long long" if _USES_LIBCUDACXX.search(source) else "long")
    functions = [f"{name}{suffix}" for name in (*_MATH.split(), *_NOT_PROMOTING) for suffix in ("", "f")]
    headers = {
        **dict.fromkeys(_EMPTY.split(), "namespace std {}"),
        **{
            name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}"
            for name in _FROM_LIBCUDACXX.split("|")
        },
        "stdint.h": "".join(f"typedef {kind} {name};\n" for name, kind in integers.items()) + _macros(_stdint_macros()),
        "math.h": "".join(map(_PROMOTING.format, _MATH.split())),
        "float.h": _macros(_float_macros("FLT", np.float32, "f") | _float_macros("DBL", np.float64, "")),
        "limits.h": _macros(_limits_macros()),
        PRELUDE: _PRELUDE + _macros(_PRELUDE_MACROS | _MATH_CONSTANTS),
        "algorithm": _ALGORITHM,
        "cub/cub.cuh": "".join(
            f"#include <cub/{kind}_{one}.cuh>\n" for kind, own in _CUB.items() for one in own.split()
        ),
        "inttypes.h": "#include <stdint.h>",
        "cfloat": "#include <float.h>",
        "climits": "#include <limits.h>",
        "cstdint": _in_std("stdint.h", *integers),
        "cinttypes": "#include <cstdint>",
        "cmath": _in_std("math.h", *functions, "abs", "isfinite", "isinf", "isnan", "signbit"),
        "cstddef": _in_std("stddef.h", "size_t", "ptrdiff_t"),
        "cstdio": _in_std("stdio.h", "size_t", "printf"),
        "cstdlib": _in_std("stdlib.h", "size_t", "abs", "labs", "llabs", "malloc", "free"),
        "cstring": _in_std("string.h", "size_t", "memcpy", "memset"),
    }
    return {name: f"#pragma once\n{text}\n" for name, text in headers.items()}


def _macros(values: dict[str, object]) -> str:
    return "".join(f"#ifndef {name.partition('(')[0]}\n#define {name} {one}\n#endif\n" for name, one in values.items())


def _in_std(header: str, *names: str) -> str:
    return f"#include <{header}>\nnamespace std {{ {' '.join(f'using ::{name};' for name in names)} }}"


def _integer_types(widest: str) -> dict[str, str]:
    kinds = {f"{use}{bits}": kind for bits, kind in (_WIDTHS | {64: widest}).items() for use in ("", "_least", "_fast")}
    kinds |= {"ptr": widest, "max": widest}
    return {f"{u}int{name}_t": f"{'un' if u else ''}signed {kind}" for name, kind in kinds.items() for u in ("", "u")}


def _extremes(signed: str, unsigned: str, bits: int) -> dict[str, object]:
    suffix = "L" if bits == 64 else ""
    return {
        f"{signed}_MAX": f"{2 ** (bits - 1) - 1}{suffix}",
        f"{signed}_MIN": f"(-{signed}_MAX - 1)",
        f"{unsigned}_MAX": f"{2**bits - 1}{'U' if bits >= 32 else ''}{suffix}",
    }


def _stdint_macros() -> dict[str, object]:
    macros: dict[str, object] = {"SIZE_MAX": "UINT64_MAX"}
    for bits in (*_WIDTHS, 64):
        macros |= _extremes(f"INT{bits}", f"UINT{bits}", bits)
    return macros | {"INT32_C(x)": "x", "UINT32_C(x)": "x##U", "INT64_C(x)": "x##L", "UINT64_C(x)": "x##UL"}


def _limits_macros() -> dict[str, object]:
    macros: dict[str, object] = {"CHAR_BIT": 8, "CHAR_MIN": "SCHAR_MIN", "CHAR_MAX": "SCHAR_MAX"}
    for name, bits in (("SCHAR", 8), ("SHRT", 16), ("INT", 32), ("LONG", 64), ("LLONG", 64)):
        macros |= _extremes(name, "UCHAR" if bits == 8 else f"U{name}", bits)
    return macros


def _float_macros(prefix: str, dtype: type[np.floating], suffix: str) -> dict[str, object]:
    facts = np.finfo(dtype)
    values = {"MAX": facts.max, "MIN": facts.tiny, "TRUE_MIN": facts.smallest_subnormal, "EPSILON": facts.eps}
    counts = {"MANT_DIG": facts.nmant + 1, "DIG": facts.precision, "MAX_EXP": facts.maxexp, "MIN_EXP": facts.minexp + 1}
    texts = {name: f"{float(value)!r}{suffix}" for name, value in values.items()}
    texts |= {name: f"({count})" for name, count in counts.items()}
    return {"FLT_RADIX": 2, **{f"{prefix}_{name}": text for name, text in texts.items()}}
