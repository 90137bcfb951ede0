"""Turns a T1 file into a job's description. Where T1 leaves room, it is read as Kernel Tuner reads it."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.core.custom.expressions import Expression
from tunefarm.core.custom.fields import Fields
from tunefarm.core.custom.spec import with_sizes
from tunefarm.core.errors import InputError
from tunefarm.formats.text import any_case, in_case_of

_KERNEL_KEYS = (
    *("Language", "CompilerOptions", "KernelName", "KernelFile", "GlobalSizeType", "LocalSize", "GlobalSize"),
    *("GridDivX", "GridDivY", "GridDivZ", "ProblemSize", "SharedMemory", "Arguments", "ReferenceArguments"),
)
_ARGUMENT_KEYS = (
    "Name",
    "Type",
    "MemoryType",
    "AccessType",
    "FillType",
    "Size",
    "FillValue",
    "MemType",
    "Output",
    "DataSource",
)
_ROLES = {"ReadOnly": "in", "WriteOnly": "inout", "ReadWrite": "inout"}


def describe_t1(document: object, folder: Path, given_sizes: Mapping[str, int]) -> dict[str, Any]:
    top = Fields(document, "", ("ConfigurationSpace", "KernelSpecification"), open_ended=True)
    space = Fields(top.get("ConfigurationSpace"), "ConfigurationSpace", ("TuningParameters", "Conditions"), True)
    kernel = Fields(top.get("KernelSpecification"), "KernelSpecification", _KERNEL_KEYS, True)
    parameters = dict(_parameter(one, number) for number, one in enumerate(space.each("TuningParameters"), 1))
    if len(parameters) < len(space.each("TuningParameters")):
        raise space.error("TuningParameters", "two have the same name; keep one")
    conditions = (Fields(one, "Conditions", ("Expression",), True) for one in space.each("Conditions", default=[]))
    problem = dict(
        zip((f"problem_size_{axis}" for axis in "xyz"), kernel.each("ProblemSize", int, default=[]), strict=False)
    )
    sizes = with_sizes(problem, in_case_of(problem, given_sizes))
    if (language := kernel.get("Language", str).lower()) not in ("cuda", "c", "c++"):
        raise kernel.error("Language", f"{language[:20]} is not supported; tunefarm takes CUDA, C and C++")
    file = kernel.get("KernelFile", str)
    source = next(
        (path for one in (folder, folder.absolute().parent) if (path := any_case(one / file)).is_file()), folder / file
    )
    names = {**parameters, "ProblemSize": list(sizes.values())}
    described = {
        "kernel": kernel.get("KernelName", str),
        "source": source.absolute(),
        "language": "cuda" if language == "cuda" else "c++",  # Kernel Tuner's C sources say extern "C".
        "flags": kernel.each("CompilerOptions", str, default=[]),
        "defines": {"kernel_tuner": 1},
        "sizes": sizes,
        "parameters": parameters,
        "restrictions": [one.get("Expression", str) for one in conditions],
        "arguments": [_argument(one, number, names, folder) for number, one in enumerate(kernel.each("Arguments"), 1)],
    }
    if language == "c" and source.suffix == ".c" and source.is_file() and b'extern "C"' not in source.read_bytes():
        described["language"] = "c"
    replaced = {old for name, old in problem.items() if old != sizes[name]}
    for one in described["arguments"]:
        if one.get("value") in replaced:
            warnings.warn(
                f"{one['name']} stays {one['value']}; if it is the size, change its FillValue too", stacklevel=3
            )
    for reference in kernel.each("ReferenceArguments", default=[]):
        _expect(described, reference, folder)
    return described | ({"launch": _launch(kernel, parameters, list(sizes))} if language == "cuda" else {})


def _parameter(data: object, number: int) -> tuple[str, list[Any]]:
    fields = Fields(data, f"TuningParameters[{number}]", ("Name", "Values", "Default"), open_ended=True)
    values = fields.get("Values", str, list)
    values = (
        fields.within("Values", lambda text: Expression(text, (), True)({}), values)
        if isinstance(values, str)
        else values
    )
    values, default = values if isinstance(values, list) else [values], fields.get("Default", default=None)
    first = [one for one in values if one == default or str(one) == default][:1]
    return fields.get("Name", str), [*first, *values]


def _launch(kernel: Fields, parameters: Mapping[str, object], problem: list[str]) -> dict[str, Any]:
    def along_axes(key: str) -> list[str]:
        sizes = Fields(kernel.get(key), key, ("X", "Y", "Z"), open_ended=True)
        return [str(sizes.get(axis, str, int, default=1)) for axis in "XYZ"]

    block = along_axes("LocalSize")
    if problem:
        grid = []
        for axis, size in zip("xyz", problem, strict=False):
            usual = [name for name in [f"block_size_{axis}"] if name in parameters] or ["1"]
            divisors = kernel.each(f"GridDiv{axis.upper()}", str, int, default=[]) or usual
            grid.append(f"ceil_div({size}, {' * '.join(f'({one})' for one in divisors)})")
    elif kernel.get("GlobalSizeType", str, default="CUDA").lower() == "opencl":
        grid = [f"ceil_div({threads}, {size})" for threads, size in zip(along_axes("GlobalSize"), block, strict=True)]
    else:
        grid = along_axes("GlobalSize")
    return {"grid": grid, "block": block, "shared_bytes": kernel.get("SharedMemory", int, str, default=0)}


def _argument(data: object, number: int, names: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    fields = Fields(data, f"Arguments[{number}]", _ARGUMENT_KEYS, open_ended=True)
    argument = {"name": fields.get("Name", str, default=f"argument{number}"), "dtype": fields.get("Type", str)}
    if fields.word("MemoryType", ("Scalar", "Vector", "Symbol")) == "Scalar":
        return {**argument, "value": fields.get("FillValue", int, float, bool)}
    size = fields.within(
        "Size", lambda text: Expression(text, names, True).whole(names), str(fields.get("Size", str, int))
    )
    memory = "both" if fields.get("MemType", str, default="").lower() == "constant" else "global"
    memory = "constant" if fields.get("MemoryType").lower() == "symbol" else memory
    role = _ROLES[fields.word("AccessType", _ROLES, "ReadWrite" if memory == "global" else "ReadOnly")]
    argument |= {"shape": [size], "memory": memory, "role": "inout" if fields.get("Output", default=0) else role}
    kind = fields.word("FillType", ("Constant", "Random", "BinaryRaw"), "Random")
    if kind == "BinaryRaw":
        return {**argument, "data": _raw(fields, argument, folder)}
    return {**argument, "fill": fields.get("FillValue", int, float)} if kind == "Constant" else argument


def _expect(described: dict[str, Any], data: object, folder: Path) -> None:
    keys = ("TargetName", "FillType", "FillValue", "DataSource", "ValidationThreshold")
    fields, arguments = (
        Fields(data, "ReferenceArguments", keys, True),
        {one["name"]: one for one in described["arguments"] if "shape" in one},
    )
    argument = arguments[fields.word("TargetName", arguments)]
    if fields.word("FillType", ("Constant", "BinaryRaw")) == "Constant":
        argument["expected"] = np.broadcast_to(float(fields.get("FillValue", int, float)), argument["shape"])
    else:
        argument["expected"] = _raw(fields, argument, folder)
    if "ValidationThreshold" in fields:
        described["atol"] = fields.get("ValidationThreshold", int, float)


def _raw(fields: Fields, argument: Mapping[str, Any], folder: Path) -> Any:
    def read(name: str) -> Any:
        try:
            return np.memmap(
                any_case(folder / name), {"float": "float32"}.get(argument["dtype"], argument["dtype"]), "r"
            )
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read {folder / name} as {argument['dtype']} ({error})") from None

    return fields.within("DataSource", read, fields.get("DataSource", str))
