"""Keeps compiles off the cores where a kernel is being timed, across all of one user's processes on a host.

Each core has two lock files. A timer takes `wanted`, which turns new work away, and then `busy`, which work holds.
Every wait is bounded, since a stopped process keeps its locks, and a noisy time is better than none.
"""

import contextlib
import fcntl
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from tunefarm.core.errors import TunefarmError
from tunefarm.core.host.ownership import try_lock
from tunefarm.runtime.host import siblings

MAX_WAIT_S = 20.0
_POLL_S = 0.004


@contextlib.contextmanager
def quiet_cores(cores: Sequence[int]) -> Iterator[None]:
    """Waits for work to leave these cores and their hyper-threads, and keeps it away."""
    give_up = time.monotonic() + MAX_WAIT_S
    shared = sorted({sibling for core in cores for sibling in siblings(core)})
    with contextlib.ExitStack() as held:
        for kind, core in itertools.product(("wanted", "busy"), shared):
            file = held.enter_context(_open(f"{core}.{kind}"))
            while not try_lock(file, fcntl.LOCK_EX) and time.monotonic() < give_up:
                time.sleep(_POLL_S)
        yield


@contextlib.contextmanager
def quiet_gpu(uuid: str) -> Iterator[None]:
    """Takes turns with this user's other agents on the GPU."""
    give_up = time.monotonic() + MAX_WAIT_S
    with _open(f"{uuid}.busy") as file:
        while not try_lock(file, fcntl.LOCK_EX) and time.monotonic() < give_up:
            time.sleep(_POLL_S)
        yield


@contextlib.contextmanager
def spare_core(wait: bool = True) -> Iterator[None]:
    """Pins this thread, and the processes that it starts, to a core that no timer wants, if one can be had."""
    allowed, give_up = os.sched_getaffinity(0), time.monotonic() + (MAX_WAIT_S if wait else 0)
    while True:
        for core in sorted(allowed):
            with _open(f"{core}.wanted") as wanted:
                if not try_lock(wanted, fcntl.LOCK_SH):
                    continue
            with _open(f"{core}.busy") as busy:
                if try_lock(busy, fcntl.LOCK_EX):
                    os.sched_setaffinity(0, {core})
                    try:
                        yield
                    finally:
                        os.sched_setaffinity(0, allowed)
                    return
        if time.monotonic() >= give_up:
            break
        time.sleep(_POLL_S)
    yield


@contextlib.contextmanager
def lowest_core() -> Iterator[None]:
    """Pins this thread to the core that timers take last, and makes none of them wait."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def claim_slot(name: str) -> Iterator[int]:
    """The lowest number that no living process holds under this name."""
    for slot in itertools.count():
        with _open(f"{name}.{slot}") as file:
            if try_lock(file, fcntl.LOCK_EX):
                yield slot
                return


def _open(name: str) -> TextIO:
    folder = Path(tempfile.gettempdir(), f"tunefarm-{os.getuid()}")
    for _ in range(3):  # A cleaner of temporary files may remove the folder at any moment.
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise TunefarmError(f"{folder} belongs to another user; remove it, or set TMPDIR to another folder")
            return (folder / name).open("a")
    raise TunefarmError(f"cannot keep lock files in {folder}; set TMPDIR to another folder")
