"""Counts that say whether reading the weight is what bounds a product of few rows. `gpu_counts` prints them."""

from collections import Counter

import numpy as np

import tunefarm
from benchmarks.machine_code import main_loop, scheduler_cycles
from tests.gpu.interpreted import placed, run_on, space_on
from tests.gpu.ptx.profile import Profile
from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.gpus import catalogued, published_limits
from tunefarm.core.index import ceil_div
from tunefarm.kernels.backends import compile_for
from tunefarm.kernels.cuda.compiler import blocks_per_sm

_KINDS = [("float16", "int4"), ("float16", "int8"), ("float16",) * 2, ("bfloat16",) * 2, ("bfloat16", "int4")]
DECODING = [
    tunefarm.matmul(rows, 4096, 4096, dtype=dtype, weights=weights)
    for dtype, weights in _KINDS
    for rows in ((1, 16) if dtype == "float16" else (1, 4, 16))
]
_SCHEDULERS, _FMA_LANES = 4, 64


class WeightProfile(Profile):
    """It also notes the loads from one buffer."""

    def __init__(self, packed):
        super().__init__()
        self._start, self._size_bytes = packed.ctypes.data, packed.nbytes
        self.weight_widths, self.reads = set(), Counter()
        """`reads` says how many warps' loads took the bytes at each offset."""

    def global_access(self, kind, addresses, size_bytes, threads):
        super().global_access(kind, addresses, size_bytes, threads)
        if 0 <= addresses[0] - self._start < self._size_bytes:
            self.weight_widths.add(size_bytes)
            by_warp = np.unique(np.stack([threads // 32, addresses - self._start], axis=1), axis=0)
            self.reads.update(by_warp[:, 1].tolist())


def count_weight_reads(workload, source, only_blocks=list):
    arrays = [placed(np.zeros(argument.shape, argument.dtype), 256) for argument in workload.arguments]
    arrays[1] = placed(np.zeros(source.entrypoint.packing.packed_bytes, np.uint8), 256)
    run_on(source, arrays, only_blocks=only_blocks, profile=(profile := WeightProfile(arrays[1])))
    return profile


def weight_counts(workload, target, nvdisasm):
    """The cap is the rate at which the busiest SM could issue its main loop, at the card's boost clock."""
    space, gpu = space_on(target, workload), catalogued(target)
    plan, source = space.plan(space.default()), space.render(space.default())
    build, profile = compile_for(gpu, source), count_weight_reads(workload, source, lambda blocks: blocks[:1])
    weight_bytes, registers = workload.arguments[1].size_bytes, build.resources["registers"]
    step_bytes = weight_bytes / plan.blocks / plan.steps
    resident = min(plan.blocks, space.sms * blocks_per_sm(space.limits, plan.threads, registers, plan.shared_bytes))
    loop = main_loop(nvdisasm, build, ("HMMA", "FFMA"))
    loop_bytes = step_bytes / plan.warps * (plan.buffers if plan.config.get("method") == "streaming" else 1)
    gflops, memory_gb_per_s = published_limits(gpu, FLOAT32)
    issue_slots_a_ns = gflops / (2 * _FMA_LANES) * _SCHEDULERS
    balance = plan.blocks / space.sms / ceil_div(plan.blocks, space.sms)
    cap = issue_slots_a_ns * balance * loop_bytes / scheduler_cycles(loop, space.sm)
    return {
        "Rows": workload.extents[1],
        "Activations": workload.dtype,
        "Weights": workload.weights or workload.dtype,
        "Launches": len(source.entrypoint.steps),
        "Blocks × warps": f"{plan.blocks} × {plan.warps}",
        "KB in flight": round(resident * step_bytes / 1024),
        "Bytes a load": ", ".join(map(str, sorted(profile.weight_widths))),
        "Read ÷ weight": f"{max(profile.weight_widths) * profile.reads.total() * plan.blocks / weight_bytes:.2f}",
        "Registers": registers,
        "Spilled bytes": build.resources["spill_bytes"],
        "Instructions for a KB": round(len(loop) * 1024 / loop_bytes),
        "Memory allows": round(issue_slots_a_ns * 1024 / memory_gb_per_s),
        "Cap, GB/s": round(cap),
    }
