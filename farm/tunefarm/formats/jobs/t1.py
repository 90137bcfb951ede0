"""Turns a T1 file into a job's description. Where T1 leaves room, it is read as Kernel Tuner reads it."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunefarm.core.custom.expressions import Expression
from tunefarm.core.custom.fields import Fields, as_kind
from tunefarm.core.custom.spec import with_sizes
from tunefarm.formats.jobs.sources import read_source
from tunefarm.formats.jobs.t1_arguments import Arguments
from tunefarm.formats.text import any_case, in_case_of

_KERNEL_KEYS = (
    *("Language", "CompilerOptions", "KernelName", "KernelFile", "GlobalSizeType", "LocalSize", "GlobalSize"),
    *("GridDivX", "GridDivY", "GridDivZ", "ProblemSize", "SharedMemory", "Arguments", "ReferenceArguments"),
    "KernelTypeNames",
)
_KINDS = {"int": (int,), "uint": (int,), "float": (int, float), "bool": (bool, int)}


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
    if (language := kernel.get("Language", str).strip().lower()) not in ("cuda", "c", "c++"):
        raise kernel.error("Language", f"{language[:20]} is not supported; tunefarm takes CUDA, C and C++")
    file = kernel.get("KernelFile", str).strip()
    source = next(
        (path for one in (folder, folder.absolute().parent) if (path := any_case(one / file)).is_file()), folder / file
    )
    arguments = Arguments(kernel, {**parameters, "ProblemSize": list(sizes.values())}, folder)
    name, types = kernel.get("KernelName", str), kernel.each("KernelTypeNames", str, default=[])
    described: dict[str, Any] = {
        "kernel": f"{name}<{', '.join(types)}>" if types else name,
        "source": source.absolute(),
        "language": "cuda" if language == "cuda" else "c++",  # Kernel Tuner's C sources say extern "C".
        "flags": kernel.each("CompilerOptions", str, default=[]),
        "defines": {"kernel_tuner": 1},
        "sizes": sizes,
        "parameters": parameters,
        "restrictions": [one.get("Expression", str) for one in conditions],
        "arguments": arguments.described,
        **arguments.tolerances,
    }
    if language == "c" and source.suffix == ".c" and source.is_file() and 'extern "C"' not in read_source(source):
        described["language"] = "c"
    replaced = {old for name, old in problem.items() if old != sizes[name]}
    for one in described["arguments"]:
        if one.get("value") in replaced:
            warnings.warn(
                f"{one['name']} stays {one['value']}; if it is the size, change its FillValue too", stacklevel=3
            )
    return described | ({"launch": _launch(kernel, parameters, list(sizes))} if language == "cuda" else {})


def _parameter(data: object, number: int) -> tuple[str, list[Any]]:
    fields = Fields(data, f"TuningParameters[{number}]", ("Name", "Type", "Values", "Default"), open_ended=True)
    values = fields.get("Values", str, list)
    values = (
        fields.within("Values", lambda text: Expression(text, (), True)({}), values)
        if isinstance(values, str)
        else values
    )
    values, default = values if isinstance(values, list) else [values], fields.get("Default", default=None)
    if kind := _KINDS.get(str(fields.get("Type", default="")).strip().lower()):
        values, default = [as_kind(one, *kind) for one in values], as_kind(default, *kind)
    first = [one for one in values if one == default or str(one) == default][:1]
    return fields.get("Name", str).strip(), [*first, *values]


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
    elif kernel.word("GlobalSizeType", ("CUDA", "OpenCL", "Vulkan"), "CUDA") == "OpenCL":
        grid = [f"ceil_div({threads}, {size})" for threads, size in zip(along_axes("GlobalSize"), block, strict=True)]
    else:
        grid = along_axes("GlobalSize")
    return {"grid": grid, "block": block, "shared_bytes": kernel.get("SharedMemory", int, str, default=0)}
