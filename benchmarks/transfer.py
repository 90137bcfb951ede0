"""Tunes 12 random shapes on this CPU, then sees what that is worth on new ones whose default schedule is poor.

python -m benchmarks.transfer [--state FOLDER] [--seed 1]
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
from benchmarks.racing import times_over_last
from benchmarks.waiting import await_exit
from tunefarm.client.models import Models
from tunefarm.core.operators.reading import workload_from_spec

POOLED, NEW, MAX_SCREENED = 12, 6, 60
POOR = 1.15
FEW_TRIALS = 8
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


def screen(farm, workloads):
    """Tunes new shapes until enough have a poor default. Returns each with its default's time over its best.

    One that gains 11% in 32 trials gets 256.
    """
    found = {}
    for _, workload in zip(range(MAX_SCREENED), workloads, strict=False):
        best = tuned_to(farm, workload, 32)
        if best.default_latency_us > 1.11 * best.latency_us:
            best = tuned_to(farm, workload, 256)
        found[workload] = float(times_over_last(workload, [None, best.config], races=2)[0])
        print(f"{workload}: the default takes {found[workload]:.2f} times the best", file=sys.stderr)
        if sum(gain >= POOR for gain in found.values()) == NEW:
            break
    return found


def report_poor(new, pool, scratch):
    print(f"Time over that of a 256-trial tune\n\n| Workload | Default | No trial | {FEW_TRIALS} trials |")
    print("|---|--:|--:|--:|")
    ratios = []
    for number, (workload, best) in enumerate(new.items()):
        with farm_in(scratch / f"short-{number}", copy_of=pool) as farm:
            guess, short = farm.query(workload), tuned_to(farm, workload, FEW_TRIALS)
        ratios.append(times_over_last(workload, [None, guess.config, short.config, best.config])[:3])
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios[-1])
        print(f"| `{workload}`{' (nearest)' if guess.match == 'nearest' else ''} | {cells} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print(f"| Geometric mean | {' | '.join(means)} |")


def report_all(gains, pool, scratch):
    """Where the default is good already, a prediction can only do harm."""
    with farm_in(scratch / "all", copy_of=pool) as farm:
        guesses = {workload: farm.query(workload).config for workload in gains}
    ratios = np.array([times_over_last(workload, [guess, None], races=3)[0] for workload, guess in guesses.items()])
    default, guessed = (statistics.geometric_mean(np.array([*gains.values()]) * scale) for scale in (1, ratios))
    print(f"\nAll {len(gains)} screened shapes, over the best found: default {default:.3f}, no trial {guessed:.3f}")
    print(f"No trial over the default: {sum(ratios != 1)} differ, from {ratios.min():.2f} to {ratios.max():.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the analytic policy was fitted to the shapes of 0")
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
            if not (kept := state / "screened.json").exists():
                kept.write_text(json.dumps([(one.to_spec(), gain) for one, gain in screen(farm, workloads).items()]))
            gains = {workload_from_spec(spec): gain for spec, gain in json.loads(kept.read_text())}
            poor = {workload: farm.query(workload) for workload, gain in gains.items() if gain >= POOR}
        report_poor(poor, state / "pool", Path(scratch))
        report_all(gains, state / "pool", Path(scratch))


if __name__ == "__main__":
    main()
