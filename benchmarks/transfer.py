"""Tunes 12 random shapes on this CPU, then sees what that is worth on new ones whose default schedule is poor.

python -m benchmarks.transfer [--state FOLDER] [--seed 0]
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

import tunefarm
from benchmarks.waiting import await_exit
from tunefarm.client.models import Models
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import compile_for, space_for
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.cpu import CpuBench
from tunefarm_agent.timing import Timer

POOLED, NEW, MAX_SCREENED = 12, 6, 60
POOR = 1.15
RACES = 5
EQUATIONS = ("bmk,bkn->bmn", "bmk,bnk->bmn", "bkm,bkn->bmn", "bmk,bkn->bnm")


def random_workloads(seed):
    """Yields products with one short side, in four layouts. On large square ones the default is near the best."""
    rng = random.Random(seed)
    while True:
        sizes = [
            rng.choice((2, 3, 4, 6, 8, 12, 16, 24)),
            *rng.choices((48, 64, 100, 128, 197, 256, 384, 512, 768, 1024), k=2),
        ]
        rng.shuffle(sizes)
        batch = rng.choice((1, 1, 4, 12))
        yield tunefarm.einsum(rng.choice(EQUATIONS), b=batch, **dict(zip("mnk", sizes, strict=True)))


@contextlib.contextmanager
def farm_in(folder, copy_of=None):
    if copy_of and not folder.exists():
        shutil.copytree(copy_of, folder)
    os.environ.update(TUNEFARM_HOME=str(folder), CUDA_VISIBLE_DEVICES="")
    with tunefarm.connect() as farm:
        yield farm
    await_exit(folder)


def tuned_to(farm, workload, trials):
    """Returns the best schedule once the workload has had this many trials in all."""
    done = sum(sum(job.outcomes.values()) for job in farm.jobs() if job.workload == str(workload))
    return farm.tune(workload, trials=trials - done, seed=0).best if done < trials else farm.query(workload)


def times_over_last(workload, configs):
    """Returns each schedule's time over the last one's, from interleaved rounds."""
    space, bench = space_for(Problem(workload, cpu_target())), CpuBench(workload, Timer())
    binaries = [compile_for(cpu_target(), space.render(config or space.default())).binary for config in configs]
    races = [[one.samples_us for one in bench.race(binaries, binaries[-1]).kernels] for _ in range(RACES)]
    samples = np.concatenate(races, axis=1)
    return np.median(samples / samples[-1], axis=1)


def poor_defaults(farm, workloads):
    """Finds new shapes and tunes each with 256 trials. One that shows no gain of 8% after 48 is dropped."""
    found = []
    for _, workload in zip(range(MAX_SCREENED), workloads, strict=False):
        best = tuned_to(farm, workload, 48)
        if best.default_latency_us > 1.08 * best.latency_us:
            best = tuned_to(farm, workload, 256)
        gain = times_over_last(workload, [None, best.config])[0]
        print(f"{workload}: the default takes {gain:.2f} times the best", file=sys.stderr)
        if gain >= POOR:
            found.append(workload)
        if len(found) == NEW:
            break
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state", type=Path, help="a folder to keep, so that a second run repeats only the short jobs")
    options = parser.parse_args()
    workloads = random_workloads(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        state = (options.state or Path(scratch)).absolute()
        with farm_in(state / "pool") as farm:
            for _, workload in zip(range(POOLED), workloads, strict=False):
                best = tuned_to(farm, workload, 128)
                print(f"pooled {workload}: {best.default_latency_us / best.latency_us:.2f}", file=sys.stderr)
            with Models(None, None) as models:
                models.train(None)
        with farm_in(state / "long", copy_of=state / "pool") as farm:
            if not (chosen := state / "chosen.json").exists():
                chosen.write_text(json.dumps([workload.to_spec() for workload in poor_defaults(farm, workloads)]))
            new = {
                workload: farm.query(workload) for workload in map(workload_from_spec, json.loads(chosen.read_text()))
            }
        print("Time over that of a 256-trial tune\n\n| Workload | Default | No trial | 16 trials |\n|---|--:|--:|--:|")
        ratios = []
        for number, (workload, best) in enumerate(new.items()):
            with farm_in(Path(scratch, f"short-{number}"), copy_of=state / "pool") as farm:
                guess, short = farm.query(workload), tuned_to(farm, workload, 16)
            ratios.append(times_over_last(workload, [None, guess.config, short.config, best.config])[:3])
            cells = " | ".join(f"{ratio:.2f}" for ratio in ratios[-1])
            print(f"| `{workload}`{' (nearest)' if guess.match == 'nearest' else ''} | {cells} |", flush=True)
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        print(f"| Geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
