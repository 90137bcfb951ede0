"""Turns T1's arguments and references into a job's. What Kernel Tuner does not read is read as KTT reads it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.core.custom.expressions import Expression
from tunefarm.core.custom.fields import FieldError, Fields
from tunefarm.core.errors import InputError
from tunefarm.core.workload import Array
from tunefarm.formats.jobs.building import MAX_DATA_BYTES
from tunefarm.formats.jobs.generators import generate
from tunefarm.formats.text import any_case

_FILL_KEYS = ("FillType", "FillValue", "DataSource", "RandomSeed")
_ARGUMENT_KEYS = ("Name", "Type", "TypeSize", "MemoryType", "AccessType", "Size", "MemType", "Output", *_FILL_KEYS)
_REFERENCE_KEYS = ("TargetName", "ValidationMethod", "ValidationThreshold", *_FILL_KEYS)
_ROLES = {"ReadOnly": "in", "WriteOnly": "inout", "ReadWrite": "inout"}
_FLOATS = {"half": "float16", "float": "float32", "double": "float64"}
# Each type has a dtype, and the number of those in one element.
_TYPES = {
    **{name: (name, 1) for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))},
    **{name: (dtype, 1) for name, dtype in _FLOATS.items()},
    **{f"{name}{width}": (dtype, width) for name, dtype in _FLOATS.items() for width in (2, 4, 8, 16)},
    **{dtype: (dtype, 1) for dtype in ("float32", "float64")},
    "int": ("int32", 1),
    "bool": ("uint8", 1),
    "custom": ("uint8", 0),
}
_REFUSED_FILLS = {
    "Script": "a Script is not run, since a job is data",
    "BinaryHDF": "BinaryHDF is not read",
    "Random": "another tuner's Random values cannot be made again",
}
_METHODS = ("AbsoluteDifference", "SideBySideComparison", "SideBySideRelativeComparison")
_RELATIVE_FLOOR = 1e-4
"""KTT's relative comparison passes any difference up to this."""


@dataclass(frozen=True)
class _Type:
    name: str
    dtype: str
    width: int


class Arguments:
    def __init__(self, kernel: Fields, names: Mapping[str, Any], folder: Path) -> None:
        """`names` are what sizes and generators may read."""
        self._names, self._folder, self._room_bytes = names, folder, MAX_DATA_BYTES
        self._for_kernel_tuner = "ProblemSize" in kernel
        self._types: dict[str, _Type] = {}
        self.described = [self._argument(one, number) for number, one in enumerate(kernel.each("Arguments"), 1)]
        references = enumerate(kernel.each("ReferenceArguments", default=[]), 1)
        self.tolerances = _strictest([self._expect(one, number) for number, one in references])

    def _argument(self, data: object, number: int) -> dict[str, Any]:
        fields = Fields(data, f"Arguments[{number}]", _ARGUMENT_KEYS, open_ended=True)
        name, kind = fields.get("Name", str, default=f"argument{number}").strip(), _type(fields)
        place = fields.word("MemoryType", ("Scalar", "Vector", "Symbol", "Local"))
        copied = fields.word("MemType", ("Global", "Constant"), "Global") == "Constant"
        if place == "Local":
            raise fields.error("MemoryType", "Local is for OpenCL; in CUDA, give its bytes as SharedMemory", place)
        if place == "Scalar":
            if kind.width > 1 or copied:
                cause = f"a Scalar cannot be {'in constant memory' if copied else 'a ' + kind.name}"
                raise fields.error("MemoryType", f"{cause}; make it a {'Symbol' if copied else 'Vector'} of Size 1")
            if (fill := _fill_type(fields, "Constant")) not in ("Constant", "Random"):
                raise fields.error("FillType", f"a Scalar has no {fill}; give it a FillValue", fill)
            return {"name": name, "dtype": kind.dtype, "value": fields.get("FillValue", int, float, bool)}
        memory, self._types[name] = "constant" if place == "Symbol" else "both" if copied else "global", kind
        role = _ROLES[fields.word("AccessType", _ROLES, "ReadWrite" if memory == "global" else "ReadOnly")]
        role = "inout" if fields.get("Output", int, bool, default=0) else role
        fill = _fill_type(fields, "Constant" if "FillValue" in fields else "Random")
        if fill == "BinaryRaw" and "Size" not in fields:
            count = self._raw(fields, kind).size
        else:
            size = fields.get("Size", str, int, default=1) if place == "Symbol" else fields.get("Size", str, int)
            count = kind.width * fields.within("Size", self._whole, str(size))
        argument = {"name": name, "dtype": kind.dtype, "shape": [count], "memory": memory, "role": role}
        if fill == "Constant":
            return argument | {"fill": _constant(fields, kind)}
        data = self._random(fields, kind, count, number) if fill == "Random" else self._data(fields, fill, kind, count)
        return argument if data is None else argument | {"data": data}

    def _expect(self, data: object, number: int) -> dict[str, float]:
        """Gives an argument its expected data, and returns the tolerances for it."""
        fields = Fields(data, f"ReferenceArguments[{number}]", _REFERENCE_KEYS, open_ended=True)
        name = fields.get("TargetName", str).strip()
        name = name if name in self._types else fields.word("TargetName", self._types)
        argument, kind = next(one for one in self.described if one["name"] == name), self._types[name]
        if "expected" in argument:
            raise fields.error("TargetName", f"{name} has a reference already; keep one")
        if (fill := _fill_type(fields, "Constant")) == "Constant":
            value = _constant(fields, kind)
            self._spend(fields, kind, *argument["shape"])
            argument["expected"] = np.broadcast_to(value, argument["shape"])
        else:
            argument["expected"] = self._data(fields, fill, kind, *argument["shape"])
        return _tolerances(fields)

    def _whole(self, text: str) -> int:
        return Expression(text, self._names, True).whole(self._names)

    def _data(self, fields: Fields, fill: str, kind: _Type, count: int) -> Array:
        if fill in _REFUSED_FILLS:
            step = "save the values as BinaryRaw, or give a Generator"
            raise fields.error("FillType", f"{_REFUSED_FILLS[fill]}; {step}", fill)
        self._spend(fields, kind, count)
        if fill == "BinaryRaw":
            return self._raw(fields, kind)
        if kind.width > 1:
            raise fields.error("FillType", f"a Generator gives one number, and no {kind.name}; use BinaryRaw", fill)
        dtype, text = "int64" if kind.name == "bool" else kind.dtype, str(fields.get("DataSource", str, int, float))
        values = fields.within("DataSource", lambda one: generate(one, count, dtype, self._names), text)
        return values != 0 if kind.name == "bool" else values

    def _raw(self, fields: Fields, kind: _Type) -> Array:
        def read(name: str) -> Array:
            try:
                return np.memmap(any_case(self._folder / name), kind.dtype, "r")
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {self._folder / name} as {kind.name} ({error})") from None

        return fields.within("DataSource", read, fields.get("DataSource", str).strip())

    def _random(self, fields: Fields, kind: _Type, count: int, number: int) -> Array | None:
        """KTT draws from 0 up to `FillValue`, which Kernel Tuner ignores. With None, the agent draws the values."""
        is_float = kind.dtype.startswith("float")
        if kind.name == "custom":
            raise fields.error("FillType", "random bytes are no values of a custom type; use BinaryRaw")
        end = 2 if kind.name == "bool" else fields.get("FillValue", int, float, default=0)
        if not end or (is_float and self._for_kernel_tuner):
            return None
        if not abs(end) <= float(np.finfo(kind.dtype).max if is_float else np.iinfo(kind.dtype).max + 1):
            raise fields.error("FillValue", f"{end!s:.40} does not fit {kind.name}")
        self._spend(fields, kind, count)
        # Unlike a Generator of numpy's, RandomState gives the same values in every version.
        values = np.random.RandomState(fields.get("RandomSeed", int, default=number) % 2**32).random_sample(count)
        values *= end
        return values if is_float else np.floor(values, out=values)

    def _spend(self, fields: Fields, kind: _Type, count: int) -> None:
        """Refuses too much data before any is made."""
        self._room_bytes -= count * np.dtype(kind.dtype).itemsize
        if self._room_bytes < 0:
            step = "make some arrays Constant, or Random with no FillValue, and leave out their references"
            raise fields.error("FillType", f"a job may have {MAX_DATA_BYTES >> 30} GiB of data; {step}")


def _type(fields: Fields) -> _Type:
    name, size_bytes = fields.word("Type", _TYPES), fields.get("TypeSize", int, default=0)
    if name == "float16" and size_bytes != 64:
        if size_bytes != 2:
            raise fields.error("Type", "in T1, float16 is 16 floats; write half, or give a TypeSize of 64", name)
        name = "half"
    dtype, width = _TYPES[name]
    if not width:
        if not 0 < size_bytes < 1 << 20:
            raise fields.error("Type", "a custom type needs its bytes; give a TypeSize", name)
        return _Type(name, dtype, size_bytes)
    if size_bytes not in (0, own_bytes := width * np.dtype(dtype).itemsize):
        raise fields.error("TypeSize", f"it is {size_bytes}, but a {name} has {own_bytes} bytes; correct one")
    return _Type(name, dtype, width)


def _fill_type(fields: Fields, default: str) -> str:
    if "FillType" not in fields and "DataSource" in fields:
        raise fields.error("DataSource", "it needs a FillType; add Generator or BinaryRaw")
    return fields.word("FillType", ("Constant", "Generator", "BinaryRaw", *_REFUSED_FILLS), default)


def _constant(fields: Fields, kind: _Type) -> int | float:
    value = fields.get("FillValue", int, float, bool)
    if kind.name == "custom" and value:
        raise fields.error("FillValue", "a custom type can be filled only with 0; use BinaryRaw")
    return int(bool(value)) if kind.name == "bool" or isinstance(value, bool) else value


def _tolerances(fields: Fields) -> dict[str, float]:
    method = fields.word("ValidationMethod", _METHODS) if "ValidationMethod" in fields else None
    if "ValidationThreshold" not in fields:
        return {}
    if not 0 <= (threshold := fields.get("ValidationThreshold", int, float)) < 1e30:
        raise fields.error("ValidationThreshold", "give a number of 0 or more")
    if method == "SideBySideRelativeComparison":
        return {"rtol": threshold, "atol": _RELATIVE_FLOOR}
    if method == "AbsoluteDifference":
        warnings.warn(f"{method} bounds the sum of all differences, but here each may be {threshold}", stacklevel=2)
    return {"atol": threshold, "rtol": 0} if method else {"atol": threshold}


def _strictest(stated: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """A job has one pair of tolerances for all of its outputs."""
    stated = [one for one in stated if one]
    if len({bool(one.get("rtol")) for one in stated}) > 1:
        cause = "one is compared by relative difference and another is not, and a job has one tolerance"
        raise FieldError(f"ReferenceArguments: {cause}; give all one ValidationMethod")
    least = {name: min(one[name] for one in stated if name in one) for name in {key for one in stated for key in one}}
    if any(one != least for one in stated):
        warnings.warn("a job has one tolerance, so the smallest ValidationThreshold holds for all", stacklevel=2)
    return least
