"""Tunes each shape, then times its exported kernel beside the libraries, the default schedule and random search.

python -m benchmarks.kernels [--threads 2] [--shape 4 100 200 300] [--state FOLDER]
"""

import argparse
import math
import os
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tunefarm
from benchmarks.peers import LIBRARIES, library_calls, set_threads
from benchmarks.racing import steady_times_us
from benchmarks.shapes import label, workloads_for
from benchmarks.waiting import await_exit
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import compile_for, peak_probe, space_for
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.library import Library
from tunefarm.runtime.loader import Variant
from tunefarm.search.finals import choose_winner
from tunefarm_agent.cpu.bench import CpuBench
from tunefarm_agent.timing import Timer, await_quiet, on_host

NEAR_PEAK = 0.9
FEW_TRIALS = 32
SHORT = f"{FEW_TRIALS} trials"
ARITHMETIC_BOUND = 8
"""A shape with fewer operations than this for each byte waits for memory."""


def tune_all(workloads, trials, state):
    """Tunes in order, on one farm, so each job learns from the earlier ones. A first pass has only a few trials.

    Returns the export of each pass. One that the state folder has already is kept.
    """
    os.environ.update(TUNEFARM_HOME=str(state), CUDA_VISIBLE_DEVICES="")
    passes = {SHORT: FEW_TRIALS, "tuned": trials - FEW_TRIALS}
    with tunefarm.connect() as farm:
        for name, count in passes.items():
            for workload in workloads:
                if not ((state / name).exists() and workload in tunefarm.load(state / name)):
                    print(f"tuning {workload} with {count} trials", file=sys.stderr)
                    farm.tune(workload, trials=count, seed=0)
                    farm.export(workload, state / name)
    await_exit(state)
    return {name: tunefarm.load(state / name) for name in passes}


def random_search(space, workload, baseline, trials):
    """Uniform samples, measured by the agent's own code, with the same final round as a job has."""
    rng, bench, timed = random.Random(0), CpuBench(workload, Timer()), {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        sources = [space.render(space.sample(rng)) for _ in range(trials)]
        builds = list(threads.map(lambda source: compile_for(cpu_target(), source), sources))
    for build in builds:
        result = bench.measure(build.binary, baseline, min(timed.values(), default=None))
        timed[build.binary] = result.latency_us / result.baseline_us
    finalists = sorted(timed, key=timed.get)[:8]
    results = bench.race(finalists, with_library=False).kernels
    return finalists[choose_winner(dict(enumerate(result.samples_us for result in results)))]


def compare(workload, tuned, trials, seconds):
    """GFLOP/s by name, from one interleaved run on the same buffers."""
    problem = Problem(workload, cpu_target())
    space, (probe_source, probe_flops) = space_for(problem), peak_probe(problem)
    kernels = {"default": compile_for(problem.target, space.render(space.default())).binary}
    if trials:
        kernels["random"] = random_search(space, workload, kernels["default"], trials)
    kernels = tuned | {
        name: tunefarm.Kernel(workload, [Variant(binary, tuned["tuned"].schedule)]) for name, binary in kernels.items()
    }
    a, b = workload.make_inputs(np.random.default_rng(0))
    expected = workload.reference([a, b])[0]
    out = np.empty(expected.shape, np.float32)
    calls = [(name, lambda kernel=kernel: kernel(a, b, out=out)) for name, kernel in kernels.items()]
    calls += library_calls(workload, a, b, out)
    for name, call in calls:
        out.fill(np.nan)
        call()
        np.testing.assert_allclose(out, expected, atol=1e-6 * workload.extents[-1], err_msg=name)
    probe = Library(compile_for(problem.target, probe_source).binary)
    calls.append(("peak", probe.bind([], out.ctypes.data)))
    settle = await_quiet if workload.threads > 1 else None
    speeds = {}
    results = Timer().race([on_host(call) for _, call in calls], seconds, settle)
    for (name, _), latency_us in zip(calls, steady_times_us([one.samples_us for one in results]), strict=True):
        flops = probe_flops if name == "peak" else workload.flops
        speeds[name] = max(speeds.get(name, 0), flops / latency_us / 1e3)
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each shape")
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("B", "M", "N", "K"))
    parser.add_argument("--state", type=Path, help="a state folder to keep, so that a second run tunes nothing")
    parser.add_argument("--no-random", action="store_true")
    options = parser.parse_args()
    if forced := [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]:
        parser.error(f"unset {' and '.join(forced)}, so that numpy is as fast as it can be")
    if options.trials <= FEW_TRIALS:
        parser.error(f"give more than {FEW_TRIALS} trials")
    workloads = workloads_for(options.shape, threads=options.threads)
    set_threads(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        bundles = tune_all(workloads, options.trials, (options.state or Path(scratch)).absolute())
        trials = 0 if options.no_random else options.trials
        tuned = {one: {name: bundle[one] for name, bundle in bundles.items()} for one in workloads}
        report(workloads, (compare(one, tuned[one], trials, options.seconds) for one in workloads))


def report(workloads, results):
    columns = (*LIBRARIES, "default", "random", SHORT, "tuned", "peak")
    print(f"GFLOP/s on {cpu_target().name}, {workloads[0].threads} thread(s)\n")
    print(f"| B M N K | {' | '.join(columns)} | tuned / peak | tuned / fastest library |")
    print("|---" + "|--:" * (len(columns) + 2) + "|")
    ratios = []
    for workload, speeds in zip(workloads, results, strict=True):
        bar = max(speeds[name] for name in LIBRARIES)
        near_peak = bool(bar > NEAR_PEAK * speeds["peak"])
        ratios.append((near_peak, {name: speed / bar for name, speed in speeds.items()}))
        cells = [f"{speeds[name]:.0f}" if name in speeds else "-" for name in columns]
        cells += [f"{speeds['tuned'] / speeds['peak']:.0%}", f"{speeds['tuned'] / bar:.2f}×{' †' * near_peak}"]
        print(f"| {label(workload)} | {' | '.join(cells)} |", flush=True)
    print(f"\n† marks a library above {NEAR_PEAK:.0%} of peak. Geometric means over the fastest library:")
    for title, rows in (("all", [row for _, row in ratios]), ("unmarked", [row for near, row in ratios if not near])):
        names = [name for name in ("default", "random", SHORT, "tuned") if rows and name in rows[0]]
        means = (f"{name} {statistics.geometric_mean(row[name] for row in rows):.3f}×" for name in names)
        print(f"{title} shapes ({len(rows)}): {', '.join(means)}")
    shares = [row["tuned"] / row["peak"] for _, row in ratios]
    bound = [share for one, share in zip(workloads, shares, strict=True) if _is_arithmetic_bound(one)] or [math.nan]
    print(f"tuned / peak: {np.mean(shares):.1%}; bound by arithmetic, {np.mean(bound):.1%}, at least {min(bound):.1%}")
    print(f"tuned / default: at least {min(row['tuned'] / row['default'] for _, row in ratios):.3f}×")


def _is_arithmetic_bound(workload):
    return workload.flops >= ARITHMETIC_BOUND * workload.moved_bytes


if __name__ == "__main__":
    main()
