"""The child process that runs kernels, as its parent sees it: ask, wait with a limit, kill and replace."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from tunefarm.core.backends import CPU, Backend
from tunefarm.core.host.environment import clean_environment
from tunefarm.core.workload import Workload
from tunefarm_agent.gpu.monitor import IfBusy
from tunefarm_api.v1.fleet_pb2 import Lease, Report

_POLL_S = 0.05
_SPARE_BYTES = 4 << 30
_MAX_FILE_BYTES = 256 << 20


class ChildDiedError(Exception):
    pass


class ChildKilledError(ChildDiedError):
    """The child was ended by SIGKILL, which no faulty kernel raises."""


class ChildHungError(Exception):
    pass


class AbandonedError(Exception):
    """The answer is no longer wanted, or the child was ended from outside. It is nobody's fault."""


class Sandbox:
    """Owns the child process. Use it from one thread, since the child dies with the thread that started it."""

    def __init__(self, backend: Backend = CPU, ordinal: int = 0, if_busy: IfBusy = IfBusy.AUTO) -> None:
        self._backend, self._arguments = backend, [backend.name, str(ordinal), if_busy]
        self._custom: Workload | None = None
        self._folder = ""
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._cores: Sequence[int] = ()

    def serve(self, workload: Workload) -> None:
        """Switches to a workload. A user's kernel gets a child of its own, since it might damage others' buffers."""
        if (custom := workload if workload.custom else None) != self._custom:
            self.close()
            self._custom = custom

    def ask(self, lease: Lease, cores: Sequence[int], limit_s: float, abandon: Callable[[], bool]) -> Report:
        """Runs a lease in a child that is pinned to these cores, if any. After an error there is a new child."""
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
            report = Report.FromString(pipe.recv_bytes())
        except (EOFError, OSError):
            error = _cause_of_death(process)
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise
        if report.failure:  # It may have been a sticky error, after which every call in that process fails.
            self.close()
        return report

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any process that a kernel has started.
            process.wait()
            pipe.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, cores: Sequence[int]) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = multiprocessing.Pipe()
        threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), str(len(cores) or 1))
        self._folder = tempfile.mkdtemp(prefix="tunefarm-run-")
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunefarm_agent.child", str(theirs.fileno()), *self._arguments],
                env={**clean_environment(self._folder), **threads, "OMP_PROC_BIND": "true"},
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if self._custom else None,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the agent.
            )
        if self._custom:
            memory_bytes = self._custom.check_bytes + _SPARE_BYTES * (2 if self._backend.accelerator else 1)
            for kind, limit in ((resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_FSIZE, _MAX_FILE_BYTES)):
                with contextlib.suppress(PermissionError, ValueError):  # A lower limit is in force.
                    resource.prlimit(process.pid, kind, (limit, limit))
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
