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
    """When this block or this process ends, so do the grandchildren that it has now, and the folder goes."""
    stats = {int(path.name): stat for path in Path("/proc").glob("[0-9]*") if (stat := _stat(path.name))}
    children = {pid for pid, (parent, _) in stats.items() if parent == os.getpid()}
    # With its start time, a process is not mistaken for a later one that got its id.
    helpers = [f"{pid}:{started}" for pid, (parent, started) in stats.items() if parent in children]
    command = [sys.executable, "-I", "-S", __file__, str(folder), *helpers]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield


def _stat(pid: str) -> tuple[int, str] | None:
    """A process's parent and start time."""
    try:
        fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return int(fields[1]), fields[19].decode()


if __name__ == "__main__":
    sys.stdin.read()
    for pid, _, started in (helper.partition(":") for helper in sys.argv[2:]):
        if (stat := _stat(pid)) and stat[1] == started:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
