"""Chooses the template and the compiler for a problem. A new operator or backend is added here, and nowhere above."""

from typing import Any

from tunefarm.core.choices import Choices
from tunefarm.core.custom.workload import CUSTOM, CustomKernel
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import Contraction, bmm
from tunefarm.core.operators.rows.workload import RowOperator
from tunefarm.core.recording import Recorded
from tunefarm.core.schedule import Binary, Build
from tunefarm.core.target import RECORDING, Problem, Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.wording import summary
from tunefarm.core.workload import Workload
from tunefarm.kernels.cpu import compiler as cpu_compiler
from tunefarm.kernels.cpu import probes as cpu_probes
from tunefarm.kernels.cpu.attention import CpuAttention
from tunefarm.kernels.cpu.contraction import CpuContraction
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cpu.rows import CpuRows
from tunefarm.kernels.cuda import compiler as cuda_compiler
from tunefarm.kernels.cuda import probes as cuda_probes
from tunefarm.kernels.cuda.attention import CudaAttention
from tunefarm.kernels.cuda.contraction import TENSOR_TEMPLATE, CudaContraction
from tunefarm.kernels.cuda.nvrtc import find_nvrtc
from tunefarm.kernels.cuda.rows import CudaRows
from tunefarm.kernels.custom.cuda_compiler import compile_custom
from tunefarm.kernels.custom.space import CustomSpace
from tunefarm.kernels.listed import ListedSpace
from tunefarm.kernels.opaque import OpaqueSpace
from tunefarm.kernels.space import Source, Space

MAX_SOURCE_BYTES, MAX_BINARY_BYTES = 4 << 20, 5 << 20
SELF_TEST = bmm(2, 13, 35, 19)
"""Small, and ragged on every axis."""
HEALTH_CHECK = bmm(8, 256, 256, 256)
"""Long enough on a GPU to show its speed, and short enough on a CPU to cost little."""
_SPACES: dict[tuple[type[Workload], str], Any] = {
    (Contraction, "cpu"): CpuContraction,
    (Contraction, "cuda"): CudaContraction,
    (RowOperator, "cpu"): CpuRows,
    (RowOperator, "cuda"): CudaRows,
    (Attention, "cpu"): CpuAttention,
    (Attention, "cuda"): CudaAttention,
}
TEMPLATES = {space.template: space.version for space in _SPACES.values()} | {TENSOR_TEMPLATE: CudaContraction.version}


def check_family(template: str, version: int) -> None:
    """Refuses a model that no job would ever use."""
    current = OpaqueSpace.version if template.startswith((f"{RECORDING}.", f"{CUSTOM}.")) else TEMPLATES.get(template)
    if current is None:
        raise InputError(
            f"there is no family {template!r}; bundle.json may name {', '.join(TEMPLATES)} or {RECORDING}.KERNEL"
        )
    if version != current:
        raise InputError(
            f"this model is for version {version} of {template}, which is now at {current}; train a new one"
        )


def space_for(problem: Problem) -> Space:
    workload, target = problem.workload, problem.target
    for (kind, backend), make in _SPACES.items():
        if isinstance(workload, kind) and target.backend == backend:
            space: Space = make(workload, target)
            return space
    if isinstance(workload, CustomKernel) and target.suits(workload):
        return CustomSpace(workload, target)
    if isinstance(workload, Recorded) and target.recorded:
        return ListedSpace(workload, Choices.from_bytes(problem.choices) if problem.choices else Choices({}, ()))
    raise InputError(f"no template builds {workload} for {target.backend}; choose another target")


def check_toolchain(target: Target) -> None:
    """Raises an error that says what to install, unless this host can compile for the target."""
    if target.backend == "cuda":
        find_nvrtc(target.properties["sm"])
    elif not target.recorded:
        cpu_compiler.find_compiler(isa_of(target))


def compile_for(target: Target, source: Source) -> Build | Measurement:
    """A final round's binaries must fit one message."""
    if len(source.text) > MAX_SOURCE_BYTES:
        return Measurement(Outcome.INVALID, message=f"its source is larger than {MAX_SOURCE_BYTES >> 20} MiB")
    result = _compile(target, source)
    if isinstance(result, Build) and len(result.binary.content) > MAX_BINARY_BYTES:
        return Measurement(Outcome.INVALID, message=f"its binary is larger than {MAX_BINARY_BYTES >> 20} MiB")
    return result


def _compile(target: Target, source: Source) -> Build | Measurement:
    if target.recorded:
        return Build(Binary(source.entrypoint, source.text.encode()), source.text, compiler="")
    if target.backend == "cuda" and source.custom:
        return compile_custom(source, source.custom, target)
    if target.backend == "cuda":
        return cuda_compiler.compile_source(source, target)
    return cpu_compiler.compile_source(source, isa_of(target))


def peak_probe(problem: Problem) -> tuple[Source, int]:
    """A kernel that runs at the arithmetic peak that bounds this problem, and its operations in one call."""
    if problem.target.backend == "cuda":
        return cuda_probes.render_peak_probe(problem.target, problem.workload.arguments[0].dtype)
    return cpu_probes.render_peak_probe(isa_of(problem.target), problem.workload.threads)


def memory_probe(problem: Problem) -> Source:
    """A kernel whose time is what this problem's bytes alone cost, in whichever cache or memory they lie."""
    if problem.target.backend == "cuda":
        return cuda_probes.render_memory_probe(problem.target, problem.workload)
    return cpu_probes.render_memory_probe(isa_of(problem.target), problem.workload)


def build_source(target: Target, source: Source) -> Build:
    """Compiles what ought to compile."""
    result = compile_for(target, source)
    if isinstance(result, Measurement) and source.custom:
        raise TunefarmError(f"the schedule gives no kernel ({result.outcome}: {summary(result.message)})")
    if isinstance(result, Measurement):
        raise TunefarmError(f"the compiler fails on known-good code ({summary(result.message)}); check it, or set CC")
    return result


def build_default(problem: Problem) -> Binary:
    space = space_for(problem)
    return build_source(problem.target, space.render(space.default())).binary
