"""What can be counted of the default decoding attention with no GPU. Counts are not times, and it measures none.

python -m benchmarks.gpu_decoding_counts [--nvdisasm PATH] [--target T] [--dtype D]

Bytes come from the interpreter's addresses, for every block. Instructions are those of the main loop in the machine
code, with the rescaling that most steps skip. "Issue slots" is the share of the SMs' that those would take while
memory ran at the data sheet's bandwidth and the SMs at its boost clock.
"""

import argparse
import shutil
from collections import Counter

import numpy as np

import tunefarm
from benchmarks.machine_code import count, main_loop
from tests.gpu.interpreted import placed, run_on, space_on
from tests.gpu.ptx.profile import Profile
from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.gpus import catalogued, published_limits
from tunefarm.kernels.backends import compile_for
from tunefarm.kernels.cuda.compiler import blocks_per_sm
from tunefarm.kernels.cuda.text import WARP

SHAPES = [(32, 8, 128), (9, 3, 64)]
"""Query heads, KV heads and the head dimension: Llama 3 8B's, and SmolLM2-135M's."""
KEYS = 4096


def one_query(heads, kv_heads, depth, dtype, **options):
    return tunefarm.attention(1, heads, 1, depth, keys=KEYS, kv_heads=kv_heads, dtype=dtype, **options)


class CacheReads(Profile):
    """Counts only the loads from these arrays."""

    def __init__(self, arrays):
        super().__init__()
        self._arrays, self.addresses, self.by_width = arrays, [], Counter()

    def global_access(self, kind, addresses, size_bytes, threads):
        if any(0 <= addresses[0] - one.ctypes.data < one.nbytes for one in self._arrays):
            self.addresses.append(addresses)
            self.by_width[size_bytes] += size_bytes * len(addresses)

    def repeats(self):
        every = np.concatenate(self.addresses)
        return len(every) - len(np.unique(every))


def cache_reads(workload, source, mask=None):
    arrays = [placed(np.zeros(argument.shape, argument.dtype), 256) for argument in workload.arguments]
    if mask is not None:
        arrays[3][...] = mask
    run_on(source, arrays, profile=(reads := CacheReads(arrays[1:3])))
    return reads


def bytes_in_flight(loop):
    """What a warp has asked for in wide loads when it first waits for one of them."""
    pending = loads = 0
    for one in loop:
        if one.waits & pending:
            break
        if one.opcode == "LDG" and ".128" in one.rest:
            pending, loads = pending | 1 << one.sets, loads + 1
    return 16 * WARP * loads


def counts(workload, target, nvdisasm):
    space, gpu = space_on(target, workload), catalogued(target)
    plan, source = space.plan(space.default()), space.render(space.default())
    build, reads = compile_for(gpu, source), cache_reads(workload, source)
    loop, registers = main_loop(nvdisasm, build, ("FFMA",)), build.resources["registers"]
    lane_bytes = 2 * plan.lane_keys * plan.lane_depth * workload.dtype.item_bytes
    gflops, gigabytes = published_limits(gpu, FLOAT32)  # An SM issues two instructions for each FMA that it can do.
    return {
        "GPU": target,
        "Heads, KV heads, d": f"{workload.heads}, {workload.kv_heads}, {workload.depth}",
        "Blocks / SMs": f"{plan.blocks} / {space.sms}",
        "Blocks that fit an SM": blocks_per_sm(space.limits, plan.threads, registers, plan.shared_bytes),
        "Launches": len(source.entrypoint.steps),
        "Reads of each KV byte": f"{reads.by_width.total() / (2 * workload.arguments[1].size_bytes):g}",
        "In 16-byte loads": f"{reads.by_width[16] / reads.by_width.total():.0%}",
        "Registers": registers,
        "Spilled bytes": build.resources["spill_bytes"],
        "Instructions a byte: all, FFMA": f"{len(loop) / lane_bytes:.1f}, {count(loop, 'FFMA') / lane_bytes:.1f}",
        "Issue slots": f"{len(loop) / lane_bytes * gigabytes / gflops:.0%}",
        "KiB in flight for a warp": bytes_in_flight(loop) >> 10,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nvdisasm", default="nvdisasm", help="conda-forge's cuda-nvdisasm 12.9 reads sm_70")
    parser.add_argument("--target", action="append", choices=("v100", "t4", "rtx2080ti"))
    parser.add_argument("--dtype", default="float16", choices=("float16", "bfloat16", "float32"))
    options = parser.parse_args()
    if not shutil.which(options.nvdisasm):
        parser.error(f"there is no {options.nvdisasm}; give the path of one from CUDA 12")
    workloads = [one_query(*shape, options.dtype) for shape in SHAPES]
    rows = [counts(one, target, options.nvdisasm) for target in options.target or ("v100", "t4") for one in workloads]
    for cells in (rows[0], ["---", *["--:"] * (len(rows[0]) - 1)], *(row.values() for row in rows)):
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
