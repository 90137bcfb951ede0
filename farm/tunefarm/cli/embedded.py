"""The embedded farm's process: a tracker and this host's agents, which exit soon after their last client and job.

If it cannot start, it says why on standard output, for the client that started it.
"""

import asyncio
import contextlib
import fcntl
import os
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TextIO

from tunefarm.cli.daemons import prepare_daemon
from tunefarm.cli.stopping import exit_soon, stop_on_signals
from tunefarm.client.embedded import CLIENTS_LOCK
from tunefarm.core.errors import TunefarmError
from tunefarm.core.host.home import make_state_folder
from tunefarm.core.host.ownership import try_lock
from tunefarm.core.target import Target
from tunefarm.runtime.host import usable_cores
from tunefarm.wire.tokens import ensure_token
from tunefarm_agent.agent import Agent
from tunefarm_agent.devices import LocalDevice, find_cpu, find_gpus
from tunefarm_agent.gpu.monitor import IfBusy
from tunefarm_tracker.fleet.embedded_host import EmbeddedHost
from tunefarm_tracker.server import Settings, Tracker, serve
from tunefarm_tracker.store.location import Location
from tunefarm_tracker.workers.pool import MIN_WORK_S, Workers

_LINGER_S = 1.5
# Ray's start takes some ten seconds of processor time, and threads keep a few cores just as busy.
_FEW_CORES, _LONG_JOB_S = 4, 120


class LocalAgent:
    """An agent that starts when a job or `devices` first needs it, so that a query pays for no self-test."""

    def __init__(self, device: LocalDevice, token: str) -> None:
        self.address, self._device, self._token = "", device, token
        self._thread, self._starting = ThreadPoolExecutor(1, "agent"), threading.Lock()
        self._running: tuple[Agent, Future[None]] | None = None

    def start(self) -> None:
        with self._starting:
            if self._running is None or self._running[1].done():
                agent = Agent(self.address, lambda: self._token, self._device)
                self._running = agent, self._thread.submit(agent.run)
            agent, ended = self._running
        while not agent.joined.wait(0.02):
            if ended.done():
                raise ended.exception() or TunefarmError("the embedded farm is stopping; try again")

    def stop(self) -> None:
        if self._running:
            self._running[0].stop()
        self._thread.shutdown()


async def _until_idle(tracker: Tracker, clients: TextIO) -> None:
    """Waits for a signal, or until the farm is idle, in which case it returns holding the clients' lock."""
    stop, used = asyncio.Event(), time.monotonic()
    stop_on_signals(stop.set)
    while not stop.is_set():
        await asyncio.sleep(0.1)
        if tracker.busy or not try_lock(clients, fcntl.LOCK_EX):
            used = time.monotonic()
        elif time.monotonic() - used > _LINGER_S or tracker.jobs.lacks_compiler:  # The next client may bring one.
            return
        else:
            fcntl.flock(clients, fcntl.LOCK_UN)


def _local_devices() -> tuple[list[LocalDevice], str]:
    """Returns the first GPU of each model and then the CPU, and what is wrong with the GPUs if they cannot be used."""
    firsts: dict[Target, LocalDevice] = {}
    try:
        for gpu in find_gpus():
            # Whoever holds an exclusive GPU is likely to be the client, which would then wait for itself.
            firsts.setdefault(gpu.description.target, replace(gpu, if_busy=IfBusy.chosen(), waits_if_locked_out=False))
    except TunefarmError as error:
        return [find_cpu()], str(error)
    return [*firsts.values(), find_cpu()], ""


async def _run(workers: Workers) -> None:
    folder, (devices, trouble) = make_state_folder(), _local_devices()
    token, devices = ensure_token(folder), [device.taking_custom() for device in devices]
    with (folder / CLIENTS_LOCK).open("a") as clients:
        agents = {device.description: LocalAgent(device, token) for device in devices}
        embedded_host = EmbeddedHost({device: agent.start for device, agent in agents.items()}, trouble)
        async with serve(Settings(Location.default(), [token], embedded_host=embedded_host), workers) as tracker:
            for agent in agents.values():
                agent.address = tracker.address
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            await _until_idle(tracker, clients)
            exit_soon()
            await tracker.jobs.close()
            await asyncio.gather(*(asyncio.to_thread(agent.stop) for agent in agents.values()))


def main() -> None:
    prepare_daemon()
    try:
        small = usable_cores() <= _FEW_CORES
        with contextlib.closing(Workers(min_work_s=_LONG_JOB_S if small else MIN_WORK_S)) as workers:
            asyncio.run(_run(workers))
    except TunefarmError as error:
        print(error)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
