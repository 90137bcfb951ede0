"""Breaks a running farm in seeded ways, and then checks that nothing it acknowledged is lost or counted twice.

python -m benchmarks.faults [--faults 500] [--seed 0] [--store sqlite|postgresql]
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.lab import Lab, report
from tests.support.postgres import Postgres


def mix(postgres):
    """Returns how often each kind of fault comes in a round. Those that stop the farm for seconds are the rarer."""
    kinds = {"step_clock": 26, "cut_connections": 24, "kill_agent": 14, "kill_child": 8, "kill_ray_worker": 12}
    kinds |= {"pause_agent": 4, "kill_tracker": 4}
    if not postgres:
        return kinds | {"fill_store": 8}
    return kinds | {"restart_postgresql": 3, "make_read_only": 3, "freeze_tracker": 1, "partition_tracker": 1}


def run(folder, postgres, faults, seed):
    """Returns what was done and what went wrong. Each kind of fault comes once, and then in rounds."""
    done, kinds, started = Counter(), mix(postgres), time.monotonic()
    with contextlib.closing(Lab(folder, postgres, seed, replayed_trials=max(40, faults // 4))) as lab:
        due, last = lab.rng.sample(list(kinds), len(kinds)), started
        while done.total() < faults:
            if not done or lab.rng.random() < 0.5:  # The others come while the farm recovers from the one before.
                lab.await_progress()
            time.sleep(0.2 * lab.rng.random())
            if kind := next((kind for kind in dict.fromkeys(due) if getattr(lab, kind)()), None):
                due.remove(kind)
                done[kind.replace("_", " ")] += 1
                last = time.monotonic()
            elif done.total() >= len(kinds):  # Those that cannot come yet stay first in line.
                due += lab.rng.sample(list(kinds), sum(kinds.values()), counts=kinds.values())
            assert time.monotonic() < last + 300, f"{due} never works:\n{''.join(lab.tracker.last_lines)}"
        lab.await_progress()
        jobs = lab.await_jobs()
    totals, wrong = lab.audit(jobs)
    return {**done, **totals, "seconds": round(time.monotonic() - started)}, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="for each store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=("sqlite", "postgresql"), nargs="+", default=("sqlite", "postgresql"))
    options, failed = parser.parse_args(), False
    for store in options.store:
        with contextlib.ExitStack() as stack:
            postgres = stack.enter_context(contextlib.closing(Postgres())) if store == "postgresql" else None
            done, wrong = run(
                Path(stack.enter_context(tempfile.TemporaryDirectory())), postgres, options.faults, options.seed
            )
        failed |= report(store, done, wrong)
    sys.exit(failed)


if __name__ == "__main__":
    main()
