"""The commands that run a tracker or an agent until they are stopped."""

import contextlib
import logging
import os
import signal
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from tunefarm.cli import options as o
from tunefarm.client.embedded import DAEMON_ENVIRONMENT
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.home import database_in, find_owner, make_state_folder, state_folder

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def prepare_daemon() -> None:
    os.environ.update(DAEMON_ENVIRONMENT)  # gRPC and numpy read it as they are imported.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for name in ("tunefarm", "tunefarm_tracker", "tunefarm_agent"):
        logging.getLogger(name).setLevel(logging.INFO)


def tracker(
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Port 0 takes any free one.")] = "127.0.0.1:7470",
    db: Annotated[str | None, Option(metavar="URL", help="sqlite:///PATH. Default: in the state folder.")] = None,
    insecure: Annotated[bool, Option("--insecure", help="Listen beyond loopback, without encryption.")] = False,
    token_file: Annotated[
        Path | None, Option(help="A token to accept beside the state folder's, as is TUNEFARM_TOKEN.")
    ] = None,
    model_under_training: Annotated[
        Path | None, Option(metavar="DIR", help="A model bundle to use in place of its family's promoted model.")
    ] = None,
    output_spec_override: Annotated[
        Path | None, Option(metavar="FILE", help="Replaces that bundle's output_spec.json.")
    ] = None,
    no_inference: Annotated[bool, Option("--no-inference", help="Use no model: the analytic policy decides.")] = False,
    training_log: Annotated[Path | None, Option(metavar="FILE", help="Log every trial, in MLGO's format.")] = None,
) -> None:
    """Run a tracker for agents and clients to join."""
    prepare_daemon()
    import asyncio

    from tunefarm.wire.tokens import ensure_token, given_token
    from tunefarm_tracker.policy import Policy
    from tunefarm_tracker.server import Settings, serve
    from tunefarm_tracker.store.database import database_path
    from tunefarm_tracker.workers import Workers

    policy = Policy.from_flags(model_under_training, output_spec_override, not no_inference, training_log)
    folder = make_state_folder()
    tokens = list(filter(None, (given_token(token_file), ensure_token(folder))))
    settings = Settings(
        database_in(folder) if db is None else database_path(db), tokens, listen, insecure, policy=policy
    )

    async def run(workers: Workers) -> None:
        stop = asyncio.Event()
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serve(settings, workers) as served:
            logging.getLogger(__name__).info("listening on %s; the token is in %s", served.address, folder / "token")
            await stop.wait()

    with contextlib.closing(Workers()) as workers:
        asyncio.run(run(workers))


def agent(
    tracker: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Default: TUNEFARM_TRACKER, else the state folder's tracker.")
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or replay:FILE. Default: every GPU, else the CPU.")
    ] = None,
    cores: Annotated[
        str | None, Option(help="The cores to time on, as in 0-3,8. Default: all that it may use.")
    ] = None,
    isa: Annotated[str | None, Option(help="avx512, avx2 or neon. Default: the best that this host has.")] = None,
    name: Annotated[str | None, Option(help="The name to show for this host.")] = None,
    replay_delay: Annotated[float, Option(metavar="S", help="Seconds that a replay device takes for a trial.")] = 0,
    replay_noise: Annotated[float, Option(metavar="SHARE", help="The spread of its times: 0.05 is 5%.")] = 0,
    token_file: o.TokenFile = None,
) -> None:
    """Register this host with a tracker, and measure the kernels that it sends."""
    prepare_daemon()
    from concurrent.futures import ThreadPoolExecutor, as_completed

    from tunefarm.formats.recordings import read_recording
    from tunefarm.runtime.host import parse_cores
    from tunefarm.wire.tokens import given_token, stored_token
    from tunefarm_agent.agent import Agent
    from tunefarm_agent.devices import claim, find_devices, replay_device
    from tunefarm_agent.replay import Replayed

    kind, _, file = (device or "").partition(":")
    if kind.lower() == "replay":
        if cores or isa or not file:
            raise InputError("a replay device is named as replay:FILE, and takes neither --cores nor --isa")
        devices = [replay_device(Replayed(read_recording(Path(file).expanduser()), replay_delay, replay_noise), name)]
    elif replay_delay or replay_noise:
        raise InputError("--replay-delay and --replay-noise are for --device replay:FILE; leave them out")
    else:
        try:
            devices = find_devices(device, name, parse_cores(cores) if cores else (), isa)
        except InputError:
            raise
        except TunefarmError as error:
            raise TunefarmError(f"{error}{'' if device else ' (or pass --device cpu)'}") from None
    address = tracker or os.environ.get("TUNEFARM_TRACKER") or _local_tracker()
    with contextlib.ExitStack() as claims, ThreadPoolExecutor(len(devices)) as threads:
        agents = [
            Agent(address, lambda: given_token(token_file) or stored_token(), claims.enter_context(claim(one)))
            for one in devices
        ]

        def stop(*_: object) -> None:
            for one in agents:
                one.stop()

        for number in STOP_SIGNALS:
            signal.signal(number, stop)
        running = {threads.submit(one.run): own.description.id for one, own in zip(agents, devices, strict=True)}
        for ended in as_completed(running):  # One GPU's fault leaves the others at work.
            if ended.exception() and len(running) > 1:
                logging.getLogger(__name__).error("%s has left the fleet: %s", running[ended], ended.exception())
        for ended in running:
            ended.result()


def _local_tracker() -> str:
    said = False
    while not (owner := find_owner(database_in(state_folder()))) or owner.embedded or not owner.address:
        if not said:
            said = True
            logging.getLogger(__name__).warning("no --tracker is named; waiting for one to start on %s", state_folder())
        time.sleep(0.5)
    return owner.address
