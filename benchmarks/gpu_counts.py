"""What can be counted of the default CUDA kernels with no GPU. Counts are not times, and it measures none.

python -m benchmarks.gpu_counts [--nvdisasm PATH] [--target T] [--bmm B M N K] [--attention B H S D] [--weights]

Attention is causal. --weights counts few rows by each type of weight.
conda-forge's cuda-nvdisasm 12.9 reads sm_70; version 13 does not.
"""

import argparse
import shutil

import numpy as np

import tunefarm
from benchmarks.machine_code import CYCLES_OF_AN_HMMA, count, main_loop, shared_bytes, usual_path, work_after_barriers
from benchmarks.shapes import SHAPES
from benchmarks.weight_counts import DECODING, weight_counts
from tests.gpu.interpreted import placed, run_on, space_on
from tests.gpu.ptx.profile import Profile
from tunefarm.core.gpus import catalogued
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.kernels.backends import compile_for
from tunefarm.kernels.cuda.compiler import blocks_per_sm
from tunefarm.kernels.cuda.cycles import shared_bytes_a_cycle

MORE_PRODUCTS = [(1, 4096, 4096, 4096), (1, 1, 4096, 4096), (1, 16, 768, 3072), (12, 197, 64, 197), (4096, 8, 8, 8)]
WORKLOADS = [
    *(tunefarm.bmm(*shape, dtype="float16") for shape in (*SHAPES, *MORE_PRODUCTS)),
    *(tunefarm.attention(1, 32, 2048, depth, causal=True, dtype="float16") for depth in (32, 64, 80, 128, 256)),
    tunefarm.attention(8, 12, 197, 64, dtype="float16"),
    tunefarm.attention(1, 16, 384, 64, mask=True, dtype="float16"),
    *DECODING,
]


def count_accesses(workload, source):
    """From the interpreter's addresses, for the first and the last block of each launch."""
    arrays = [placed(np.zeros(argument.shape, argument.dtype), 256) for argument in workload.arguments]
    run_on(source, arrays, only_blocks=lambda blocks: sorted({blocks[0], blocks[-1]}), profile=(profile := Profile()))
    return profile


def counts(workload, target, nvdisasm):
    space = space_on(target, workload)
    config = space.adapt({**space.default(), "method": "tiled"})  # Decoding has a benchmark of its own.
    plan, source = space.plan(config), space.render(config)
    build, profile = compile_for(catalogued(target), source), count_accesses(workload, source)
    loop, registers = main_loop(nvdisasm, build), build.resources["registers"]
    found = {"Workload": f"`{workload}`".replace(" --dtype float16", "")}
    if isinstance(workload, Attention):
        found["Queries × keys"] = f"{plan.scores.block_rows} × {plan.keys}"
        area = plan.scores.warp_rows * plan.keys / (16 * 64)
        others = [round((len(code) - count(code, "HMMA")) / area) for code in (loop, usual_path(loop))]
        found["Other instructions: all, usual"] = "{}, {}".format(*others) if loop else "no loop"
    else:
        matrices = f"{plan.block_batch} in " if plan.block_batch > 1 else ""
        found["Tile"] = f"{matrices}{plan.block_rows} × {plan.block_columns} × {plan.block_depth}"
        found["Launches"] = len(source.entrypoint.steps)
        found["Wide bytes: in, out"] = f"{profile.wide_share('load'):.0%}, {profile.wide_share('store'):.0%}"
    found["Warps on an SM"] = plan.warps * blocks_per_sm(space.limits, plan.threads, registers, plan.shared_bytes)
    found |= {"Registers": registers, "Spilled bytes": build.resources["spill_bytes"]}
    found["Bank conflicts"] = profile.bank_conflicts
    found["Cap"] = found["After a barrier: HMMA, all"] = "no loop"
    if loop:
        shared_cycles = shared_bytes(usual_path(loop)) / shared_bytes_a_cycle(space.sm)
        found["Cap"] = f"{min(1, count(loop, 'HMMA') * CYCLES_OF_AN_HMMA[space.sm] / shared_cycles):.0%}"
        work = min(work_after_barriers(usual_path(loop)), key=lambda code: (count(code, "HMMA"), len(code)))
        found["After a barrier: HMMA, all"] = f"{count(work, 'HMMA')}, {len(work)}"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nvdisasm", default="nvdisasm")
    parser.add_argument("--target", action="append", choices=("v100", "t4", "rtx2080ti", "sm_70", "sm_75"))
    parser.add_argument("--bmm", action="append", nargs=4, type=int, default=[])
    parser.add_argument("--attention", action="append", nargs=4, type=int, default=[])
    parser.add_argument("--weights", action="store_true")
    options = parser.parse_args()
    asked = [tunefarm.bmm(*shape, dtype="float16") for shape in options.bmm]
    asked += [tunefarm.attention(*shape, causal=True, dtype="float16") for shape in options.attention]
    asked += DECODING if options.weights else []
    if not shutil.which(options.nvdisasm):
        parser.error("nvdisasm was not found; install conda-forge's cuda-nvdisasm=12.9, and pass its path")
    for target in options.target or ("v100", "t4"):
        headings = None
        for workload in asked or WORKLOADS:
            found = (counts if workload.constant_place is None else weight_counts)(workload, target, options.nvdisasm)
            if list(found) != headings:
                headings = list(found)
                print(f"\n{target}\n\n| {' | '.join(headings)} |\n|---{'|--:' * (len(headings) - 1)}|")
            print(f"| {' | '.join(map(str, found.values()))} |", flush=True)


if __name__ == "__main__":
    main()
