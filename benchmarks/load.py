"""Loads a tracker over real gRPC on loopback. Its devices replay a made-up recording.

python -m benchmarks.load [--only overhead scaling crowd queries] [--store postgresql]
"""

import argparse
import asyncio
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

os.environ.update(OPENBLAS_NUM_THREADS="1", GRPC_ENABLE_FORK_SUPPORT="0")

import numpy as np
import psutil

import tunefarm
from benchmarks.learning_cost import fill
from benchmarks.made_up import write_recording
from tests.support.commands import free_port
from tests.support.postgres import Postgres
from tests.support.programs import until
from tests.support.scraping import fetch, total
from tunefarm.formats.recordings.reading import read_recording
from tunefarm_agent.agent import Agent
from tunefarm_agent.devices import find_cpu, replay_device
from tunefarm_agent.replay import Replayed
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location

TOKEN = "a-token-for-the-load-benchmark"


class Farm:
    """A tracker in a process of its own, and agents as threads of this one, each with its own connection."""

    def __init__(self, stack, url, prepared=False):
        self._stack, self.address, self._http, self.agents = (
            stack,
            f"127.0.0.1:{free_port()}",
            f"127.0.0.1:{free_port()}",
            [],
        )
        home = stack.enter_context(tempfile.TemporaryDirectory())
        command = [sys.executable, "-m", "benchmarks.prepared_tracker" if prepared else "tunefarm", "tracker"]
        command += ["--listen", self.address, "--http", self._http, "--db", url]
        environment = {**os.environ, "TUNEFARM_HOME": home, "TUNEFARM_TOKEN": TOKEN}
        self.process = stack.enter_context(
            psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        stack.callback(self.process.terminate)
        until(Path(home, "join").exists)
        self.client = stack.enter_context(tunefarm.connect(self.address, token=TOKEN))
        self._threads = stack.enter_context(ThreadPoolExecutor(10_000))

    def grow_to(self, count, device):
        while len(self.agents) < count:
            own = replace(device, description=replace(device.description, id=f"device-{len(self.agents)}"))
            self.agents.append(agent := Agent(self.address, lambda: TOKEN, own))
            self._threads.submit(agent.run)
            self._stack.callback(agent.stop)
        until(lambda: all(agent.joined.is_set() for agent in self.agents))

    def metric(self, name, **labels):
        return total(fetch(f"http://{self._http}/metrics", TOKEN), name, **labels)


def overhead(stack, new_store, recording):
    farm = Farm(stack, new_store(), prepared=True)
    farm.grow_to(1, replay_device(Replayed(recording)))
    times_ms = [farm.client.tune(recording.workload, trials=2000).spent_s / 2 for _ in range(3)]
    print(f"the farm's own time for a trial, with one device: {', '.join(f'{one:.2f}' for one in times_ms)} ms")


def scaling(stack, new_store, recording):
    farm = Farm(stack, new_store())
    farm.grow_to(1, device := replay_device(Replayed(recording, delay_s=2)))
    farm.client.tune(recording.workload, trials=1)  # Ray starts.
    for count in (1, 4, 16, 64):
        farm.grow_to(count, device)
        rate = 15 * count / farm.client.tune(recording.workload, trials=15 * count, remeasure=True).spent_s
        print(
            f"{count} devices at 2 s a trial: {rate:.2f} trials a second, {2 * rate / count:.1%} of linear", flush=True
        )


def crowd(stack, new_store, recording, devices=500, trials=100_000):
    farm = Farm(stack, new_store(), prepared=True)
    farm.grow_to(devices, replay_device(Replayed(recording, delay_s=0.25)))
    started, job, sizes = sum(farm.process.cpu_times()[:2]), farm.client.submit(recording.workload, trials=trials), []
    for mark in range(trials // 10, trials + 1, trials // 10):
        until(lambda mark=mark: time.sleep(1) or farm.metric("tunefarm_trials_total") >= mark)
        sizes.append(farm.process.memory_info().rss >> 20)
    result, cpu_s = job.wait(), sum(farm.process.cpu_times()[:2]) - started
    lost = farm.metric("tunefarm_leases_ended_total", end="lost")
    print(f"{devices} agents: {result.outcomes} at {trials / result.spent_s:.0f} a second; {lost:.0f} leases lost")
    print(f"the tracker's processor time for a trial: {1000 * cpu_s / trials:.2f} ms; MiB after each tenth: {sizes}")


def queries(stack, new_store, _):
    async def store(database, trials):
        await database.write(fill, trials // 500, 500)

    workload, farms = tunefarm.bmm(2, 64, 64, 64), {}
    for trials in (100_000, 1_000_000):
        with contextlib.closing(Database(Location.named(url := new_store()))) as database:
            asyncio.run(store(database, trials))
        farm = farms[trials] = Farm(stack, url, prepared=True)
        farm.grow_to(1, find_cpu())
        farm.client.tune(workload, trials=1)
    times_ms = {trials: [] for trials in farms}
    for _ in range(25):  # The trackers take turns, with 200 queries each.
        for trials, farm in (pair for pair in farms.items() for _ in range(200)):
            started = time.perf_counter()
            farm.client.query(workload, exact=True)
            times_ms[trials].append(1000 * (time.perf_counter() - started))
    for trials, own in times_ms.items():
        median, p99 = np.percentile(own, (50, 99))
        print(f"exact query, {trials:,} trials stored: median {median:.2f} ms, p99 {p99:.2f} ms")


def run_parts(description, *offered):
    parts = {part.__name__: part for part in offered}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--store", choices=("sqlite", "postgresql"), default="sqlite")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with contextlib.ExitStack() as outer:
        folder = outer.enter_context(tempfile.TemporaryDirectory())
        postgres = outer.enter_context(contextlib.closing(Postgres())) if options.store == "postgresql" else None
        recording = read_recording(write_recording(folder, 6))

        def new_store():
            return postgres.new_database() if postgres else f"sqlite:///{tempfile.mkdtemp(dir=folder)}/farm.db"

        for name in options.only:
            with contextlib.ExitStack() as stack:
                parts[name](stack, new_store, recording)


if __name__ == "__main__":
    run_parts(__doc__, overhead, scaling, crowd, queries)
