"""The command that runs a tracker."""

import contextlib
import json
import logging
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tunefarm.cli import options as o
from tunefarm.cli.daemons import LogFormat, LogFormatOption, Verbose, prepare_daemon
from tunefarm.core.host.home import make_state_folder

if TYPE_CHECKING:
    from tunefarm_tracker.server import Settings
    from tunefarm_tracker.workers.pool import Workers

log = logging.getLogger(__name__)


def tracker(
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Port 0 takes any free one.")] = "127.0.0.1:7470",
    advertise: Annotated[
        str | None, Option(metavar="HOST:PORT", help="How other hosts reach it, for the lines that it prints.")
    ] = None,
    http: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve the web pages, /metrics and /healthz here.")
    ] = None,
    tls: Annotated[bool, Option("--tls", help="Encrypt, with a certificate that is made on first use.")] = False,
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="Encrypt, with this certificate.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="That certificate's key.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Admit only callers with a certificate from this authority.")
    ] = None,
    insecure: Annotated[bool, Option("--insecure", help="Listen beyond loopback, without encryption.")] = False,
    token_file: Annotated[
        Path | None, Option(help="An admin token to accept beside the state folder's, as is TUNEFARM_TOKEN.")
    ] = None,
    db: o.DatabaseUrl = None,
    standby: Annotated[
        bool, Option("--standby", help="Wait while another tracker serves this PostgreSQL store, and then take over.")
    ] = False,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A Ray cluster that this host is a node of. Default: a local Ray.")
    ] = None,
    check_every: Annotated[
        float, Option(metavar="S", min=0, help="How often each device times a known kernel. 0 for never.")
    ] = 600,
    explore: Annotated[
        bool,
        Option("--explore", help="Let idle devices tune shapes near those that users ask for."),
    ] = False,
    model_under_training: Annotated[
        Path | None, Option(metavar="DIR", help="A model bundle to use in place of its template's promoted model.")
    ] = None,
    output_spec_override: Annotated[
        Path | None, Option(metavar="FILE", help="Replaces that bundle's output_spec.json.")
    ] = None,
    no_inference: Annotated[bool, Option("--no-inference", help="Use no model: the analytic policy decides.")] = False,
    training_log: Annotated[Path | None, Option(metavar="FILE", help="Log every trial, in MLGO's format.")] = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    verbose: Verbose = False,
    as_json: Annotated[
        bool, Option("--json", help="Print its addresses as JSON, in place of the line to join by.")
    ] = False,
) -> None:
    """Run a tracker for agents and clients to join."""
    prepare_daemon(log_format, verbose)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until it serves, there is nothing to finish.
    sys.setswitchinterval(0.001)  # Threads that build search spaces then hold up the event loop less.
    import asyncio

    from tunefarm.wire.tokens import ensure_token, given_token
    from tunefarm_tracker.access.certificates import Identity
    from tunefarm_tracker.access.listening import Listeners
    from tunefarm_tracker.learning.policy import Policy
    from tunefarm_tracker.server import Settings
    from tunefarm_tracker.store.location import Location
    from tunefarm_tracker.workers.pool import Workers

    policy = Policy.from_flags(model_under_training, output_spec_override, not no_inference, training_log)
    folder = make_state_folder()
    identity = Identity.from_flags(folder, tls, tls_cert, tls_key, tls_client_ca)
    settings = Settings(
        Location.named(db),
        list(filter(None, (given_token(token_file), ensure_token(folder)))),
        Listeners(listen, http, advertise, identity, insecure),
        policy=policy,
        check_every_s=check_every,
        explores=explore,
        standby=standby,
    )
    with contextlib.closing(Workers(ray_address)) as workers:
        asyncio.run(_Daemon(workers, folder, as_json).run(settings))


class _Daemon:
    def __init__(self, workers: "Workers", folder: Path, as_json: bool) -> None:
        self._workers, self._folder, self._as_json = workers, folder, as_json
        self._printed = False

    async def run(self, settings: "Settings") -> None:
        import asyncio

        from tunefarm.cli.stopping import stop_on_signals

        def stop() -> None:
            if not working.cancelling():
                log.info("stopping; unfinished jobs go on when a tracker starts again")
                working.cancel()

        working = asyncio.create_task(self._work(settings))
        stop_on_signals(stop)
        with contextlib.suppress(asyncio.CancelledError):
            await working

    async def _work(self, settings: "Settings") -> None:
        if self._workers.address:
            await self._workers.start()  # A cluster that cannot be joined is better found now than by the first job.
        if settings.standby:
            from tunefarm_tracker.standby import serve_in_turn

            await serve_in_turn(settings, self._serve, self._announce_standby)
        else:
            await self._serve(settings)

    async def _serve(self, settings: "Settings") -> None:
        from tunefarm.wire.tokens import join_line, write_private
        from tunefarm_tracker.server import serve

        folder = self._folder
        async with serve(settings, self._workers) as served:
            secret = await served.access.hosts_token(folder / "agent-token")
            write_private(folder / "join", f"{join_line(served.advertised, secret)}\n".encode())
            log.info("listening on %s; the admin token is in %s", served.address, folder / "token")
            shown = secret if sys.stdout.isatty() else "..."  # Anything but a terminal may be a log.
            log.info("to register a host, paste there the line in %s", folder / "join")
            self._print_once(served.advertised, served.http, join_line(served.advertised, shown))
            await served.watch_lock()

    def _announce_standby(self, address: str, http: str | None) -> None:
        log.info("standing by on %s, while another tracker serves", address)
        self._print_once(address, http, f"standing by; give agents and clients --tracker OTHER,{address}")

    def _print_once(self, address: str, http: str | None, line: str) -> None:
        if not self._printed:
            self._printed = True
            places = {"address": address, "http": http, "join_file": str(self._folder / "join")}
            print(json.dumps(places) if self._as_json else line, flush=True)
