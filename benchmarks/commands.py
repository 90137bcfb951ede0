"""Times whole commands, and watches the farm's memory through a long job.

python -m benchmarks.commands [--memory-trials 3000]
"""

import argparse
import contextlib
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import psutil

import tunefarm
from benchmarks.racing import times_over_last
from benchmarks.waiting import await_exit
from tunefarm.core.host.home import database_in
from tunefarm.core.host.ownership import find_owner

BERT = ("bmm", "16", "384", "384", "64")
PHASES = (
    "  imports, the farm's start and the store",
    "  the agent's start and self-test, the reference, warm-up and the first trial",
    "  the other trials",
    "  the final round",
    "  the report and exit",
)


def run(*words):
    """Returns when the command started and ended, and its JSON."""
    started = time.time()
    done = subprocess.run([sys.executable, "-m", "tunefarm", *words, "--json"], check=True, capture_output=True)
    return started, time.time(), json.loads(done.stdout)


def seconds_for(*words):
    started, ended, _ = run(*words)
    return ended - started


def phases(home, started, ended, job):
    """Splits a first job's time at the moments that the store has kept."""
    with contextlib.closing(sqlite3.connect(database_in(home))) as store:
        first, last = store.execute("SELECT min(finished_unix_s), max(finished_unix_s) FROM trials").fetchone()
        (stored,) = store.execute("SELECT updated_unix_s FROM entries").fetchone()
    marks = started, job["created_unix_s"], first, last, stored, ended
    return dict(zip(PHASES, np.diff(marks), strict=True))


@contextlib.contextmanager
def empty_state():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEFARM_HOME"] = folder
        yield Path(folder)
        await_exit(Path(folder))


def time_commands(repeats):
    times, configs, trials = defaultdict(list), [], []
    for _ in range(repeats):
        with empty_state() as home:
            started, ended, job = run("tune", *BERT)
            await_exit(home)
            own = {"tune, no budget, empty state folder": ended - started, **phases(home, started, ended, job)}
            own["query, no farm running"] = seconds_for("query", *BERT, "--exact")
            with tunefarm.connect():
                own["query, a farm running"] = seconds_for("query", *BERT, "--exact")
        for name, seconds in own.items():
            times[name].append(seconds)
        configs.append(job["best"]["config"])
        trials.append(sum(job["outcomes"].values()))
    with empty_state():
        started, ended, job = run("tune", *BERT, "--trials", "256")
    times["tune, 256 trials, empty state folder"].append(ended - started)
    for name, seconds in times.items():
        print(f"{name}: median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")
    ratios = times_over_last(tunefarm.bmm(*map(int, BERT[1:])), [*configs, job["best"]["config"]], seconds=2)[:-1]
    print(f"with no budget: {trials} trials, and {ratios.round(3).tolist()} times the time of a 256-trial tune")


def watch_memory(trials):
    with empty_state() as home, tunefarm.connect() as farm:
        job = farm.submit(tunefarm.bmm(2, 96, 160, 200), trials=trials)
        for mark in range(trials // 6, trials, trials // 6):
            while sum(job.info().outcomes.values()) < mark and job.info().state in ("queued", "running"):
                time.sleep(0.5)
            tracker = psutil.Process(find_owner(database_in(home)).pid)
            used = Counter(tracker=tracker.memory_info().rss)
            for child in tracker.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    used["agent's child" if "tunefarm_agent.child" in child.cmdline() else "Ray"] += (
                        child.memory_info().rss
                    )
            print(f"{mark} trials:", ", ".join(f"{name} {size >> 20} MiB" for name, size in used.items()), flush=True)
        job.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--memory-trials", type=int, help="watch memory through a job of this size instead")
    options = parser.parse_args()
    watch_memory(options.memory_trials) if options.memory_trials else time_commands(options.repeats)
