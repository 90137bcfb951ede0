"""A kernel of nothing but independent FMAs, whose speed is the device's arithmetic peak."""

from tunefarm.core.schedule import Entrypoint
from tunefarm.kernels.cpu.entry import RUN_TASKS, share_tasks
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.cpu.vectors import Vectors
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import block, function

_ROUNDS = 200_000


def render_peak_probe(isa: Isa, threads: int) -> tuple[Source, int]:
    """The source, which takes no arguments, and the floating-point operations in one call."""
    vectors = Vectors(isa)
    chains = [f"c{index}" for index in range(isa.registers * 3 // 4)]
    fma, register = ("fmla %0.4s, %1.4s, %1.4s", "w") if isa.name == "neon" else ("vfmadd231ps %1, %1, %0", "v")
    body = [f"{vectors.type(isa.lanes)} {name} = {vectors.splat(isa.lanes, '0.001f')};" for name in ("x", *chains)]
    # Assembly, because an optimiser would merge equal chains and drop unused ones.
    steps = [f'__asm__ volatile("{fma}" : "+{register}"({chain}) : "{register}"(x));' for chain in chains]
    body += block(f"for (long round = 0; round < {_ROUNDS}; round++)", steps)
    tasks = function("", RUN_TASKS, block("for (long task = first; task < last; task++)", body))
    lines = [*vectors.definitions(), *tasks, *share_tasks("tunefarm_peak", "", threads, threads, 0)]
    flops = 2 * isa.lanes * len(chains) * _ROUNDS * threads
    return Source("\n".join(lines), Entrypoint("tunefarm_peak", 0, isa.requires), threads), flops
