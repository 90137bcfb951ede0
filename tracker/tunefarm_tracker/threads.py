"""Runs blocking work off the event loop, in threads that no caller can use up and that hold up no exit."""

import asyncio
import contextlib
import contextvars
import ctypes
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, cast

from tunefarm.core.errors import TunefarmError

Result = TypeVar("Result")

caller_name: contextvars.ContextVar[str] = contextvars.ContextVar("caller_name", default="")
"""Whose share of the threads this task uses."""


class _Interrupted(BaseException):
    """Raised inside a thread that has run past its deadline."""


class Threads:
    def __init__(self, count: int, for_each_caller: int | None = None, limit_s: float | None = None) -> None:
        """Work that runs for `limit_s` is interrupted wherever it is, so it must have no side effect."""
        self._free, self._share, self._limit_s = asyncio.Semaphore(count), for_each_caller or count, limit_s
        self._shares: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._running: set[_Thread] = set()

    async def run(self, work: Callable[[], Result]) -> Result:
        """Work that has started keeps its place until it ends, even if its caller has stopped waiting."""
        loop, share = (
            asyncio.get_running_loop(),
            self._shares.setdefault(caller_name.get(), asyncio.Semaphore(self._share)),
        )
        with contextlib.ExitStack() as stack:
            for places in (share, self._free):
                await places.acquire()
                stack.callback(places.release)
            thread = _Thread(work)
            thread.start()
            self._running.add(thread)
            stack.callback(self._running.remove, thread)
            if self._limit_s:
                stack.callback(loop.call_later(self._limit_s, thread.interrupt).cancel)
            held, ended = stack.pop_all(), asyncio.wrap_future(thread.ended)
        ended.add_done_callback(lambda _: held.close())
        result, error = await asyncio.shield(ended)
        if isinstance(error, _Interrupted):
            raise TunefarmError(f"the tracker gave up on this after {self._limit_s:g} s; try a smaller workload")
        if error:
            raise error
        return cast(Result, result)

    def drain(self, wait_s: float) -> None:
        """Gives running work a while to end, and to remove its files."""
        give_up = time.monotonic() + wait_s
        for thread in list(self._running):
            thread.join(max(0, give_up - time.monotonic()))


class _Thread(threading.Thread):
    """Runs one piece of work, so that an interruption can never reach another."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="task", daemon=True)
        self._work, self._variables = work, contextvars.copy_context()
        self._working, self._changing = True, threading.Lock()
        self.ended: Future[tuple[object, BaseException | None]] = Future()

    def run(self) -> None:
        try:
            try:
                outcome: tuple[object, BaseException | None] = self._variables.run(self._work), None
            finally:
                with self._changing:
                    self._working = False
        except BaseException as error:  # noqa: BLE001 - it is raised where the work is awaited
            outcome = None, error
        self.ended.set_result(outcome)

    def interrupt(self) -> None:
        """Takes effect at the thread's next Python instruction."""
        with self._changing:
            if self._working:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Interrupted)
                )
