"""Standard streams that may be closed, full or broken. A write to them never raises, so no work is cut short."""

import errno
import io
import os
import select
import sys
from typing import Any, TextIO

from tunefarm.core.errors import TunefarmError


class OutputLostError(TunefarmError):
    def __init__(self, cause: OSError) -> None:
        reason = "it is closed" if cause.errno == errno.EBADF else cause.strerror
        super().__init__(f"cannot write the result to standard output ({reason}); send it somewhere else")
        self.reader_left = cause.errno == errno.EPIPE


class _Messages(io.FileIO):
    """Drops what cannot be written, and tries again with the next message."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            while (count := super().write(data)) is None:  # Another process made the descriptor non-blocking.
                select.select([], [self], [])
        except OSError as error:
            self.failure = error
            return len(data)
        return count


class _Results(_Messages):
    """Writes nothing after a failure, so that a result never has a gap."""

    def write(self, data: Any) -> int:
        return len(data) if self.failure else super().write(data)


class _Closed(_Messages):
    """Its descriptor is the null device, which child processes can write to."""

    def write(self, data: Any) -> int:
        self.failure = OSError(errno.EBADF, "closed")
        return len(data)


def guard_streams() -> None:
    """Call it before any file is opened, since that would take a closed stream's number."""
    closed = []
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
        closed.append(number)
    os.close(number)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    sys.stdout = _text((_Closed if 1 in closed else _Results)(1, "w", closefd=False), sys.stdout)
    sys.stderr = _text(_Messages(2, "w", closefd=False), sys.stderr)


def _text(file: _Messages, old: TextIO | None) -> TextIO:
    by_line = not isinstance(old, io.TextIOWrapper) or old.line_buffering or old.write_through
    encoding = old.encoding if old else None
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=by_line)


def check_output() -> None:
    """Raises unless all that was printed has been written."""
    sys.stdout.flush()
    file = getattr(sys.stdout.buffer, "raw", None)
    if isinstance(file, _Messages) and file.failure:
        raise OutputLostError(file.failure)
