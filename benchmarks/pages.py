"""Times each web page with a million made-up trials stored: half in one job, and half in 2,000 tuned workloads.

The cache has 100,000 more entries and 10,000 imported schedules, and 1,000 jobs are queued.

python -m benchmarks.pages [--trials 1000000] [--entries 100000]
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
import urllib.request

from sqlalchemy import select

import tunefarm
from benchmarks.commands import empty_state
from benchmarks.waiting import await_exit
from tunefarm.client.admin import Admin
from tunefarm.core.gpus import catalogued
from tunefarm.core.host.home import database_in
from tunefarm.core.sharing import SharedSchedule
from tunefarm.core.target import Problem
from tunefarm.runtime.host import cpu_target
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location
from tunefarm_tracker.store.tables import imported_schedules, problems

WORKLOADS, QUEUED, IMPORTED_SCHEDULES = 2000, 1000, 10_000


def crowd(connection, job, entry, count):
    for number in range(count):
        problem = Problem(tunefarm.matmul(1 + number % 500, 65 + number // 500, 128), cpu_target())
        problems.save_problem(connection, problem, entry["template"])
        connection.execute(
            schema.entries.insert(), entry | {"problem": problem.key, "updated_unix_s": stamp(connection)}
        )
    for number in range(IMPORTED_SCHEDULES):
        workload = tunefarm.matmul(1 + number % 500, 65 + number // 500, 256)
        shared = SharedSchedule(workload, catalogued("v100"), entry["template"], entry["version"], (entry["config"],))
        imported_schedules.add(connection, [shared], "owner")
    queued = job | {"state": "queued", "problem": None, "best": None, "target": "v100"}
    rows = [queued | {"id": f"queued-{at}", "request_id": f"queued-{at}", "number": 2 + at} for at in range(QUEUED)]
    connection.execute(schema.jobs.insert(), rows)


def multiply(connection, count, entries):
    """Copies one real job's rows. The long job is the newest, so it is on the first page."""
    rng = random.Random(0)
    connection.exec_driver_sql("PRAGMA cache_size = -2000000")  # Only the filling has it.
    (job,), (entry,), trials = (
        [dict(row) for row in connection.execute(select(table)).mappings()]
        for table in (schema.jobs, schema.entries, schema.trials)
    )
    crowd(connection, job, entry, entries)
    for number in range(WORKLOADS + 1):
        problem = Problem(tunefarm.matmul(65 + number, 64, 64), cpu_target())
        own, size = {"problem": problem.key}, count // 2 if number == WORKLOADS else count // 2 // WORKLOADS
        problems.save_problem(connection, problem, entry["template"])
        made = {
            "id": f"job-{number}",
            "number": 2 + QUEUED + number,
            "request_id": str(number),
            "workload": problem.workload.to_spec(),
        }
        connection.execute(schema.jobs.insert(), job | own | made)
        connection.execute(schema.entries.insert(), entry | own | {"updated_unix_s": stamp(connection)})
        for start in range(0, size, 10_000):
            rows = [rng.choice(trials) | own for _ in range(min(10_000, size - start))]
            for at, row in enumerate(rows, start):
                row.update(
                    job=made["id"],
                    schedule=f"{rng.getrandbits(256):064x}",
                    latency_us=row["latency_us"] * (1 + rng.random()),
                )
                row.update(finished_unix_s=row["finished_unix_s"] + at)
                row.update(
                    {"outcome": "crashed", "latency_us": None, "samples_us": [], "message": "made up"}
                    if at % 10 == 9
                    else {}
                )
                del row["id"]
            connection.execute(schema.trials.insert(), rows)
    return made["id"], problem.key


async def fill(home, count, entries):
    with contextlib.closing(Database(Location(database_in(home)))) as database:
        return await database.write(multiply, count, entries)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--entries", type=int, default=100_000)
    count, entries = (given := parser.parse_args()).trials, given.entries
    with empty_state() as home:
        with tunefarm.connect() as farm:
            farm.tune(tunefarm.matmul(64, 64, 64), trials=40)
        await_exit(home)
        job, key = asyncio.run(fill(home, count, entries))
        with Admin(None, None) as admin:
            link = admin.open_dashboard(0)[0]
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            browser.open(link).read()
            print("| Page | First | Median | Longest |\n|---|--:|--:|--:|")
            paths = [
                "/",
                "/jobs",
                f"/jobs/{job}",
                f"/jobs/{job}?after={count * 9 // 10}",
                f"/jobs?before={QUEUED}",
                "/cache",
                f"/cache?from={entries}",
                "/cache?q=matmul+768",
                "/cache?q=bmm+1+128+128+128",
                "/cache?imported=schedules",
                "/cache?imported=trials",
            ]
            for path in (*paths, f"/cache/{key}", "/model", "/roofline"):
                times_ms = []
                for _ in range(20):
                    started = time.perf_counter()
                    browser.open(link.partition("/login")[0] + path).read()
                    times_ms.append(1000 * (time.perf_counter() - started))
                print(f"| {path[:32]} | {times_ms[0]:.0f} | {statistics.median(times_ms):.0f} | {max(times_ms):.0f} |")


if __name__ == "__main__":
    main()
