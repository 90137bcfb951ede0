"""A range's kernel against kernels that were each tuned for one size, at sizes that the range's job never timed.

python -m benchmarks.ranges [--threads 2] [--only attention]
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
from pathlib import Path

import numpy as np

import tunefarm
from benchmarks.waiting import await_exit
from tunefarm.core.ranges import corners
from tunefarm_agent.timing import Timer, on_host

WORKLOADS = {
    "matmul": lambda threads: tunefarm.matmul(range(1, 4097), 768, 768, constant="b", epilogue="bias", threads=threads),
    "attention": lambda threads: tunefarm.attention(range(1, 9), 12, range(1, 513), 64, mask=True, threads=threads),
}
COLD_BYTES = 256 << 20


def untimed_sizes(workload, timed, count, rng):
    """Log-uniform over each range."""
    lows, *_, highs = corners(workload)
    found = set()
    while len(found) < count:
        sizes = tuple(round(low * (high / low) ** rng.random()) for low, high in zip(lows, highs, strict=True))
        found |= {sizes} - timed
    return sorted(found)


def tuned(workloads, trials, state):
    """All share one empty farm, so that later jobs learn from earlier ones."""
    os.environ["TUNEFARM_HOME"] = str(state)
    with tunefarm.connect() as farm:
        for workload in workloads:
            farm.tune(workload, trials=trials)
        kernels = list(map(farm.load, workloads))
    await_exit(state)
    return kernels


def call_of(kernel, fixed, inputs, out):
    """Each call reads another copy of a constant, since a model's weights come from memory."""
    if (place := fixed.constant_place) is None:
        return lambda: kernel(*inputs, out=out)
    copies = itertools.cycle([kernel.pack(inputs[place]) for _ in range(COLD_BYTES // inputs[place].nbytes)])
    return lambda: kernel(*inputs[:place], next(copies), *inputs[place + 1 :], out=out)


def compare(workload, options, scratch):
    (ranged,) = tuned([workload], options.trials, scratch / "range")
    whole = ranged.schedule.range
    sizes = untimed_sizes(workload, {one.sizes for one in whole.timings}, options.sizes, random.Random(options.seed))
    workloads, ratios = list(map(workload.at, sizes)), []
    for own, fixed, kernel in zip(sizes, workloads, tuned(workloads, options.trials, scratch / "fixed"), strict=True):
        inputs, out = fixed.make_inputs(np.random.default_rng(0)), np.empty(fixed.arguments[-1].shape, np.float32)
        ours, theirs = Timer().race([on_host(call_of(one, fixed, inputs, out)) for one in (ranged, kernel)], 2.5)
        ratios.append(statistics.median(np.divide(ours.samples_us, theirs.samples_us)))
        print(f"  {own}: {theirs.latency_us:.0f} µs alone, {ratios[-1]:.3f}× as long in the range", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(
        f"| `{workload}` | {len(whole.variants)} | {mean:.3f}× | {max(ratios):.3f}× | {min(ratios):.3f}× |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, default=48, help="for the range, and for each size alone")
    parser.add_argument("--sizes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("| Range | Variants | Mean time over each size's own kernel | Worst | Best |\n|---|--:|--:|--:|--:|")
    for name in options.only or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(WORKLOADS[name](options.threads), options, Path(scratch))


if __name__ == "__main__":
    main()
