"""Turns generated C into a shared library for a target's instruction set, on any build host."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.schedule import Binary, Build
from tunefarm.core.trial import Measurement
from tunefarm.kernels.confined import COMPILE_LIMIT_S, OUTPUT, run_compiler
from tunefarm.kernels.cpu.isa import ISAS, Isa
from tunefarm.kernels.space import Source

# The source is vectorised already, and a compiler's own attempts only cost time.
_OPTIMISE = ("-O2", "-ffp-contract=fast", "-fno-tree-vectorize")
# Nothing in the output may vary between builds, so that equal kernels have equal digests.
LIBRARY = ("-shared", "-fPIC", "-pipe", "-s", "-fno-stack-protector", "-Wl,--build-id=none")
# A user's function is never taken for one of libc's, and one that is missing shows when it is compiled.
SELF_CONTAINED = ("-Wl,-Bsymbolic", "-Wl,-z,defs", "-Wl,--as-needed")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    def generated(self, isa: Isa, threads: int) -> list[str]:
        """The command for our own source. Without libc, a binary loads on hosts older than the one that built it."""
        openmp = "-fopenmp=libgomp" if "clang" in self.version else "-fopenmp"
        return [*self.optimising(isa.flags), openmp if threads > 1 else "-nostdlib"]

    def optimising(self, flags: Sequence[str]) -> list[str]:
        # On AArch64, gcc's first scheduling pass hoists loads until the register tile spills.
        own = () if "clang" in self.version else ("-fno-schedule-insns",)
        return [*self.command, *_OPTIMISE, *own, *flags, *LIBRARY]


def find_compiler(isa: Isa) -> Compiler:
    if isa.machine != platform.machine():
        names = [f"{isa.machine}-linux-gnu-gcc"]
        problem = f"no C compiler for {isa.machine} on the tracker's host; install {names[0]}"
    elif chosen := os.environ.get("CC", "").strip():
        names = [chosen]
        problem = f"CC={chosen!r} is not a working C compiler; point CC at gcc or clang, or unset it"
    else:
        names = ["gcc", "clang", "cc"]
        problem = "no C compiler found; install gcc or clang (on Debian or Ubuntu: apt install gcc), or set CC"
    for name in names:
        program, *options = shlex.split(name)
        if (path := shutil.which(program)) and (version := _version((path, *options))):
            return Compiler((str(Path(path).absolute()), *options), version)
    raise InputError(problem)


@functools.cache
def _version(command: tuple[str, ...]) -> str:
    try:
        done = subprocess.run([*command, "--version"], capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.partition("\n")[0]


def compile_source(source: Source, isa: Isa, limit_s: float = COMPILE_LIMIT_S) -> Build | Measurement:
    """The library, or the outcome that says why there is none."""
    compiler = find_compiler(isa)
    command = [*compiler.generated(isa, source.threads), "kernel.c", "-o", OUTPUT]
    result = run_compiler(command, {"kernel.c": source.text}, limit_s)
    if isinstance(result, Measurement):
        return result
    return Build(Binary(source.entrypoint, result), source.text, compiler.version)


def link_sources(sources: Sequence[Path], isa: Isa, threads: int) -> bytes:
    """One library of several generated kernels."""
    command = [*find_compiler(isa).generated(isa, threads), *map(str, sources), "-o", OUTPUT]
    return _linked(command, {}, len(sources))


def link_plugin(files: Mapping[str, str], isa: Isa | None) -> bytes:
    """A library of these files that uses libc, and exports only what they mark. With no `isa`, it is for this host."""
    host = next((one for one in ISAS.values() if one.machine == platform.machine()), ISAS["avx2"])
    sources = [name for name in files if name.endswith(".c")]
    command = [*find_compiler(isa or host).optimising(isa.flags if isa else ()), "-fvisibility=hidden", *sources]
    return _linked([*command, "-o", OUTPUT, *SELF_CONTAINED, "-pthread", "-ldl"], files, len(sources))


def _linked(command: Sequence[str], files: Mapping[str, str], sources: int) -> bytes:
    if isinstance(result := run_compiler(command, files, COMPILE_LIMIT_S * sources), Measurement):
        lines = result.message.splitlines()
        raise TunefarmError(next((line for line in lines if "error" in line), lines[0]))
    return result
