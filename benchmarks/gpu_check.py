"""Checks the CUDA path on a real GPU: verifies sampled schedules, then times a short search beside cuBLAS.

It needs only numpy, a driver and NVRTC 12 or 13, and uses the agent's own code to verify and to time.
"""

import argparse
import csv
import faulthandler
import functools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tunefarm
from benchmarks.shapes import label, workloads_for
from tunefarm.core.dtypes import STORAGE
from tunefarm.core.schedule import Build
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import compile_for, peak_probe, space_for
from tunefarm.search.finals import choose_winner
from tunefarm_agent.gpu import GpuBench, GpuSession
from tunefarm_agent.monitor import BusyError
from tunefarm_agent.timing import Timer
from tunefarm_agent.verifying import GUARD_BYTES

VERIFIED = [
    ("bmk,bkn->bmn", {"b": 3, "m": 136, "n": 200, "k": 264}, ""),
    ("mk,nk->mn", {"m": 17, "n": 33, "k": 65}, "bias,gelu"),
    ("km,kn->mn", {"m": 264, "n": 136, "k": 520}, "scale=0.125,residual"),
    ("km,nk->nm", {"m": 30, "n": 16, "k": 16}, "gelu_tanh"),
    ("mk,kn->mn", {"m": 1, "n": 1000, "k": 4096}, "relu"),
    ("bmhk,bnhk->bhmn", {"b": 2, "h": 3, "m": 70, "n": 72, "k": 40}, ""),
]
OPERATORS = [
    lambda dtype: tunefarm.einsum("mk,nk->mn", m=70, n=136, k=200, epilogue="bias", constant="b", dtype=dtype),
    lambda dtype: tunefarm.softmax(37, 1000, dtype=dtype),
    lambda dtype: tunefarm.layernorm(37, 768, residual=True, dtype=dtype),
    lambda dtype: tunefarm.rmsnorm(37, 576, residual=True, dtype=dtype),
    lambda dtype: tunefarm.matmul(37, 96, 72, epilogue="silu", dtype=dtype),
    lambda dtype: tunefarm.attention(2, 3, 200, 64, mask=True, layout="bshd", dtype=dtype),
    lambda dtype: tunefarm.attention(1, 2, 133, 40, causal=True, dtype=dtype),
]
SANITIZER_S = 50
BATCH = 16


def build_all(space, target, configs):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return list(threads.map(lambda config: compile_for(target, space.render(config)), configs))


def verify(session, samples, guard_bytes):
    """The number of faults among so many schedules, taken in turn from each template and workload."""
    rng, target, faults = random.Random(0), session.gpu.target, 0
    products = [functools.partial(tunefarm.einsum, *case[:2], epilogue=case[2]) for case in VERIFIED]
    cases = [make(dtype=dtype) for make in (*products, *OPERATORS) for dtype in STORAGE][:samples]
    for number, workload in enumerate(cases):
        space, bench = space_for(Problem(workload, target)), GpuBench(workload, Timer(), session, guard_bytes)
        configs = [space.sample(rng) for _ in range(number, samples, len(cases))]
        for config, build in zip(configs, build_all(space, target, configs), strict=True):
            try:
                fault = bench.check(build.binary) if isinstance(build, Build) else build.message
            except tunefarm.TunefarmError as error:
                raise tunefarm.TunefarmError(f"{workload} {config}: {error}") from None
            if fault:
                faults += 1
                print(f"FAULT: {workload} {config}: {fault}", file=sys.stderr)
    return faults


def sanitize(tool, device):
    """A line for the report, and whether the sanitizer found a fault."""
    command = [sys.executable, "-m", __spec__.name, "--verify-only", "--samples", "24", "--device", str(device)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
    with subprocess.Popen(["compute-sanitizer", "--tool", tool, *command, "--no-guard-bands"], **options) as process:
        try:
            output, finished = process.communicate(timeout=SANITIZER_S)[0], True
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, finished = process.communicate()[0], False
    if "not supported" in output:
        return f"{tool}: the sanitizer does not support this device", False
    if not finished and not re.search("Invalid |Race reported|Error:|FAULT", output):
        return f"{tool}: no fault so far, but not finished in {SANITIZER_S} s", False
    clean = process.returncode == 0 and re.search(r"SUMMARY: 0 (errors|hazards)", output)
    if not clean:
        print(output[-4000:], file=sys.stderr)
    return f"{tool}: {'clean on 24 schedules' if clean else 'FAULTS'}", not clean


def search(space, target, bench, trials, give_up):
    """The default, then mutations of the fastest so far that the analytic policy likes."""
    rng, tried, configs = random.Random(0), [], [space.default()]
    while True:
        for config, build in zip(configs, build_all(space, target, configs), strict=True):
            baseline = (tried[0][1] if tried else build).binary
            tried.append((config, build, bench.measure(build.binary, baseline) if isinstance(build, Build) else build))
            if not tried[0][2].latency_us or tried[-1][2].outcome == "crashed":
                raise tunefarm.TunefarmError(f"{bench.workload} {config}: {tried[-1][2].message}")
        fastest = sorted(
            (one for one in tried if one[2].latency_us), key=lambda one: one[2].latency_us / one[2].baseline_us
        )
        bred = {
            str(config): config for config in (space.mutate(rng.choice(fastest[:4])[0], rng) for _ in range(3 * BATCH))
        }
        fresh = [config for config in bred.values() if all(config != one[0] for one in tried)]
        configs = sorted(fresh, key=space.estimate, reverse=True)[: min(BATCH, trials - len(tried))]
        if not configs or time.monotonic() > give_up:
            return tried, fastest


def time_workload(session, workload, trials, give_up, folder):
    problem = Problem(workload, session.gpu.target)
    space, bench = space_for(problem), GpuBench(workload, Timer(), session)
    tried, fastest = search(space, problem.target, bench, trials, give_up)
    record(folder / re.sub(r"\W+", "_", str(workload)).strip("_"), problem.target, tried)
    probe, probe_flops = peak_probe(problem)
    race = bench.race([one[1].binary for one in (tried[0], *fastest[:4])], compile_for(problem.target, probe).binary)
    best_us = race.kernels[choose_winner(dict(enumerate(one.samples_us for one in race.kernels)))].latency_us
    library = (
        [f"{race.library.latency_us:.1f}", f"{race.library.latency_us / best_us:.2f}×"] if race.library else ["-"] * 2
    )
    share = workload.flops / best_us / (probe_flops / race.probes[0].latency_us)
    cells = [
        label(workload),
        f"{workload.dtype}, {workload.out_dtype}",
        len(tried),
        f"{race.kernels[0].latency_us:.1f}",
        f"{best_us:.1f}",
        *library,
    ]
    return f"| {' | '.join(map(str, cells))} | {share:.0%} |", sum(not one[2].latency_us for one in tried)


def record(folder, target, tried):
    """A recording: a column for each knob, then status and time_ms."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / (re.sub(r"\W+", "_", target.properties["name"]) + ".csv")).open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow([*tried[0][0], "status", "time_ms"])
        rows.writerows(
            [*config.values(), one.outcome, one.latency_us and one.latency_us / 1e3] for config, _, one in tried
        )


def check(options, report):
    give_up, session = time.monotonic() + options.seconds, GpuSession(options.device)
    report(f"# {session.gpu.target.properties['name']}\n")
    faults = verify(session, options.samples, 0 if options.no_guard_bands else GUARD_BYTES)
    report(f"- {options.samples} sampled schedules, {faults} wrong")
    if options.verify_only:
        return faults
    if options.no_sanitizer or not shutil.which("compute-sanitizer"):
        report("- compute-sanitizer was not run")
    else:
        for line, faulty in (sanitize(tool, options.device) for tool in ("memcheck", "racecheck")):
            report(f"- {line}")
            faults += faulty
    backend = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_backend", str(options.device)], stdout=subprocess.PIPE, text=True
    )
    report(f"- The PyTorch backend: {backend.stdout.strip() or 'FAULT'}")
    faults += bool(backend.returncode)
    report(f"- Times are in µs, with a warm L2, beside {session.cublas.name if session.cublas else 'no cuBLAS'}\n")
    report("| B M N K | In, out | Trials | Default | Tuned | cuBLAS | Speed over cuBLAS | Share of peak |")
    report("|---|---" + "|--:" * 6 + "|")
    workloads = workloads_for(options.shape, dtype="float16", out_dtype="float32")
    workloads += [*workloads_for(options.shape, dtype="float16")[:2], *workloads_for(options.shape)]
    for number, workload in enumerate(workloads):
        share_s = (give_up - time.monotonic()) / (len(workloads) - number)
        try:
            line, failed = time_workload(
                session, workload, options.trials, time.monotonic() + share_s - 6, options.output
            )
        except BusyError as error:
            line, failed = f"| {label(workload)} | {workload.dtype}, {workload.out_dtype} | not timed: {error} |", 0
        report(line)
        faults += failed
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check"))
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--samples", type=int, default=132, help="schedules to verify")
    parser.add_argument("--trials", type=int, default=128, help="at most, for each workload")
    parser.add_argument("--seconds", type=float, default=400, help="for the whole check")
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("B", "M", "N", "K"))
    parser.add_argument("--verify-only", action="store_true")
    parser.add_argument("--no-sanitizer", action="store_true")
    parser.add_argument("--no-guard-bands", action="store_true", help="so that a sanitizer sees each buffer's end")
    options, lines = parser.parse_args(), []

    def report(line):
        print(line, flush=True)
        lines.append(line)
        if not options.verify_only:
            options.output.mkdir(parents=True, exist_ok=True)
            (options.output / "table.md").write_text("\n".join([*lines, ""]))

    faulthandler.dump_traceback_later(options.seconds + 60, exit=True)  # A hung kernel ends the check too.
    try:
        faults = check(options, report)
    except tunefarm.TunefarmError as error:
        report(f"\nStopped: {error}")
        sys.exit(1)
    report(f"\n{faults} faults in all.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
