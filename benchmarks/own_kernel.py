"""The stencil example beside Kernel Tuner: wall time from a new process to a schedule within 5% of the best.

Every schedule is first measured, so that both are judged on the same times and not on their own lucky ones.
"""

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tunefarm
from benchmarks.racing import race_binaries
from benchmarks.waiting import await_exit
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import compile_for, space_for
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.custom.cpu_compiler import custom_flags
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.cpu.bench import CpuBench
from tunefarm_agent.timing import Timer

JOB = Path(__file__).parents[1] / "examples/stencil/job.toml"
STRATEGIES = {
    "brute_force": {},
    "random_sample": {"fraction": 1.0},
    "simulated_annealing": {"max_fevals": 2000},
    "genetic_algorithm": {"max_fevals": 2000},
}
RACES = 8  # One alone is off by several percent, which is the margin that is being judged.
TIMED = """
#include <time.h>
float timed(float *a, float *b, float *c) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    stencil(a, b, c);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1e3f + (end.tv_nsec - start.tv_nsec) / 1e6f;
}
"""


def name_of(config):
    return json.dumps(config, sort_keys=True)


def slowdowns(workload):
    """Returns each schedule's time over the best. The fastest tenth are timed again, interleaved."""
    space, bench = space_for(Problem(workload, cpu_target())), CpuBench(workload, Timer())
    configs = list(workload.points.walk(workload.points.values.get, 10**7))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        binaries = list(threads.map(lambda config: compile_for(cpu_target(), space.render(config)).binary, configs))
    default, ratios = binaries[configs.index(workload.default)], []
    for binary in binaries:
        result = bench.measure(binary, default, min(ratios, default=None))
        ratios.append(result.latency_us / result.baseline_us)
    fastest = np.argsort(ratios)[: len(ratios) // 10]
    finalists = [binaries[row] for row in fastest]
    times_us = race_binaries(workload, finalists, RACES, seconds=2.5)
    again = dict(zip(fastest, times_us / times_us.min(), strict=True))
    return {name_of(config): float(again.get(row, math.inf)) for row, config in enumerate(configs)}


def run_kernel_tuner(strategy):
    """Prints each schedule as its timing ends. It checks no result, which saves it time."""
    import kernel_tuner
    from kernel_tuner.observers.observer import BenchmarkObserver

    class Printer(BenchmarkObserver):
        def register_configuration(self, params):
            self.config = {name: int(params[name]) for name in workload.spec["parameters"]}

        def get_results(self):
            print(name_of(self.config), flush=True)
            return {}

    workload = tunefarm.read_job(JOB)
    macros = "".join(f"#define {name} {size}\n" for name, size in workload.sizes.items())
    source = workload.spec["source"].replace("#pragma GCC unroll unroll_", "UNROLL(unroll_")
    source = "\n".join(f"{line})" if line.startswith("UNROLL(") else line for line in source.splitlines())
    macros += "#define restrict __restrict__\n"  # It compiles C as C++.
    macros += "#define PRAGMA(text) _Pragma(#text)\n#define UNROLL(count) PRAGMA(GCC unroll count)\n"
    restrictions = [
        one.replace("columns", str(workload.sizes["columns"])).replace("rows %", f"{workload.sizes['rows']} %", 1)
        for one in workload.spec["restrictions"]
    ]
    arrays = [np.random.default_rng(0).random(one.shape, np.float32) for one in workload.arguments]
    kernel_tuner.tune_kernel(
        "timed",
        macros + source + TIMED,
        1,
        arrays,
        workload.spec["parameters"],
        lang="C",
        compiler="gcc",
        compiler_options=custom_flags(workload, isa_of(cpu_target())),
        restrictions=restrictions,
        strategy=strategy,
        strategy_options=STRATEGIES[strategy],
        observers=[Printer()],
        quiet=True,
    )


def run_tunefarm():
    with tunefarm.connect() as farm:
        job, seen = farm.submit(tunefarm.read_job(JOB), trials=2000), set()
        try:
            while True:
                for name in {name_of(trial.config) for trial in job.trials()} - seen:
                    seen.add(name)
                    print(name, flush=True)
                time.sleep(0.1)
        finally:
            job.cancel()


def seconds_to_near(who, known, limit_s):
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **os.environ,
            "TUNEFARM_HOME": folder,
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        started, command = time.monotonic(), [sys.executable, "-m", __spec__.name, "--as", who]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment, cwd=folder
        ) as process:
            spent_s = math.inf
            for line in process.stdout:
                if known[line.strip()] <= 1.05 or time.monotonic() - started > limit_s:
                    spent_s = time.monotonic() - started if known[line.strip()] <= 1.05 else math.inf
                    break
            process.terminate()
        if who == "tunefarm":
            await_exit(Path(folder))
    return spent_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--limit", type=float, default=60, help="seconds for each run")
    parser.add_argument("--known", type=Path, help="keeps every schedule's time, for another run")
    parser.add_argument("--as", dest="who", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.who:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        return run_tunefarm() if options.who == "tunefarm" else run_kernel_tuner(options.who)
    kept = options.known and options.known.exists()
    known = json.loads(options.known.read_text()) if kept else slowdowns(tunefarm.read_job(JOB))
    if options.known:
        options.known.write_text(json.dumps(known))
    print(
        f"{len(known):,} schedules, of which {sum(one <= 1.05 for one in known.values())} are within 5% of the best",
        flush=True,
    )
    times = {who: [] for who in ("tunefarm", *STRATEGIES)}
    for run in range(options.runs):
        for who in (one for one in times if one != "brute_force" or not run):  # It takes the same way every time.
            times[who].append(seconds_to_near(who, known, options.limit))
            print(who, f"{times[who][-1]:.1f}", file=sys.stderr)
    print("| Tuner | Median | Each run |\n|---|--:|---|")
    for who, own in times.items():
        print(f"| {who} | {statistics.median(own):.1f} s | {', '.join(f'{one:.0f}' for one in sorted(own))} |")
    return None


if __name__ == "__main__":
    main()
