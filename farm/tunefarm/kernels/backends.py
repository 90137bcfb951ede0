"""Chooses the template and the compiler for a problem. A new operator or backend is added here, and nowhere above."""

from tunefarm.core.contraction import Contraction, bmm
from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Build
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Measurement
from tunefarm.kernels.cpu.compiler import compile_source, find_compiler
from tunefarm.kernels.cpu.contraction import CpuContraction
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cpu.peak import render_peak_probe
from tunefarm.kernels.space import Source, Space

SELF_TEST = bmm(2, 13, 35, 19)
"""Small, and ragged on every axis."""


def space_for(problem: Problem) -> Space:
    if problem.target.backend == "cpu" and isinstance(problem.workload, Contraction):
        return CpuContraction(problem.workload, problem.target)
    raise InputError(f"no template builds {problem.workload} for {problem.target.backend}; choose another target")


def check_toolchain(target: Target) -> None:
    """Raises an error that says what to install, unless this host can compile for the target."""
    find_compiler(isa_of(target))


def compile_for(target: Target, source: Source) -> Build | Measurement:
    return compile_source(source, isa_of(target))


def peak_probe(problem: Problem) -> tuple[Source, int]:
    """A kernel that runs at the arithmetic peak that bounds this problem, and its operations in one call."""
    return render_peak_probe(isa_of(problem.target), problem.workload.threads)
