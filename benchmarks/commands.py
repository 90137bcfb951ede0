"""Times whole commands, and watches the farm's memory through a long job.

python -m benchmarks.commands [--memory-trials 3000]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import tunefarm
from benchmarks.waiting import await_exit
from tunefarm.core.host.home import database_in
from tunefarm.core.host.ownership import find_owner

BERT = ("bmm", "16", "384", "384", "64")


def seconds_for(*words):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tunefarm", *words], check=True, capture_output=True)
    return time.perf_counter() - started


@contextlib.contextmanager
def empty_state():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEFARM_HOME"] = folder
        yield Path(folder)
        await_exit(Path(folder))


def time_commands(repeats):
    times = {
        "tune, 128 trials, empty state folder": [],
        "tune, no budget, empty state folder": [],
        "query, no farm running": [],
        "query, a farm running": [],
    }
    tunes, frees, colds, warms = times.values()
    for _ in range(repeats):
        with empty_state() as home:
            tunes.append(seconds_for("tune", *BERT, "--trials", "128"))
        with empty_state() as home:
            frees.append(seconds_for("tune", *BERT))
            await_exit(home)
            colds.append(seconds_for("query", *BERT, "--exact"))
            with tunefarm.connect():
                warms.append(seconds_for("query", *BERT, "--exact"))
    for name, seconds in times.items():
        print(f"{name}: median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")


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
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-trials", type=int, help="watch memory through a job of this size instead")
    options = parser.parse_args()
    watch_memory(options.memory_trials) if options.memory_trials else time_commands(options.repeats)
