"""How near a kernel is to its device's limits."""

import math
from collections.abc import Sequence

from tunefarm.core.explanation import Occupancy, Roofline, beats, beats_peak
from tunefarm.core.gpus import limits_of, published_limits
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Launch, Resources
from tunefarm.core.target import Problem, Target
from tunefarm.core.workload import Workload
from tunefarm.kernels.cuda.compiler import blocks_per_sm


def roofline_of(problem: Problem, schedule: ScheduleInfo, others: Sequence[tuple[Workload, ScheduleInfo]]) -> Roofline:
    """`others` are tuned workloads on the same target, whose limits serve if the schedule has none of its own."""
    workload, origin, peak_gflops, memory_us = (
        problem.workload,
        "measured",
        schedule.peak_gflops,
        schedule.memory_floor_us,
    )
    dtype, accelerator = workload.arithmetic, problem.target.kind.accelerator
    # A kernel that has beaten its probe is the better witness of that limit.
    alike = [
        (one, max(info.peak_gflops, info.gflops or 0), min(info.memory_floor_us, info.latency_us or math.inf))
        for one, info in others
        if info.peak_gflops
        and info.memory_floor_us
        and one.threads == workload.threads
        and info.timing == problem.reported_timing
        and (not accelerator or one.arithmetic is dtype)
    ]
    if not peak_gflops and (published := published_limits(problem.target, dtype)):
        origin, peak_gflops, memory_us = "published", published[0], workload.moved_bytes / published[1] / 1e3
    elif not peak_gflops and alike:
        near, peak_gflops, near_us = min(
            alike, key=lambda one: abs(math.log(one[0].moved_bytes / workload.moved_bytes))
        )
        origin, memory_us = "borrowed", near_us * workload.moved_bytes / near.moved_bytes
    arithmetic_us = workload.flops / peak_gflops / 1e3 if peak_gflops and workload.flops else None
    floor_us = max(arithmetic_us or 0, memory_us or 0)
    too_high = {
        "arithmetic": bool(arithmetic_us) and (beats(schedule.latency_us, arithmetic_us) or beats_peak(schedule)),
        "memory": beats(schedule.latency_us, memory_us),
    }
    beaten = tuple(name for name, wrong in too_high.items() if wrong)
    bound = ("memory" if memory_us > arithmetic_us else "arithmetic") if memory_us and arithmetic_us else None
    return Roofline(
        flops=workload.flops,
        moved_bytes=workload.moved_bytes,
        arithmetic_floor_us=arithmetic_us,
        memory_floor_us=memory_us,
        origin=origin if floor_us else "unknown",
        bound=None if beaten else bound,
        share=min(1.0, floor_us / schedule.latency_us) if floor_us and schedule.latency_us and not beaten else None,
        beaten=beaten,
    )


def occupancy_of(target: Target, launch: Launch, resources: Resources) -> Occupancy:
    limits, threads, registers = limits_of(target), math.prod(launch.block), int(resources["registers"])
    shared_bytes = launch.shared_bytes + int(resources.get("static_bytes", 0))
    resident = blocks_per_sm(limits, threads, max(1, registers), shared_bytes)
    return Occupancy(
        registers=registers,
        spill_bytes=int(resources["spill_bytes"]),
        shared_bytes=shared_bytes,
        threads=threads,
        blocks=math.prod(launch.grid),
        resident_blocks=resident,
        share=resident * threads / limits.threads_per_sm,
    )
