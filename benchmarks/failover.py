"""Times a standby's takeover while jobs run, and then checks that nothing was lost or counted twice.

python -m benchmarks.failover [--rounds 5]
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.lab import Lab, report
from tests.support.postgres import Postgres
from tunefarm.core.recording import Recorded


def time_takeover(lab, fault):
    """Returns the seconds from the fault until a client's job is accepted, and until an agent's result is stored."""
    lab.wait_for(lambda: lab.standby, 120)
    lab.await_progress()
    time.sleep(lab.rng.random())  # So that the fault comes at any moment between two heartbeats.
    started = time.monotonic()
    with fault(lab.tracker) as standby:
        recorded = standby.recorded
        lab.submit(Recorded("made_up"), "recording", 1)
        accepted_s = time.monotonic() - started
        lab.wait_for(lambda: lab.keep_jobs_running() or standby.recorded > recorded, 120)
        return accepted_s, time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of each fault")
    rounds, times = parser.parse_args().rounds, defaultdict(list)
    with contextlib.closing(Postgres()) as postgres, tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(Lab(Path(folder), postgres, seed=0, replayed_trials=100 * rounds)) as lab:
            faults = {
                "kill -9": lab.killed,
                "SIGSTOP": lab.frozen,
                "Cut off from everything": lab.isolated,
                "Cut off from the store alone": lab.cut_off_from_store,
            }
            for name, fault in [*faults.items()] * rounds:
                times[name].append(time_takeover(lab, fault))
            jobs = lab.await_jobs()
        totals, wrong = lab.audit(jobs)
    print(
        "| Fault | A job is accepted, median | At most | A result is stored, median | At most |\n|---|--:|--:|--:|--:|"
    )
    for name, pairs in times.items():
        cells = [f"{pick(column):.1f} s" for column in zip(*pairs, strict=True) for pick in (statistics.median, max)]
        print(f"| {name} | {' | '.join(cells)} |")
    sys.exit(report("postgresql", totals, wrong))


if __name__ == "__main__":
    main()
