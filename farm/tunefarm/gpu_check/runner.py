"""The check's child, as its parent sees it. There is one at a time, since a GPU may admit only one process."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, Any

from tunefarm.core.errors import TunefarmError
from tunefarm.gpu_check.protocol import REPLY_MARK
from tunefarm_agent.gpu.monitor import BusyError, IfBusy

_START_LIMIT_S = 120.0
_EXIT_LIMIT_S = 30.0


class ChildFailedError(Exception):
    """A request failed, or its process ended. The next request gets a new process."""


class ChildHungError(ChildFailedError):
    """A request passed its time limit."""


class Runner:
    def __init__(self, ordinal: int, if_busy: IfBusy, guard_bytes: int, wrapper: Sequence[str] = ()) -> None:
        """`wrapper` is a command that the child runs under."""
        self._settings = {"ordinal": ordinal, "if_busy": if_busy, "guard_bytes": guard_bytes}
        self._command = [*wrapper, sys.executable, "-P", "-m", "tunefarm.gpu_check.child"]
        self._process: subprocess.Popen[str] | None = None
        self.output: list[str] = []
        """The lines that the latest child has written beside its replies."""

    def ask(self, call: str, limit_s: float, **arguments: object) -> Any:
        """Calls a method of the child's `RequestHandler`. A `TunefarmError` means that no child can use the GPU."""
        if not self._process:
            try:
                self._exchange(self._start(), {"call": "start", **self._settings}, _START_LIMIT_S)
            except ChildFailedError as error:
                raise TunefarmError(str(error)) from None
        assert self._process
        return self._exchange(self._process, {"call": call, **arguments}, limit_s)

    def finish(self) -> None:
        """Lets the child end by itself, so that its wrapper has the last word in `output`."""
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError, ChildHungError):
                self._process.stdin.close()
                self._next_reply(_EXIT_LIMIT_S)
        self.close()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            with contextlib.suppress(OSError):
                assert process.stdin
                process.stdin.close()

    def _start(self) -> subprocess.Popen[str]:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = self._process = subprocess.Popen(self._command, text=True, errors="replace", process_group=0, **pipes)
        self.output, self._lines = [], queue.SimpleQueue[str]()
        threading.Thread(target=_forward, args=(process.stdout, self._lines), daemon=True).start()
        return process

    def _exchange(self, process: subprocess.Popen[str], request: dict[str, object], limit_s: float) -> Any:
        try:
            with contextlib.suppress(BrokenPipeError):  # Its output then says why it ended.
                print(json.dumps(request), file=process.stdin, flush=True)
            if (reply := self._next_reply(limit_s)) is None:
                raise ChildFailedError(f"its process ended ({self._cause_of_death(process)})")
            if "error" in reply:  # It may have been a sticky error.
                raise ChildFailedError(reply["error"])
        except BaseException:
            self.close()
            raise
        if "busy" in reply:
            raise BusyError(reply["busy"])
        return reply["result"]

    def _next_reply(self, limit_s: float) -> dict[str, Any] | None:
        """Returns None if the child's output has ended."""
        give_up = time.monotonic() + limit_s
        try:
            while line := self._lines.get(timeout=max(0.0, give_up - time.monotonic())):
                if line.startswith(REPLY_MARK):
                    return dict(json.loads(line.removeprefix(REPLY_MARK)))
                if line.strip():
                    self.output.append(line.rstrip())
        except queue.Empty:
            raise ChildHungError(f"it took over {limit_s:.0f} s") from None
        return None

    def _cause_of_death(self, process: subprocess.Popen[str]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if (status := process.wait(_EXIT_LIMIT_S)) < 0:
                return (signal.strsignal(-status) or "").lower()
        return " ".join(" ".join(self.output[-8:]).split())[-800:] or "it gave no reason"


def _forward(stream: IO[str], lines: "queue.SimpleQueue[str]") -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put("")
