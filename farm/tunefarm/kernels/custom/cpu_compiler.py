"""Builds a user's C or C++ kernel as a shared library that has no effect on the process that loads it."""

import re
import shlex

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.schedule import Binary, Build
from tunefarm.core.trial import Measurement
from tunefarm.kernels.confined import COMPILE_LIMIT_S, OUTPUT, run_compiler
from tunefarm.kernels.cpu.compiler import LIBRARY, SELF_CONTAINED, find_compiler
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.custom.entry import POINTER_CHECK
from tunefarm.kernels.space import Source

# How gcc and clang name a parameter's type, and the type behind its typedef, when an argument's does not match.
_EXPECTED = re.compile(r"(?:expected|to parameter of type) '([^']*)'(?: [{(]aka '([^']*)')?")
_NUMBER_POINTER = re.compile(r"(?:(?:const|volatile|unsigned|signed|short|int|long|float|double|_Float16) ?)+[*(].*")
_POINTER_TO_POINTER = re.compile(r"\*[\w ]*\*")


def custom_flags(workload: CustomKernel, isa: Isa) -> list[str]:
    openmp = ["-fopenmp"] if re.search(r"#\s*pragma\s+omp|omp\.h", workload.spec["source"]) else []
    return ["-O3", *isa.flags, *openmp, *workload.spec.get("flags", ())]


def _file_name(workload: CustomKernel) -> str:
    return "kernel.cpp" if workload.spec["language"] == "c++" else "kernel.c"


def compile_custom(source: Source, workload: CustomKernel, isa: Isa) -> Build | Measurement:
    compiler, name, flags = find_compiler(isa), _file_name(workload), custom_flags(workload, isa)
    # A link that is given -ffast-math adds code that turns subnormal numbers off as the library loads.
    link = [*compiler.command, *LIBRARY, *SELF_CONTAINED, "-Wl,--version-script=exports.map", "kernel.o", "-lm"]
    link += [*(["-fopenmp"] if "-fopenmp" in flags else []), *(["-lstdc++"] if name.endswith("pp") else [])]
    steps = [*compiler.command, *flags, "-fPIC", "-pipe", "-fno-stack-protector", "-c", name], [*link, "-o", OUTPUT]
    command = ["env", "LC_ALL=C", "/bin/sh", "-c", " && ".join(map(shlex.join, steps))]
    # The loader would share a template's static data among all the libraries that export it.
    exports = {"exports.map": f"{{ global: {source.entrypoint.symbol}; local: *; }};"}
    result = run_compiler(command, {name: (text := source.text), **exports}, COMPILE_LIMIT_S)
    if isinstance(result, Measurement) and POINTER_CHECK in text and _wants_aggregates(result.message):
        text = text.replace(POINTER_CHECK, POINTER_CHECK.replace("error", "ignored"))
        result = run_compiler(command, {name: text, **exports}, COMPILE_LIMIT_S)
    if isinstance(result, Measurement):
        return result
    return Build(Binary(source.entrypoint, result), text, compiler.version)


def assembly_of(text: str, workload: CustomKernel, isa: Isa) -> str | None:
    """Compiles without optimising, so that every function which the source uses is there."""
    name = _file_name(workload)
    command = [*find_compiler(isa).command, *custom_flags(workload, isa), "-O0", "-S", name, "-o", OUTPUT]
    result = run_compiler(command, {name: text}, COMPILE_LIMIT_S)
    return None if isinstance(result, Measurement) else result.decode(errors="replace")


def _wants_aggregates(message: str) -> bool:
    """Whether C's mismatched pointers all lead to vectors, structs, bytes or rows, which floats may fill.

    C has no way to ask for a parameter's type, so the compiler's complaint is read.
    """
    wanted = [behind or written for written, behind in _EXPECTED.findall(message) if "*" in written + behind]
    given = set(re.findall(r"(?:argument is of type|types passing) '(\w+) \*'", message))
    return bool(wanted) and all(
        not _POINTER_TO_POINTER.search(one)
        and (not _NUMBER_POINTER.fullmatch(one) or ("(" in one and bool(given & set(one.split()))))
        for one in wanted
    )
