"""Kernels that show a GPU's limits: one of nothing but multiply-adds, and one that only moves a workload's bytes."""

from tunefarm.core.dtypes import DType
from tunefarm.core.schedule import Entrypoint, Launch
from tunefarm.core.target import Target
from tunefarm.core.workload import Workload
from tunefarm.kernels.cuda.contraction.engines.base import issue
from tunefarm.kernels.cuda.instructions import instructions_for
from tunefarm.kernels.cuda.text import unrolled
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import block, function

_THREADS = 256
_BLOCKS_FOR_EACH_SM = 4
_SUMS = 32


def render_peak_probe(target: Target, dtype: DType) -> tuple[Source, int]:
    """The source, which takes only a workspace, and the floating-point operations in one launch."""
    sm, blocks = target.properties["sm"], _BLOCKS_FOR_EACH_SM * target.properties["sms"]
    if instruction := next(iter(instructions_for(dtype, sm).values()), None):
        repeats, rounds, products = 16 // instruction.shape[2], 2048, 16 * _SUMS
        left, right = (
            range(one.elements // instruction.elements_in_a_register) for one in (instruction.a, instruction.b)
        )
        setup = ["struct { unsigned item[4]; } l, r;"]
        setup += unrolled("i", 4, ["l.item[i] = r.item[i] = 0x1c001c00 + threadIdx.x + i;"])
        each = (issue(instruction, "row.col", first, left, right) for first in range(0, _SUMS, instruction.c.elements))
        step = unrolled("again", repeats, [line for lines in each for line in lines])
    else:
        rounds, products = 256, 16 * _SUMS
        setup = ["const float x = 1.0f / (threadIdx.x + 2);"]
        step = unrolled("again", 16, unrolled("i", _SUMS, ["sums[i] = sums[i] * x + 0.5f;"]))
    body = [
        f"float sums[{_SUMS}], total = 0.0f;",
        *unrolled("i", _SUMS, ["sums[i] = i + threadIdx.x;"]),
        *setup,
        "#pragma unroll 1",
        *block(f"for (int round = 0; round < {rounds}; round++)", step),
        *unrolled("i", _SUMS, ["total += sums[i];"]),
        "if (total < 0.0f) *workspace = total; /* Never true, but it keeps the sums from being dropped. */",
    ]
    lines = function("", 'extern "C" __global__ void tunefarm_peak(float *workspace)', body)
    launch = Launch("tunefarm_peak", (blocks, 1, 1), (_THREADS, 1, 1), 0)
    entrypoint = Entrypoint("tunefarm_peak", 4, (f"sm_{sm}",), (launch,))
    return Source("\n".join(lines), entrypoint), 2 * products * rounds * _THREADS * blocks


def render_memory_probe(target: Target, workload: Workload) -> Source:
    """The memory probe reads each input once and writes each output once, and computes nothing."""
    counts = [argument.size_bytes // 16 for argument in workload.arguments]
    blocks = max(1, min(8 * target.properties["sms"], max(counts) // _THREADS))
    body = ["Words seen = {};", f"const long long first = blockIdx.x * {_THREADS} + threadIdx.x;"]
    for place, argument in sorted(enumerate(workload.arguments), key=lambda pair: pair[1].role != "in"):
        read = [f"const Words v = a{place}[i];", *unrolled("j", 4, ["seen.word[j] |= v.word[j];"])]
        write = [f"a{place}[i] = seen;"]
        steps = {"in": read, "out": write, "inout": read + write}[argument.role]
        loop = f"for (long long i = first; i < {counts[place]}; i += {blocks * _THREADS})"
        body += ["#pragma unroll 4", *block(loop, steps)]
    # Or a thread with nothing to write would have no reason to read.
    body.append("if (seen.word[0] + seen.word[1] + seen.word[2] + seen.word[3] == 0x5eed) *workspace = 0;")
    parameters = "".join(f"Words *a{place}, " for place in range(len(counts)))
    lines = ["struct __align__(16) Words { unsigned word[4]; };", ""]
    lines += function("", f'extern "C" __global__ void tunefarm_move({parameters}int *workspace)', body)
    launch = Launch("tunefarm_move", (blocks, 1, 1), (_THREADS, 1, 1), 0)
    return Source("\n".join(lines), Entrypoint("tunefarm_move", 4, (f"sm_{target.properties['sm']}",), (launch,)))
