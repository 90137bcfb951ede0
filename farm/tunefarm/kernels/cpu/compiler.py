"""Turns generated C into a shared library for a target's instruction set, on any build host."""

import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.schedule import Binary, Build
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.space import Source

COMPILE_LIMIT_S = 60.0
# The source is vectorised already, and a compiler's own attempts only cost time.
_OPTIMISE = ("-O2", "-ffp-contract=fast", "-fno-tree-vectorize")
# Nothing in the output may vary between builds, so that equal kernels have equal digests.
_LIBRARY = ("-shared", "-fPIC", "-pipe", "-s", "-fno-stack-protector", "-Wl,--build-id=none")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    def generated(self, isa: Isa, threads: int) -> list[str]:
        """The command for our own source. Without libc, a binary loads on hosts older than the one that built it."""
        # On AArch64, gcc's first scheduling pass hoists loads until the register tile spills.
        own, openmp = ((), "-fopenmp=libgomp") if "clang" in self.version else (("-fno-schedule-insns",), "-fopenmp")
        return [*self.command, *_OPTIMISE, *own, *isa.flags, *_LIBRARY, openmp if threads > 1 else "-nostdlib"]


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
            return Compiler((path, *options), version)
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
    result = _build(compiler.generated(isa, source.threads), ["kernel.c"], {"kernel.c": source.text}, limit_s)
    if isinstance(result, Measurement):
        return result
    return Build(Binary(source.entrypoint, result), source.text, compiler.version)


def link_sources(sources: Sequence[Path], isa: Isa, threads: int) -> bytes:
    """One library of several generated kernels."""
    command = find_compiler(isa).generated(isa, threads)
    result = _build(command, list(map(str, sources)), {}, COMPILE_LIMIT_S * len(sources))
    if isinstance(result, Measurement):
        raise TunefarmError(result.message.partition("\n")[0])
    return result


def _build(
    command: Sequence[str], inputs: Sequence[str], files: Mapping[str, str], limit_s: float
) -> bytes | Measurement:
    with tempfile.TemporaryDirectory(prefix="tunefarm-build-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        with subprocess.Popen(
            [*command, *inputs, "-o", "kernel.so"],
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            process_group=0,
        ) as process:
            try:
                _, log = process.communicate(timeout=limit_s)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return Measurement(Outcome.COMPILE_TIMEOUT, message=f"the compiler ran for over {limit_s:g} s")
        library = Path(folder, "kernel.so")
        if process.returncode != 0 or not library.exists():
            message = log.strip()[:4000] or f"the compiler ended with status {process.returncode} and no output"
            return Measurement(Outcome.COMPILE_ERROR, message=message)
        return library.read_bytes()
