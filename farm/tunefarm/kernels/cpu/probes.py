"""Kernels that show a device's limits: one of nothing but FMAs, and one that only moves a workload's bytes."""

from tunefarm.core.dtypes import INT32
from tunefarm.core.schedule import Entrypoint
from tunefarm.core.workload import Workload
from tunefarm.kernels.cpu.entry import MAX_CHUNKS, RUN_TASKS, share_tasks
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.cpu.vectors import Vectors
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import block, function

_ROUNDS = 200_000 // MAX_CHUNKS


def render_peak_probe(isa: Isa, threads: int) -> tuple[Source, int]:
    """The source, which takes no arguments, and the floating-point operations in one call."""
    vectors = Vectors(isa)
    chains = [f"c{index}" for index in range(isa.registers * 3 // 4)]
    fma, register = "fmla %0.4s, %1.4s, %1.4s" if isa.name == "neon" else "vfmadd231ps %1, %1, %0", isa.register
    body = [f"{vectors.type(isa.lanes)} {name} = {vectors.splat(isa.lanes, '0.001f')};" for name in ("x", *chains)]
    # Assembly, because an optimiser would merge equal chains and drop unused ones.
    steps = [f'__asm__ volatile("{fma}" : "+{register}"({chain}) : "{register}"(x));' for chain in chains]
    body += block(f"for (long round = 0; round < {_ROUNDS}; round++)", steps)
    tasks = function("", RUN_TASKS, block("for (long task = first; task < last; task++)", body))
    lines = [*vectors.definitions(), *tasks, *share_tasks("tunefarm_peak", "", MAX_CHUNKS * threads, threads, 0)]
    flops = 2 * isa.lanes * len(chains) * _ROUNDS * MAX_CHUNKS * threads
    return Source("\n".join(lines), Entrypoint("tunefarm_peak", 0, isa.requires), threads), flops


def render_memory_probe(isa: Isa, workload: Workload) -> Source:
    """The memory probe reads each input once and writes each output once, and computes nothing."""
    vectors, threads, body = Vectors(isa), workload.threads, []
    vector, whole, step = vectors.type(isa.lanes, INT32), 4 * isa.lanes, 16 * isa.lanes
    for place, argument in sorted(enumerate(workload.arguments), key=lambda pair: pair[1].role != "in"):
        lines = []
        for at in range(4):
            address = f"(char *)arguments[{place}] + i * {step} + {at * whole}"
            if argument.role != "out":
                lines.append(f"__builtin_memcpy(&v, {address}, {whole}); seen |= v;")
            if argument.role != "in":
                lines.append(f"__builtin_memcpy({address}, &seen, {whole});")
        count = argument.size_bytes // step
        body += block(f"for (long i = first * {count} / {threads}; i < last * {count} / {threads}; i++)", lines)
    body = [f"{vector} v, seen = {{0}};", *body, "volatile int kept = seen[0];"]
    lines = [
        *vectors.definitions(),
        *function("", RUN_TASKS, body),
        *share_tasks("tunefarm_move", "", threads, threads, 0),
    ]
    return Source("\n".join(lines), Entrypoint("tunefarm_move", 0, isa.requires), threads)
