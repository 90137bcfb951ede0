"""A small process that clears up after Ray, even if the tracker is killed.

Left alone, two of Ray's helpers outlive a killed tracker by a minute, and its folder stays for good.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def clearing_up(folder: Path) -> Iterator[None]:
    """When this block or this process ends, so do the helpers that log into the folder, and the folder goes."""
    command = [sys.executable, "-I", "-S", __file__, str(folder.resolve())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield


def _end_writers(folder: str) -> None:
    """Kills Ray's helpers. They lose their name and parent, so they are found by their open logs in the folder."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            renamed = (process / "cmdline").read_bytes().startswith(b"ray::")
            files = (process / "fd").iterdir() if renamed else [process / "fd/2"]
            if any(Path(os.path.realpath(file)).is_relative_to(folder) for file in files):
                os.kill(int(process.name), signal.SIGKILL)


if __name__ == "__main__":
    sys.stdin.read()
    _end_writers(sys.argv[1])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
