"""Checks the description of a user's kernel, from a job file or from a caller, and brings it to one spelling."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tunefarm.core.custom.expressions import MAX_ITEMS, Expression, expression
from tunefarm.core.custom.fields import FieldError, Fields
from tunefarm.core.custom.workload import CUSTOM, MAX_ALIGNMENT, USUAL_ALIGNMENT, Contents, CustomKernel
from tunefarm.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INTEGERS, DType, dtype_named
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.keys import spelt_number
from tunefarm.core.schedule import Value
from tunefarm.core.sizes import positive_int
from tunefarm.core.workload import Argument

KEYS = (
    *("kernel", "source", "language", "flags", "defines", "sizes", "parameters", "restrictions", "launch"),
    *("arguments", "rtol", "atol", "threads", "flops", "alignment"),
)
ARGUMENT_KEYS = ("name", "dtype", "shape", "role", "value", "fill", "data", "expected", "memory", "compare")
LANGUAGES = {".cu": "cuda", ".c": "c", **dict.fromkeys((".cpp", ".cc", ".cxx"), "c++")}
DTYPES = (FLOAT16, FLOAT32, FLOAT64, *INTEGERS)
MAX_SOURCE = 1 << 20
_MAX_NAMES = 128
_MAX_AXES = 32
_ALIGNMENTS = [1 << power for power in range(MAX_ALIGNMENT.bit_length())]
_NOT_FINITE = re.compile(r"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_MAX_VALUES = 1 << 18
_MAX_RESTRICTED = 16_000
_NAME = re.compile(r"(?!tunefarm_)[A-Za-z_]\w{0,99}", re.ASCII)
_KERNEL = re.compile(r"[A-Za-z_][\w:]{0,99}\s*(<[\w:<>,*+\-() ]{0,200}>)?", re.ASCII)
_WORD = re.compile(r"(?!.*(/\*|//))[ !-\[\]-~]{0,200}")
_EITHER = r"-[DU][A-Za-z_]\w*(=[\w.+-]*)?|--?std=(c|gnu)(\+\+)?\d[\dxa-z]|-w|"
_FLAGS = {
    "cuda": _EITHER + r"-O[0-3]|--?(use_fast_math|restrict|extra-device-vectorization|lineinfo|maxrregcount=\d{1,3}"
    r"|(ftz|fmad|prec-div|prec-sqrt)=(true|false))|(-Xptxas|--ptxas-options)=(-O[0-3]|-v|-dlcm=c[agsv])",
    "c": _EITHER + r"-O([0-3s]|fast)|-W(all|extra)|-m(arch|tune|cpu)=(?!native)[\w.+-]+|-mprefer-vector-width=\d+"
    r"|-m(no-)?(sse|avx|fma|f16c|bmi)[\w.]*|-fopenmp(-simd)?|-ffp-contract=(on|off|fast)|-f(no-)?(fast-math|unroll-loops"
    r"|tree-vectorize|vectorize|math-errno|trapping-math|signed-zeros|associative-math|finite-math-only|strict-aliasing"
    r"|unsafe-math-optimizations|reciprocal-math|rounding-math|signaling-nans|cx-limited-range|approx-func"
    r"|honor-(nans|infinities))|-fexcess-precision=(fast|standard)",
}


def custom_from_spec(data: Mapping[str, Any]) -> CustomKernel:
    fields = Fields(data, "", (*KEYS, "operator", "file", "launch_macros"))
    language, source = fields.word("language", ("cuda", "c", "c++")), fields.get("source", str)
    if not _KERNEL.fullmatch(kernel := fields.get("kernel", str).strip()):
        raise fields.error("kernel", f"{kernel[:80]!r} is not a function's name, such as scale or scale<float>")
    if len(source) > MAX_SOURCE or "\0" in source or not source.strip():
        raise fields.error("source", f"it must be text of at most {MAX_SOURCE >> 20} MiB, with its headers")
    sizes = _named(fields, "sizes", _size)
    defines, parameters = _named(fields, "defines", _value), _named(fields, "parameters", _values)
    if not parameters or sum(map(len, parameters.values())) > _MAX_VALUES:
        raise fields.error("parameters", f"give 1 to {_MAX_VALUES:,} values in all, as in block = [64, 128]")
    if twice := [
        name for name in (*defines, *parameters) if sum(name in one for one in (sizes, defines, parameters)) > 1
    ]:
        raise FieldError(f"{twice[0]} is in more than one of sizes, defines and parameters; keep one", twice[0])
    constants = {**defines, **sizes}
    names = frozenset([*constants, *parameters])
    restrictions = [one.strip() for one in fields.each("restrictions", str, default=[])]
    if sum(map(len, restrictions)) > _MAX_RESTRICTED:
        raise fields.error("restrictions", f"they have more than {_MAX_RESTRICTED:,} characters; simplify them")
    restrictions = [_expression(fields, "restrictions", one, names) for one in restrictions]
    if len(fields.each("arguments")) > _MAX_NAMES:
        raise fields.error("arguments", f"give at most {_MAX_NAMES}")
    arguments = [_argument(one, number, constants, language) for number, one in enumerate(fields.each("arguments"), 1)]
    _check_arguments(fields, [argument for _, argument, _ in arguments])
    if clashes := [argument.name for _, argument, _ in arguments if argument.name in parameters]:
        raise FieldError(f"{clashes[0]} is both a parameter and an argument; rename one", clashes[0])
    flops = fields.get("flops", str, int, default=0)
    fields.within("flops", lambda text: expression(text, frozenset(constants)).whole(constants, 0), str(flops))
    threads = fields.within("threads", lambda count: positive_int("it", count), fields.get("threads", default=1))
    optional = {
        "file": "".join(filter(str.isprintable, fields.get("file", str, default="")[:200])),
        "flags": _flags(fields, language),
        "defines": defines,
        "sizes": sizes,
        "restrictions": restrictions,
        "launch": _launch(fields, names, language),
        "launch_macros": fields.get("launch_macros", bool, default=False),
        "threads": threads if threads > 1 else None,
        "flops": flops and str(flops),
        "alignment": _alignment(fields),
    }
    spec = {"operator": CUSTOM, "kernel": kernel, "language": language, "source": source, "parameters": parameters}
    spec |= {name: value for name, value in optional.items() if value}
    spec |= {name: _tolerance(fields, name) for name in ("rtol", "atol") if name in fields}
    specs, listed, contents = zip(*arguments, strict=True)
    return CustomKernel({**spec, "arguments": list(specs)}, listed, contents)


def _named(fields: Fields, key: str, read: Any) -> dict[str, Any]:
    table = fields.get(key, dict, default={})
    if len(table) > _MAX_NAMES:
        raise fields.error(key, f"give at most {_MAX_NAMES}")
    for name in table:
        if name in ("restrictions", "rtol", "atol", "flops"):
            raise fields.error(key, f"{name} belongs at the top of the file, above every [table]; move it", name)
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise fields.error(
                key, f"{str(name)[:40]!r} cannot be a macro's name; use letters, digits and _", str(name)
            )
    return {name: Fields({}, key, [name]).within(name, read, value) for name, value in table.items()}


def _size(value: Any) -> int:
    size = _value(value)
    if isinstance(size, str | bool) or size != int(size):
        raise InputError(f"it is {size!r}; give a whole number, or put it among the defines")
    return int(size)


def _value(value: Any) -> Value:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and _WORD.fullmatch(value):
        return value
    if (isinstance(value, int) and abs(value) < 2**63) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(
        f"{repr(value)[:40]} is not a value; give a number, true or false, or one short line of plain text"
    )


def _values(given: Any) -> list[Value]:
    """A list, or an expression that gives one, such as `range(32, 257, 32)`."""
    given = given.tolist() if isinstance(given, np.ndarray) and given.size <= MAX_ITEMS else given
    given = Expression(given, (), lists=True)({}) if isinstance(given, str) else given
    listed = given if isinstance(given, list | tuple | range | np.ndarray) else [given]
    if not 0 < len(listed) <= MAX_ITEMS:
        raise InputError(f"give it 1 to {MAX_ITEMS:,} values")
    values = list(map(_value, listed))
    if len({(isinstance(one, str), isinstance(one, bool)) for one in values}) > 1:
        raise InputError("its values must be all numbers, all words, or all true and false")
    return list(dict.fromkeys(values))


def _expression(fields: Fields, key: str, given: object, names: frozenset[str]) -> str:
    return fields.within(key, lambda text: expression(text, names).text, str(given))


def _flags(fields: Fields, language: str) -> list[str]:
    flags: list[str] = []
    for flag in fields.each("flags", str, default=[]):
        flags.append(f"{flags.pop()} {flag}" if flags[-1:] == ["-Xptxas"] else flag)
    if len(flags) > _MAX_NAMES:
        raise fields.error("flags", f"give at most {_MAX_NAMES}")
    return [_flag(fields, flag, language) for flag in flags]


def _flag(fields: Fields, flag: str, language: str) -> str:
    flag = re.sub(r"^(-Xptxas|--?maxrregcount) +", r"\1=", flag.strip())
    if not re.fullmatch(_FLAGS[language.removesuffix("++")], flag, re.ASCII):
        cause = (
            "the target's own is chosen for you"
            if re.search("native|-arch|gencode", flag)
            else "see docs/own-kernels.md"
        )
        raise fields.error("flags", f"{flag[:60]!r} is not on the safe list; leave it out ({cause})", flag)
    return flag


def _tolerance(fields: Fields, name: str) -> float:
    if not 0 <= (value := fields.get(name, float, int)) < 1e30:
        raise fields.error(name, "give a number of 0 or more")
    return float(value)


def _alignment(fields: Fields) -> int | None:
    if (size_bytes := fields.get("alignment", int, default=USUAL_ALIGNMENT)) not in _ALIGNMENTS:
        raise fields.error("alignment", f"give a power of two, of at most {MAX_ALIGNMENT} bytes")
    return size_bytes if size_bytes > USUAL_ALIGNMENT else None


def _launch(fields: Fields, names: frozenset[str], language: str) -> dict[str, Any]:
    if language != "cuda":
        if "launch" in fields:
            raise fields.error("launch", "it is for CUDA; leave it out")
        return {}
    launch, spec = Fields(fields.get("launch"), "launch", ("grid", "block", "shared_bytes")), dict[str, Any]()
    for key in ("grid", "block"):
        if not 0 < len(sizes := launch.each(key, str, int)) <= 3:
            raise launch.error(key, "give one to three sizes")
        spec[key] = [*(_expression(launch, key, one, names) for one in sizes), "1", "1"][:3]
    return {
        **spec,
        "shared_bytes": _expression(launch, "shared_bytes", launch.get("shared_bytes", str, int, default=0), names),
    }


def _argument(
    data: object, number: int, constants: Mapping[str, Value], language: str
) -> tuple[dict[str, Any], Argument, Contents]:
    fields, names = Fields(data, f"arguments[{number}]", ARGUMENT_KEYS), frozenset(constants)
    if not _NAME.fullmatch(name := fields.get("name", str)):
        raise fields.error("name", f"{name[:40]!r} cannot be an argument's name; choose another", name)
    usual = {"float": FLOAT32, "double": FLOAT64, "half": FLOAT16, "int": INT32}
    dtype = dtype_named(usual.get(word := fields.word("dtype", (*DTYPES, *usual)), word))
    role, spec = fields.word("role", ("in", "out", "inout"), "in"), {"name": name, "dtype": str(dtype)}
    if "value" in fields:
        others = [key for key in (*ARGUMENT_KEYS[5:], "shape") if key in fields] + ([] if role == "in" else ["role"])
        if others:
            raise fields.error(others[0], "a scalar has only a name, a dtype and a value")
        given = fields.get("value", str, int, float, bool)
        value = fields.within("value", lambda one: _fitting(_number(one, constants), dtype), given)
        return {**spec, "value": spelt_number(value)}, Argument(name, dtype, (), value=value), Contents()
    if len(sizes := fields.each("shape", str, int)) > _MAX_AXES:
        raise fields.error("shape", f"give at most {_MAX_AXES} sizes")
    shape = tuple(
        fields.within("shape", lambda text: expression(text, names).whole(constants), str(one)) for one in sizes
    )
    if math.prod(shape) > 2**48:
        raise fields.error("shape", "it is larger than any device's memory")
    fill = fields.get("fill", int, float, str, default=None)
    fill = None if fill is None else fields.within("fill", lambda one: _fitting(_number(one, constants), dtype), fill)
    compare = fields.word("compare", ("each", "sum"), "each")
    contents = Contents(fill, _digests(fields, "data"), _digests(fields, "expected"), compare)
    memory = fields.word("memory", ("global", "constant", "both"), "global")
    for wrong, key, cause in (
        (fill is not None and contents.data, "fill", "give either it or data"),
        (
            role == "out" and (fill or contents.data),
            "role",
            "an out starts as NaN, or with fill = 0 as zeros; use inout",
        ),
        (
            role == "in" and (contents.expected or compare == "sum"),
            "expected" if contents.expected else "compare",
            "it is for what the kernel writes; give a role of out or inout",
        ),
        (memory != "global" and (role != "in" or language != "cuda"), "memory", "constant memory is for CUDA's inputs"),
    ):
        if wrong:
            raise fields.error(key, cause)
    spec |= {"shape": list(shape), "role": role, "memory": memory, **vars(contents), "fill": spelt_number(fill)}
    placing = {"zeroed": role == "out" and fill == 0, "symbol": memory != "global", "passed": memory != "constant"}
    given = {
        key: value
        for key, value in spec.items()
        if value not in (None, [], "global", "each") or key in ("name", "shape")
    }
    return given, Argument(name, dtype, shape, role, **placing), contents  # type: ignore[arg-type]


def _digests(fields: Fields, key: str) -> list[str]:
    if not all(re.fullmatch("[0-9a-f]{64}", one) for one in fields.each(key, str, default=[])):
        raise fields.error(key, "give the digests of its chunks")
    return fields.each(key, str, default=[])


def _number(given: Any, constants: Mapping[str, Value]) -> Any:
    if not isinstance(given, str):
        return given
    if _NOT_FINITE.fullmatch(text := given.strip()) and text.lstrip("+-") not in constants:
        return float(text)
    return expression(text, frozenset(constants))(constants)


def _fitting(value: Any, dtype: DType) -> int | float:
    if dtype.is_float and isinstance(value, int | float):
        with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
            if np.isfinite(np.array(float(value), dtype)) == math.isfinite(value):
                return float(value)
    elif isinstance(value, int | float) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value):
        return int(value)
    raise InputError(f"{repr(value)[:40]} does not fit {dtype}")


def _check_arguments(fields: Fields, arguments: list[Argument]) -> None:
    names = [one.name for one in arguments]
    if len(set(names)) < len(names):
        raise fields.error("arguments", "give each a name of its own")
    if all(one.role == "in" for one in arguments):
        raise fields.error("arguments", "none is written, so nothing could be checked; give one a role of out or inout")


def with_sizes(data: Mapping[str, int], given: Mapping[str, int]) -> dict[str, int]:
    for name in given.keys() - data.keys():
        raise InputError(
            f"there is no size {name!r}; {suggestion(name, data) or 'it has ' + (', '.join(data) or 'none')}"
        )
    return {**data, **given}
