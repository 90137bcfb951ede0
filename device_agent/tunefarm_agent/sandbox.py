"""The child process that runs kernels, as its parent sees it: ask, wait with a limit, kill and replace."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from tunefarm_api.v1.fleet_pb2 import Lease, Report

_POLL_S = 0.05


class ChildDiedError(Exception):
    pass


class ChildKilledError(ChildDiedError):
    """By SIGKILL, which no faulty kernel raises."""


class ChildHungError(Exception):
    pass


class AbandonedError(Exception):
    """The answer is no longer wanted, or the child was ended from outside. It is nobody's fault."""


class Sandbox:
    """Use it from one thread, with which the child dies."""

    def __init__(self, gpu: int | None = None) -> None:
        self._arguments = [] if gpu is None else [str(gpu)]
        self._environment = {name: value for name, value in os.environ.items() if "TOKEN" not in name}
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._cores: Sequence[int] = ()

    def ask(self, lease: Lease, cores: Sequence[int], limit_s: float, abandon: Callable[[], bool]) -> Report:
        """The report of a child that is pinned to these cores, if any. After an error there is a new child."""
        if self._child and (cores != self._cores or self._child[0].poll() is not None):
            self.close()
        process, pipe = self._child = self._child or self._start(cores)
        give_up = time.monotonic() + limit_s
        try:
            pipe.send_bytes(lease.SerializeToString())
            while not pipe.poll(_POLL_S):
                if abandon():
                    raise AbandonedError
                if time.monotonic() > give_up:
                    raise ChildHungError
            return Report.FromString(pipe.recv_bytes())
        except (EOFError, OSError):
            error = _cause_of_death(process)
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.wait()
            pipe.close()

    def _start(self, cores: Sequence[int]) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = multiprocessing.Pipe()
        threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), str(len(cores) or 1))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunefarm_agent.child", str(theirs.fileno()), *self._arguments],
                env={**self._environment, **threads, "OMP_PROC_BIND": "true"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the agent.
            )
        if cores:
            os.sched_setaffinity(process.pid, cores)
        self._cores = cores
        return process, ours


def _cause_of_death(process: subprocess.Popen[bytes]) -> Exception:
    try:
        status = process.wait(5)
    except subprocess.TimeoutExpired:
        return ChildDiedError("it closed its pipe")
    if status in (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP):
        return AbandonedError()
    if status == -signal.SIGKILL:
        return ChildKilledError("it was killed, perhaps for lack of memory")
    return ChildDiedError((signal.strsignal(-status) or "").lower() if status < 0 else f"exit status {status}")
