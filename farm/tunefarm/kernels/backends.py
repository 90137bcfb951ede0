"""Builds a problem's kernels with its backend's toolchain."""

from tunefarm.core.backends import BACKENDS
from tunefarm.core.custom.workload import CUSTOM
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.operators.contraction.workload import bmm
from tunefarm.core.schedule import Binary, Build
from tunefarm.core.target import RECORDING, Problem, Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.wording import summary
from tunefarm.kernels.opaque_space import OpaqueSpace
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.kernels.space import Source, Space
from tunefarm.kernels.toolchain import Toolchain

MAX_SOURCE_BYTES, MAX_BINARY_BYTES = 4 << 20, 5 << 20
SELF_TEST = bmm(2, 13, 35, 19)
"""Small, and ragged on every axis."""
HEALTH_CHECK = bmm(8, 256, 256, 256)
"""Long enough on a GPU to show its speed, and short enough on a CPU to cost little."""
TEMPLATES: dict[str, int] = {
    name: version for backend in BACKENDS.values() for name, version in backend.part("toolchain").templates.items()
}


def outdated(template: str, version: int) -> str:
    """Says why a model of an earlier release guides no job. For any other model, the text is empty."""
    if version >= (current := TEMPLATES.get(template, version)):
        return ""
    return f"a model for version {version} of {template} guides no job, since that template is now at version {current}"


def check_template(template: str, version: int) -> None:
    """Refuses a model for a template that no release up to this one has had."""
    current = OpaqueSpace.version if template.startswith((f"{RECORDING}.", f"{CUSTOM}.")) else TEMPLATES.get(template)
    if current is None:
        raise InputError(
            f"there is no template {template!r}; bundle.json may name {', '.join(TEMPLATES)} or {RECORDING}.KERNEL"
        )
    if not 1 <= version <= current:
        raise InputError(f"this model is for version {version} of {template}, which is at {current}; train a new one")


def _toolchain(target: Target) -> Toolchain:
    toolchain: Toolchain = target.kind.part("toolchain")(target)
    return toolchain


def space_for(problem: Problem) -> Space:
    toolchain = _toolchain(problem.target)
    return RangeSpace(problem, toolchain) if problem.workload.ranges else toolchain.space(problem)


def check_toolchain(target: Target) -> None:
    _toolchain(target).check()


def compile_for(target: Target, source: Source) -> Build | Measurement:
    """Compiles a source, with limits on its size and its binary's, since a final round's must fit one message."""
    if len(source.text) > MAX_SOURCE_BYTES:
        return Measurement(Outcome.INVALID, message=f"its source is larger than {MAX_SOURCE_BYTES >> 20} MiB")
    result = _toolchain(target).compile(source)
    if isinstance(result, Build) and len(result.binary.content) > MAX_BINARY_BYTES:
        return Measurement(Outcome.INVALID, message=f"its binary is larger than {MAX_BINARY_BYTES >> 20} MiB")
    return result


def peak_probe(problem: Problem) -> tuple[Source, int]:
    return _toolchain(problem.target).peak_probe(problem.workload)


def memory_probe(problem: Problem) -> Source:
    return _toolchain(problem.target).memory_probe(problem.workload)


def build_source(target: Target, source: Source) -> Build:
    """Compiles a source that is known to be good, so any failure raises."""
    result = compile_for(target, source)
    if isinstance(result, Measurement) and source.custom:
        raise TunefarmError(f"the schedule gives no kernel ({result.outcome}: {summary(result.message)})")
    if isinstance(result, Measurement) and result.outcome is Outcome.INVALID:
        raise TunefarmError(f"no kernel can be built ({summary(result.message)}); use smaller sizes")
    if isinstance(result, Measurement):
        raise TunefarmError(f"the compiler fails on known-good code ({summary(result.message)}); check it, or set CC")
    return result


def build_default(problem: Problem) -> Binary:
    space = space_for(problem)
    return build_source(problem.target, space.render(space.default())).binary
