"""Makes a user's kernel from a description whose source and data are files or arrays."""

import os
import re
import tokenize
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.core.custom.directives import always_defined
from tunefarm.core.custom.fields import FieldError, Fields, as_kind
from tunefarm.core.custom.spec import ARGUMENT_KEYS, KEYS, LANGUAGES, custom_from_spec, with_sizes
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_bytes
from tunefarm.core.workload import Argument, Array
from tunefarm.formats.jobs.sources import read_source, with_headers
from tunefarm.formats.text import any_case, in_case_of

_CHUNK_BYTES = 16 << 20
MAX_DATA_BYTES = 1 << 30


def build_job(data: object, folder: Path, sizes: Mapping[str, int], **extra: object) -> CustomKernel:
    """Builds a user's kernel, with paths relative to `folder`. A source with a line break or a brace is text."""
    fields = Fields(data, "", KEYS)
    spec = {key: fields.get(key) for key in KEYS if key in fields} | {name: one for name, one in extra.items() if one}
    spec |= _source(fields, folder)
    own_sizes = {name: as_kind(size, int) for name, size in fields.get("sizes", dict, default={}).items()}
    spec["sizes"] = with_sizes(own_sizes, in_case_of(own_sizes, sizes))
    if "threads" in spec:
        spec["threads"] = as_kind(spec["threads"], int)
    read = [_argument(one, number, folder) for number, one in enumerate(fields.each("arguments"), 1)]
    described, chunks = custom_from_spec({**spec, "arguments": [own for own, _ in read]}), dict[str, bytes]()
    for number, (argument, (own, arrays)) in enumerate(zip(described.arguments, read, strict=True), 1):
        for key, array in arrays.items():
            content = _bytes(
                array, argument, f"arguments[{number}].{key}", MAX_DATA_BYTES - sum(map(len, chunks.values()))
            )
            parts = [content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES)]
            own[key] = list(map(digest_bytes, parts))
            chunks.update(zip(own[key], parts, strict=True))
    workload = replace(custom_from_spec({**spec, "arguments": [own for own, _ in read]}), chunks=chunks)
    _ = workload.default  # Raises now if there is none.
    macros = {*workload.constants, *workload.spec["parameters"]}
    for name in dict.fromkeys(one for one in always_defined(workload.spec["source"]) if one in macros):
        message = f"the source's own #define {name} overrides the job's value; put it between #ifndef {name} and #endif"
        warnings.warn(message, stacklevel=3)
    return workload


def _source(fields: Fields, folder: Path) -> dict[str, Any]:
    given, flags = fields.get("source"), [flag.strip() for flag in fields.each("flags", str, default=[])]
    if not isinstance(given, str | os.PathLike):
        raise fields.error("source", "give a file's name")
    language, beside = fields.get("language", str, default=None), folder
    if isinstance(given, str) and {"\n", "{"} & set(given):
        text, language = given, language or _language_of(given)
    else:
        path = any_case(folder / (given.strip() if isinstance(given, str) else given))
        text, beside = fields.within("source", read_source, path), path.parent
        if not (language := language or LANGUAGES.get(path.suffix.lower())):
            raise fields.error(
                "source", f"its name must end in {', '.join(LANGUAGES)}; OpenCL and Fortran are not taken"
            )
    searched, name = [folder / flag[2:].strip() for flag in flags if flag.startswith("-I")], fields.get("kernel", str)
    source = with_headers(text, name.partition("<")[0].strip(), beside, searched)
    return {"source": source, "language": language, "flags": [flag for flag in flags if not flag.startswith("-I")]}


def _language_of(text: str) -> str:
    if "__global__" in text:
        return "cuda"
    return "c++" if re.search(r'(?m)^[ \t]*(extern "C"|template *<)', text) and "__cplusplus" not in text else "c"


def _argument(data: object, number: int, folder: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """Reads one argument and its arrays. An array or a numpy scalar gives its own dtype and shape."""
    fields = Fields(data, f"arguments[{number}]", ARGUMENT_KEYS)
    spec, arrays = {key: fields.get(key) for key in ARGUMENT_KEYS if key in fields}, {}
    for key in ("data", "expected"):
        if key in fields:
            arrays[key] = fields.within(key, lambda given: _array(given, folder), spec.pop(key))
            spec = {"dtype": arrays[key].dtype.name, "shape": list(arrays[key].shape), **spec}
    if isinstance(value := spec.get("value"), np.generic):
        spec = {"dtype": value.dtype.name, **spec, "value": value.item()}
    if isinstance(dtype := spec.get("dtype"), type | np.dtype):
        spec["dtype"] = np.dtype(dtype).name
    return spec, arrays


def _array(given: object, folder: Path) -> Array:
    if isinstance(given, np.ndarray):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError("give a .npy file's name, or a numpy array")
    try:
        return np.lib.format.open_memmap(any_case(folder / given), "r")
    except OSError as error:
        raise InputError(f"cannot read {folder / given} ({error.strerror}); check the path") from None
    except (ValueError, EOFError, SyntaxError, OverflowError, TypeError, tokenize.TokenError):
        raise InputError(f"{folder / given} is not a whole .npy file of numbers; save it with numpy.save") from None


def _bytes(array: Array, argument: Argument, where: str, room_bytes: int) -> bytes:
    """Converts an argument's data. A flat array may stand for any shape of its size, and the other way round."""
    count = argument.size_bytes // argument.item_bytes
    if array.size != count or (min(array.ndim, len(argument.shape)) > 1 and array.shape != argument.shape):
        raise FieldError(f"{where}: it has the shape {list(array.shape)}, and {argument.name} {list(argument.shape)}")
    if argument.size_bytes > room_bytes:
        raise FieldError(f"{where}: a job may have {MAX_DATA_BYTES >> 30} GiB of data; leave some to be random")
    if array.dtype.kind not in "fiub":
        raise FieldError(f"{where}: it holds {array.dtype}; give real numbers")
    with np.errstate(all="ignore"):
        converted = array.astype(argument.dtype)
    if not (
        np.array_equal(np.isinf(converted), np.isinf(array))
        if "float" in argument.dtype
        else np.array_equal(converted, array)
    ):
        raise FieldError(f"{where}: its values do not fit {argument.dtype}")
    return converted.tobytes()


def custom_kernel(
    kernel: str,
    source: str | os.PathLike[str],
    *,
    parameters: Mapping[str, Any],
    arguments: Sequence[Mapping[str, Any]],
    **more: Any,
) -> CustomKernel:
    """Describes your own kernel, with a job file's keys. `source` is a path or text; data may be numpy arrays."""
    data = {"kernel": kernel, "source": source, "parameters": parameters, "arguments": arguments, **more}
    return build_job(data, Path(), {})
