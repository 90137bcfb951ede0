"""How a tracker's process stops: in good order if it can, and in any case."""

import asyncio
import faulthandler
import functools
import signal

from tunefarm.cli.daemons import STOP_SIGNALS

GRACE_S = 30.0
_STANDARD_ERROR = 2


def stop_on_signals() -> asyncio.Event:
    """Returns an event that a signal to stop sets. Such a signal also calls `exit_soon`."""
    stop = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
        # The loop hears of a signal through its own socket. This handler runs even if the loop is stuck.
        signal.signal(number, lambda *_: exit_soon())
    return stop


@functools.cache
def exit_soon() -> None:
    """If the process is still there `GRACE_S` after the first call, it logs every thread's stack and exits.

    That is as safe as a crash, which loses nothing.
    """
    faulthandler.dump_traceback_later(GRACE_S, exit=True, file=_STANDARD_ERROR)
