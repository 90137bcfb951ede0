"""How a tracker's process stops: in good order if it can, and in any case."""

import asyncio
import faulthandler
import functools
import signal
from collections.abc import Callable

from tunefarm.cli.daemons import STOP_SIGNALS

GRACE_S = 30.0
_STANDARD_ERROR = 2


def stop_on_signals(stop: Callable[[], None]) -> None:
    """Makes a signal to stop call `exit_soon` at once, and `stop` in the running loop."""
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop)
        # The loop hears of a signal through its own socket. This handler runs even if the loop is stuck.
        signal.signal(number, lambda *_: exit_soon())


@functools.cache
def exit_soon() -> None:
    """If the process is still there `GRACE_S` after the first call, it logs every thread's stack and exits.

    That is as safe as a crash, which loses nothing.
    """
    faulthandler.dump_traceback_later(GRACE_S, exit=True, file=_STANDARD_ERROR)
