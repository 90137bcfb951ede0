"""The command that registers this host's devices, and works for a tracker until it is stopped."""

import contextlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tunefarm.cli import options as o
from tunefarm.cli.daemons import STOP_SIGNALS, LogFormat, LogFormatOption, Verbose, prepare_daemon
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.home import database_in, state_folder
from tunefarm.core.host.ownership import find_owner

if TYPE_CHECKING:
    from tunefarm_agent.agent import Agent
    from tunefarm_agent.devices import LocalDevice

log = logging.getLogger(__name__)


def agent(
    tracker: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="A,B with a standby. Default: TUNEFARM_TRACKER, else the state folder's tracker."
        ),
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or replay:FILE. Default: every GPU, else the CPU.")
    ] = None,
    cores: Annotated[
        str | None, Option(help="The cores to time on, as in 0-3,8. Default: all that it may use.")
    ] = None,
    isa: Annotated[str | None, Option(help="avx512, avx2 or neon. Default: the best that this host has.")] = None,
    name: Annotated[str | None, Option(help="The name to show for this host.")] = None,
    allow_custom_kernels: Annotated[
        bool,
        Option("--allow-custom-kernels", help="Run users' own source. Its authors can then do all that you can here."),
    ] = False,
    if_busy: o.IfBusyFlag = None,
    replay_delay: Annotated[float, Option(metavar="S", help="Seconds that a replay device takes for a trial.")] = 0,
    replay_noise: Annotated[float, Option(metavar="SHARE", help="Its timing noise: 0.05 is 5%.")] = 0,
    idle_exit: Annotated[float | None, Option(metavar="S", help="Exit with 0 after this long with no work.")] = None,
    http: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve /metrics here, with no token.")] = None,
    insecure: Annotated[bool, Option("--insecure", help="Let --http listen beyond loopback.")] = False,
    token_file: o.TokenFile = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    verbose: Verbose = False,
    as_json: Annotated[bool, Option("--json", help="Print this host's devices as JSON, as it starts.")] = False,
) -> None:
    """Register this host with a tracker, and measure its kernels."""
    prepare_daemon(log_format, verbose)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until it has joined, there is nothing to hand back.
    from tunefarm.wire.tokens import given_token, stored_token
    from tunefarm_agent.agent import Agent
    from tunefarm_agent.devices import claim
    from tunefarm_agent.gpu.monitor import IfBusy
    from tunefarm_agent.metrics import serving_metrics

    if idle_exit is not None and not idle_exit > 0:
        raise InputError(f"--idle-exit is {idle_exit}; give a number of seconds above 0")
    policy = IfBusy.chosen(if_busy)
    found = [replace(one, if_busy=policy) for one in _devices(device, name, cores, isa, replay_delay, replay_noise)]
    address = tracker or os.environ.get("TUNEFARM_TRACKER") or _local_tracker(idle_exit)
    with contextlib.ExitStack() as held:
        devices = [held.enter_context(claim(one.taking_custom() if allow_custom_kernels else one)) for one in found]
        agents = [Agent(address, lambda: given_token(token_file) or stored_token(), one) for one in devices]
        if as_json:
            items = [{"id": one.description.id, "target": one.description.target.name} for one in devices]
            print(json.dumps({"items": items}), flush=True)
        if http:
            held.enter_context(serving_metrics(http, insecure, agents))
        _run(agents, idle_exit)


def _devices(
    asked: str | None, name: str | None, cores: str | None, isa: str | None, delay_s: float, noise: float
) -> list["LocalDevice"]:
    from tunefarm.formats.recordings.reading import read_recording
    from tunefarm.runtime.host import parse_cores
    from tunefarm_agent.devices import find_devices, replay_device
    from tunefarm_agent.replay import Replayed

    kind, _, file = (asked or "").partition(":")
    if kind.lower() == "replay":
        if cores or isa or not file:
            raise InputError("a replay device is named as replay:FILE, and takes neither --cores nor --isa")
        return [replay_device(Replayed(read_recording(Path(file).expanduser()), delay_s, noise), name)]
    if delay_s or noise:
        raise InputError("--replay-delay and --replay-noise are for --device replay:FILE; leave them out")
    try:
        return find_devices(asked, name, parse_cores(cores) if cores else (), isa)
    except InputError:
        raise
    except TunefarmError as error:
        raise TunefarmError(f"{error}{'' if asked else ' (or pass --device cpu)'}") from None


def _run(agents: Sequence["Agent"], idle_exit_s: float | None) -> None:
    from concurrent.futures import ThreadPoolExecutor, wait

    def stop(*_: object) -> None:
        for one in agents:
            one.stop()

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    with ThreadPoolExecutor(len(agents)) as threads:
        runs = {threads.submit(one.run): one for one in agents}
        running = set(runs)
        while running:
            ended, running = wait(running, 0.2)
            for run in ended:  # One GPU's fault leaves the others at work.
                if run.exception() and len(runs) > 1:
                    log.error("%s has left the fleet: %s", runs[run].device.description.id, run.exception())
            if idle_exit_s and running and min(runs[run].idle_s for run in running) > idle_exit_s:
                log.info("no work has come for %g s; leaving", idle_exit_s)
                idle_exit_s = None
                stop()
    for run in runs:
        run.result()


def _local_tracker(idle_exit_s: float | None) -> str:
    said, started = False, time.monotonic()
    while not (owner := find_owner(database_in(state_folder()))) or owner.embedded or not owner.address:
        if not said:
            said = True
            log.warning("no --tracker is named; waiting for one to start on %s", state_folder())
        if idle_exit_s and time.monotonic() - started > idle_exit_s:
            sys.exit(0)
        time.sleep(0.5)
    return owner.address
