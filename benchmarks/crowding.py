"""Times queries and submits on a tracker that is full or busy, over real gRPC on loopback.

python -m benchmarks.crowding [--only nearest queued importing] [--store postgresql]
"""

import asyncio
import contextlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.load import TOKEN, Farm, run_parts  # isort: skip - it sets the environment

import numpy as np

import tunefarm
from benchmarks.imports import write_cache
from tests.support.entries import store_entries
from tunefarm.client.admin import Admin
from tunefarm.runtime.host import cpu_target
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location

PAUSE_S = 0.02


def products(seed):
    """Different products of one kind, so that every entry is a possible neighbour of every query."""
    rng, seen = random.Random(seed), set()
    while True:
        if (sizes := tuple(round(2 ** rng.uniform(4, 10)) for _ in range(3))) not in seen:
            seen.add(sizes)
            yield tunefarm.matmul(*sizes)


def filled(url, workloads):
    async def store(database):
        await database.write(store_entries, workloads, cpu_target())

    with contextlib.closing(Database(Location.named(url))) as database:
        asyncio.run(store(database))
    return url


def timed_ms(call, *arguments, **options):
    started = time.perf_counter()
    answer = call(*arguments, **options)
    return 1000 * (time.perf_counter() - started), answer


def report(what, times_ms):
    median, p99, most = np.percentile(times_ms, (50, 99, 100))
    print(f"{what}: median {median:.1f} ms, p99 {p99:.1f} ms, slowest {most:.0f} ms, of {len(times_ms)}", flush=True)


def nearest(stack, new_store, _, entries=100_000):
    workloads = products(0)
    farm = Farm(stack, filled(new_store(), list(itertools.islice(workloads, entries))))
    first_ms, _ = timed_ms(farm.client.query, next(workloads))
    timed = [timed_ms(farm.client.query, one) for one in itertools.islice(workloads, 2000)]
    assert sum(answer.match == "nearest" for _, answer in timed) >= 0.99 * len(timed)
    print(f"the first query, which builds the index, took {first_ms:.0f} ms")
    for match in sorted({answer.match for _, answer in timed}):  # A neighbour that does not suit gives a prediction.
        report(f"{match} answer with {entries:,} entries", [ms for ms, answer in timed if answer.match == match])


def probe(farm, what, tuned, untuned, going_on):
    """Another user queries, submits and cancels in turn. Their jobs are for a target that has no device."""
    times_ms = {"exact query": [], "nearest query": [], "submit": []}
    while going_on():
        times_ms["exact query"].append(timed_ms(farm.client.query, random.choice(tuned))[0])
        times_ms["nearest query"].append(timed_ms(farm.client.query, next(untuned))[0])
        submit_ms, job = timed_ms(farm.client.submit, next(untuned), target="v100", trials=1)
        times_ms["submit"].append(submit_ms)
        job.cancel()
        time.sleep(PAUSE_S)
    for name, own in times_ms.items():
        report(f"{name} {what}", own)


def command(stack, farm, *words, token=TOKEN):
    home = stack.enter_context(tempfile.TemporaryDirectory())
    environment = {**os.environ, "TUNEFARM_HOME": home, "TUNEFARM_TOKEN": token, "TUNEFARM_TRACKER": farm.address}
    process = subprocess.Popen([sys.executable, "-m", "tunefarm", *words], env=environment, stdout=subprocess.DEVNULL)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def queued(stack, new_store, _, jobs=1000, seconds=90):
    workloads = products(0)
    farm = Farm(stack, filled(new_store(), tuned := list(itertools.islice(workloads, 1000))))
    with Admin(farm.address, TOKEN) as admin:
        token = admin.create_token("submitter", "crowd")[1]
    with tunefarm.connect(farm.address, token=token) as crowd:
        for workload in itertools.islice(workloads, jobs):
            crowd.submit(workload, trials=8)
    command(stack, farm, "agent", "--device", "cpu")
    end = time.monotonic() + seconds
    probe(farm, f"as the first device joins {jobs:,} queued jobs", tuned, workloads, lambda: time.monotonic() < end)
    print(f"meanwhile, {farm.metric('tunefarm_trials_total'):.0f} trials ended")


def importing(stack, new_store, _, rows=1_000_000):
    workloads = products(0)
    farm = Farm(stack, filled(new_store(), tuned := list(itertools.islice(workloads, 1000))))
    write_cache(path := Path(stack.enter_context(tempfile.TemporaryDirectory()), "cache.json"), rows)
    started, process = time.monotonic(), command(stack, farm, "import", path)
    probe(farm, f"during an import of {rows:,} rows", tuned, workloads, lambda: process.poll() is None)
    assert process.returncode == 0
    print(f"the import took {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    run_parts(__doc__, nearest, queued, importing)
