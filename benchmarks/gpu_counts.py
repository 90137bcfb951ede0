"""What can be counted of the predicted tensor-core kernels with no GPU. It measures no time.

python -m benchmarks.gpu_counts [--nvdisasm PATH]      conda-forge's cuda-nvdisasm 12.9 reads sm_70; version 13 does not
"""

import argparse
import re
import shutil
import subprocess
import tempfile

import numpy as np

from benchmarks.shapes import label, workloads_for
from tests.gpu.interpreted import placed, run_on, space_on
from tests.gpu.ptx.profile import Profile
from tunefarm.core.gpus import catalogued
from tunefarm.kernels.backends import compile_for


def count_accesses(workload, source):
    """From the interpreter's addresses, for the first and the last blocks of each launch."""
    arrays = [placed(np.zeros(argument.shape, argument.dtype), 256) for argument in workload.arguments]
    run_on(
        source, arrays, only_blocks=lambda blocks: sorted({*blocks[:2], *blocks[-2:]}), profile=(profile := Profile())
    )
    return profile


def machine_code(nvdisasm, build):
    """The opcodes of the first kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.binary.content)
        file.flush()
        text = subprocess.run([nvdisasm, "-c", file.name], capture_output=True, text=True, check=True).stdout
    text = text.partition(f"\n.text.{build.binary.entrypoint.steps[0].symbol}:")[2].partition("\n.text.")[0]
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+ )?([A-Z][\w.]*)", text)


def loads_lead(opcodes):
    """Whether the loop's global loads all lie between its stores to shared memory and its first tensor-core step."""
    kinds = [opcode.partition(".")[0] for opcode in opcodes]
    after = kinds[kinds.index("STS") :]
    return "LDG" in after[: after.index("HMMA")] and "LDG" not in after[after.index("HMMA") :]


def row(workload, target, nvdisasm):
    space = space_on(target, workload)
    plan, source = space.plan(space.default()), space.render(space.default())
    build, profile = compile_for(catalogued(target), source), count_accesses(workload, source)
    opcodes = machine_code(nvdisasm, build)
    widths = {re.sub(r"\D", "", opcode) or "32" for opcode in opcodes if opcode.startswith(("LDG", "STG"))}
    widths = {int(bits) // 8 for bits in widths} | {*profile.widths["load"], *profile.widths["store"]}
    return [
        label(workload),
        f"{plan.block_rows}×{plan.block_columns}×{plan.block_depth}" + f" / {plan.splits}" * (plan.splits > 1),
        sum(opcode.startswith("HMMA") for opcode in opcodes),
        build.resources["registers"],
        build.resources["spill_bytes"],
        ", ".join(map(str, sorted(widths))),
        f"{profile.sector_use('load'):.0%}, {profile.sector_use('store'):.0%}",
        profile.bank_conflicts,
        "one step" if plan.steps == 1 else "yes" if loads_lead(opcodes) else "no",
        plan.blocks,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvdisasm", default="nvdisasm")
    parser.add_argument("--target", action="append")
    parser.add_argument("--out-dtype", default="float32")
    options = parser.parse_args()
    if not shutil.which(options.nvdisasm):
        parser.error("nvdisasm was not found; install conda-forge's cuda-nvdisasm=12.9, and pass its path")
    workloads = workloads_for(dtype="float16", out_dtype=options.out_dtype)
    headings = "B M N K|Tile / splits|HMMA|Registers|Spilled bytes|Access bytes|"
    headings += "Sectors used: in, out|Bank conflicts|Loads lead|Blocks"
    for target in options.target or ("sm_70", "sm_75"):
        print(f"\n{target}, {catalogued(target).properties['sms']} SMs\n")
        print(f"| {headings.replace('|', ' | ')} |\n|---{'|--:' * headings.count('|')}|")
        for workload in workloads:
            if not any(extent % 8 for extent in workload.extents[1:]):
                print(f"| {' | '.join(map(str, row(workload, target, options.nvdisasm)))} |", flush=True)


if __name__ == "__main__":
    main()
