"""What the commands that run until they are stopped have in common."""

import gc
import logging
import os
import signal
from enum import StrEnum
from typing import Annotated

from typer import Option

from tunefarm.core.host.environment import DAEMON_ENVIRONMENT
from tunefarm.core.host.logs import Formatter

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


LogFormatOption = Annotated[LogFormat, Option(help="The format of the log on standard error.")]
Verbose = Annotated[bool, Option("--verbose", help="Log every lease too.")]


def prepare_daemon(log_format: LogFormat = LogFormat.TEXT, verbose: bool = False) -> None:
    os.environ.update(DAEMON_ENVIRONMENT)  # gRPC and numpy read it as they are imported.
    gc.set_threshold(50_000)  # An import of many rows would otherwise spend much of its time collecting.
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(log_format is LogFormat.JSON))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for name in ("tunefarm", "tunefarm_tracker", "tunefarm_agent"):
        logging.getLogger(name).setLevel(logging.DEBUG if verbose else logging.INFO)
