"""Runs the farm's search and its peers on every whole-space recording, and draws the curves.

python -m benchmarks.search RECORDINGS [--seeds 10] [--curves docs/search.svg] [--only cold pooled]
"""

import argparse
import functools
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from benchmarks import searchers
from tunefarm.formats.recordings.reading import read_recordings
from tunefarm.search.replay import Replay

TRIALS = 100
MARKS = (8, 16, 25, 50, 100)
TURING = {"RTX_2080_Ti", "TITAN_RTX"}  # One chip, so neither may be in the other's pool.
CHOSEN_ON = ("convolution_milo", "gemm", "pnpoly_ktt")
"""The search's settings are chosen on these kernels alone. The others are held out."""
STRATEGIES = ("simulated_annealing", "hybrid_vndx", "adaptive_tabu_greywolf")
OURS = ("pooled", "cold", "shuffled pool", "reversed pool")
PEERS = ("best rows first", "best rows first, reversed pool", "random", "TPE", "TPE, unordered")


@functools.cache
def load(folder):
    files = (read_recordings(path) for path in sorted(folder.glob("*/*.csv*")))
    return [found[0] for found in files if len(found) == 1]


def pool_for(recording, everything, method):
    pool = [
        other
        for other in everything
        if other.workload == recording.workload
        and other is not recording
        and {other.device, recording.device} != TURING
    ]
    return [] if method == "cold" else [misleading(other, method) for other in pool]


def misleading(recording, method):
    """Pairs the same rows and results at random, or gives the fastest row the worst result."""
    if not method.endswith(" pool"):
        return recording
    rows = sorted(recording.rows, key=lambda row: row.result.latency_us or np.inf)
    donors = rows[::-1] if "reversed" in method else random.Random(recording.device).sample(rows, len(rows))
    return replace(
        recording, rows=tuple(replace(row, result=one.result) for row, one in zip(rows, donors, strict=True))
    )


def measure(folder, number, method, seeds):
    """Returns the curves, the seconds per trial, and for our search the score and length of unbudgeted runs."""
    everything = load(folder)
    recording, pool = everything[number], pool_for(everything[number], everything, method)
    ours, unbudgeted = Replay(recording, pool) if method in OURS else None, []
    started = time.process_time()
    if ours:
        runs = [ours.run(TRIALS, seed) for seed in range(seeds)]
    elif method.startswith("best rows first"):
        runs = searchers.best_rows_first(recording, pool, TRIALS)
    elif method.startswith("TPE"):
        runs = searchers.tpe(recording, TRIALS, seeds, ordered=method == "TPE")
    elif method == "random":
        runs = searchers.at_random(recording, TRIALS, seeds)
    else:
        runs = searchers.kernel_tuner(recording, TRIALS, seeds, method)
    seconds = (time.process_time() - started) / sum(map(len, runs))
    if method in OURS[:2]:
        unbudgeted = [
            (curve(recording, run, 0)[-1], len(run)) for run in (ours.run(None, seed) for seed in range(seeds))
        ]
    return np.array([curve(recording, run, TRIALS) for run in runs]), seconds, unbudgeted


def curve(recording, run, length):
    """Returns the best possible time over the best found, after each trial."""
    best_us = min(row.result.latency_us or np.inf for row in recording.rows)
    speeds = [best_us / (row.result.latency_us or np.inf) for row in run]
    return np.maximum.accumulate(speeds + [0] * (length - len(run)))


def report(method, results, turing, held_out):
    means = np.array([runs.mean(axis=0) for runs, _, _ in results])
    error = np.sqrt(sum(runs[:, 49].var() / max(1, len(runs) - 1) for runs, _, _ in results)) / len(results)
    parts = means[held_out, 15].mean(), means[held_out, 24].mean(), means[turing, 15].mean()
    cells = [f"{score:.3f}" for score in (*(means[:, mark - 1].mean() for mark in MARKS), *parts, error)]
    print(
        f"| {method} | {' | '.join(cells)} | {1000 * np.mean([seconds for _, seconds, _ in results]):.1f} |", flush=True
    )
    if stops := [stop for _, _, own in results for stop in own]:
        print("{}, with no budget: {:.3f} after {:.0f} trials".format(method, *np.mean(stops, axis=0)), file=sys.stderr)
    return means.mean(axis=0)


def draw(curves, path):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    pooled = [name for name in curves if "pool" in name or name.startswith("best rows")]
    groups = {"With no pool": [name for name in curves if name not in pooled], "With a pool": pooled}
    for panel, (title, names) in zip(panels, groups.items(), strict=True):
        for name in names:
            style = {"linewidth": 2.2} if name in OURS else {"linewidth": 1.2, "linestyle": "--"}
            panel.plot(range(1, TRIALS + 1), curves[name], label=f"tunefarm, {name}" if name in OURS else name, **style)
        panel.set(title=title, xlabel="trials", xlim=(1, TRIALS), ylim=(0.6, 1))
        panel.grid(alpha=0.25)
        panel.legend(loc="lower right", fontsize=9)
    panels[0].set_ylabel("best possible time / best found")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="a folder of KERNEL/DEVICE.csv.gz files")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--curves", type=Path, help="an SVG file to write")
    parser.add_argument("--only", nargs="+", default=[*OURS, *PEERS, *STRATEGIES], help="or any Kernel Tuner strategy")
    options = parser.parse_args()
    everything = load(options.recordings)
    if not everything:
        parser.error(f"{options.recordings} holds no recording of one shape")
    turing, curves = [one.device in TURING for one in everything], {}
    print(f"{len(everything)} spaces, {options.seeds} seeds\n")
    held_out = [not any(kernel in str(one.workload) for kernel in CHOSEN_ON) for one in everything]
    columns = (*map(str, MARKS), "Held out, 16", "Held out, 25", "Turing, 16", "Standard error, 50", "ms a trial")
    print(f"| Search | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as processes:
        for method in options.only:
            task = functools.partial(measure, options.recordings, method=method, seeds=options.seeds)
            curves[method] = report(method, list(processes.map(task, range(len(everything)))), turing, held_out)
    if options.curves:
        draw(curves, options.curves)


if __name__ == "__main__":
    main()
