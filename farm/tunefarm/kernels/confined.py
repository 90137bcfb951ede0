"""Runs a compiler in a private folder, with a clean environment and limits on its time, memory and output."""

import errno
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tunefarm.core.errors import DiskFullError
from tunefarm.core.host.environment import clean_environment
from tunefarm.core.trial import Measurement, Outcome

COMPILE_LIMIT_S = 60.0
OUTPUT = "kernel.out"
_LIMITS = f'ulimit -c 0; ulimit -v {4 << 20} 2>/dev/null; ulimit -f {256 << 10} 2>/dev/null; exec "$@"'
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def run_compiler(command: Sequence[str], files: Mapping[str, str], limit_s: float) -> bytes | Measurement:
    """What it wrote to `OUTPUT`, or the outcome that says why there is nothing."""
    try:
        result = _run(command, files, limit_s)
    except OSError as error:
        if error.errno not in (*_NO_ROOM, errno.EFBIG):
            raise
        raise _no_room(str(error.strerror)) from error
    for cause in map(os.strerror, _NO_ROOM):
        if isinstance(result, Measurement) and cause in result.message:
            raise _no_room(cause)
    return result


def _no_room(cause: str) -> DiskFullError:
    return DiskFullError(f"{DiskFullError.PREFIX}on {socket.gethostname()} ({cause}); free some, or set TMPDIR")


def _run(command: Sequence[str], files: Mapping[str, str], limit_s: float) -> bytes | Measurement:
    with tempfile.TemporaryDirectory(prefix="tunefarm-build-") as folder, tempfile.TemporaryFile() as log:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8", errors="replace")
        with subprocess.Popen(
            ["/bin/sh", "-c", _LIMITS, "sh", *command],
            cwd=folder,
            env=clean_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            process_group=0,
        ) as process:
            try:
                process.communicate(timeout=limit_s)  # It wakes as the pipe closes, where `wait` would poll.
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return Measurement(Outcome.COMPILE_TIMEOUT, message=f"the compiler ran for over {limit_s:g} s")
        if process.returncode == 0 and (output := Path(folder, OUTPUT)).exists():
            return output.read_bytes()
        log.seek(0)
        message = log.read(4000).decode(errors="replace").replace("\0", "").strip()
        return Measurement(
            Outcome.COMPILE_ERROR,
            message=message or f"the compiler ended with status {process.returncode} and no output",
        )
