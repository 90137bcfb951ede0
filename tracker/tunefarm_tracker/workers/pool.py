"""Runs functions on Ray. No other module imports it, and it starts only when there is something to tune."""

import asyncio
import contextlib
import functools
import logging
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from tunefarm.core.errors import TunefarmError
from tunefarm.runtime.cores import lowest_core, spare_core
from tunefarm.runtime.host import usable_cores
from tunefarm.wire.address import Address
from tunefarm_tracker.threads import Threads
from tunefarm_tracker.workers import ray_settings
from tunefarm_tracker.workers.janitor import clearing_up

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)

_LONGEST_TEMP_PATH = 20  # Ray puts sockets deep inside this folder, and their paths may have 107 bytes.
CALLER_THREADS, THREADS_FOR_EACH_CALLER = 16, 4
CALLER_LIMIT_S = 90.0  # A compiler has 60 s.
MIN_WORK_S = 10.0
_DRAIN_S = 5.0


class RayFailedError(TunefarmError):
    pass


class Workers:
    def __init__(self, address: str | None = None, min_work_s: float = MIN_WORK_S) -> None:
        """With an address it joins that cluster, and otherwise starts a Ray of its own.

        A search does without Ray unless it has `min_work_s` left.
        """
        self._min_work_s = min_work_s
        self.address = Address.parse(address) if address else None
        self.count = usable_cores()
        self._remote: Future[Any] | None = None
        self._closing, self._thread = threading.Event(), threading.Thread()
        self._waits: set[asyncio.Timeout] = set()
        self._before_ray = Threads(min(32, self.count + 4))
        self._for_callers = Threads(CALLER_THREADS, THREADS_FOR_EACH_CALLER, CALLER_LIMIT_S)

    def launch(self) -> None:
        if self._remote is None or (self._remote.done() and self._remote.exception()):
            self._remote = self._launch()

    def expect(self, work_s: float) -> None:
        """Starts Ray if a job has enough work left to repay that. No job waits for it."""
        if work_s > self._min_work_s and self._remote is None:
            self.launch()
            if self._remote:
                self._remote.add_done_callback(_warn_if_failed)

    async def start(self) -> None:
        self.launch()
        assert self._remote
        await asyncio.wrap_future(self._remote)

    async def run(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Runs on Ray once `start` has finished, and until then in a thread of this process."""
        return await self._run(function, args, kwargs, aside=False)

    async def run_for_caller(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Runs a task that a caller is waiting for, in this process. It waits for no job's task and for no core."""
        return await self._for_callers.run(functools.partial(function, *args, **kwargs))

    async def run_aside(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Runs a long task. It takes none of the slots that jobs use, and no device waits for it to leave a core."""
        return await self._run(function, args, kwargs, aside=True)

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        for threads in (self._before_ray, self._for_callers):
            threads.drain(_DRAIN_S / 2)

    async def _run(
        self, function: Callable[..., Result], args: tuple[Any, ...], kwargs: dict[str, Any], aside: bool
    ) -> Result:
        remote, task = self._remote, (function, args, kwargs)
        if remote is None or not remote.done() or remote.exception():
            result: Result | TunefarmError = await self._before_ray.run(
                functools.partial(_call, *task, aside, _release())
            )
        else:
            try:
                result = await self._on_ray(remote, *task, aside=aside)
            except RayFailedError:
                result = await self._on_ray(await self._replace(remote), *task, aside=aside)
        if isinstance(result, TunefarmError):
            raise result
        return result

    async def _replace(self, failed: Future[Any]) -> Future[Any]:
        """Starts a new Ray, once for all the tasks that the old one failed."""
        if self._remote is failed:
            log.warning("Ray has failed; starting it again")
            while self._waits:  # A Ray that is shut down never answers the tasks that it still has.
                self._waits.pop().reschedule(0)
            self._remote = self._launch(after=(self._closing, self._thread))
        while self._remote and not self._remote.done():
            await asyncio.wrap_future(self._remote)
        assert self._remote
        return self._remote

    def _launch(self, after: tuple[threading.Event, threading.Thread] | None = None) -> Future[Any]:
        started: Future[Any] = Future()
        started.set_running_or_notify_cancel()
        closing = self._closing = threading.Event()

        def keep() -> None:
            if after:
                after[0].set()
                after[1].join()
            self._keep_ray(started, closing)

        self._thread = threading.Thread(target=keep, name="ray", daemon=True)
        self._thread.start()
        return started

    async def _on_ray(self, remote: Future[Any], *task: object, aside: bool) -> Any:
        import ray

        reference = (remote.result().options(num_cpus=0) if aside else remote.result()).remote(*task, aside, _release())
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    return await reference
                finally:
                    self._waits.discard(wait)
        except asyncio.CancelledError:
            if remote is self._remote:
                ray.cancel(reference)
            raise
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ImportError) or "ModuleNotFoundError" in str(error):
                raise TunefarmError(
                    "a Ray node cannot import tunefarm; install the same release on every node"
                ) from error
            raise
        except (ray.exceptions.RayError, TimeoutError) as error:
            raise RayFailedError(f"Ray keeps failing ({_first_line(error)}); check the tracker's memory") from error

    def _failure(self) -> str:
        return (
            f"cannot join the Ray cluster at {self.address}, of which this host must be a node"
            if self.address
            else "Ray did not start"
        )

    def _keep_ray(self, started: Future[Any], closing: threading.Event) -> None:
        """Linux ends Ray's processes when the thread that started them ends, even if this process is killed."""
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        folder = None
        try:
            folder = Path(tempfile.mkdtemp(prefix="tf-", dir=None if short else "/tmp"))
            with clearing_up(folder):
                with ray_settings.quiet_environment(folder, self.address):
                    import ray

                    arguments = ray_settings.init_arguments(folder, self.address)
                    ray.init(log_to_driver=False, logging_level=logging.ERROR, **arguments)
                    self.count = max(1, int(ray.cluster_resources().get("CPU", 1)))
                log.info("Ray has started")
                started.set_result(ray.remote(**ray_settings.TASK_OPTIONS)(_call))
                closing.wait()
                ray.shutdown()
        except Exception as error:
            log.debug("Ray failed", exc_info=True)
            with contextlib.suppress(Exception):
                sys.modules["ray"].shutdown()
            if not started.done():
                started.set_exception(RayFailedError(f"{self._failure()} ({_first_line(error)}); --verbose logs more"))
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)


def _warn_if_failed(started: Future[Any]) -> None:
    if error := started.exception():
        log.warning("%s; meanwhile jobs compile in the tracker's own threads", error)


def _call(
    function: Callable[..., Result], args: tuple[Any, ...], kwargs: dict[str, Any], aside: bool, release: str
) -> Result | TunefarmError:
    """An error meant for the user is returned, since Ray would wrap a raised one in a traceback."""
    if release != _release():
        return TunefarmError(
            f"the Ray node {socket.gethostname()} has tunefarm {_release()}, and the tracker {release}; "
            "install the same on all"
        )
    try:
        with lowest_core() if aside else spare_core():
            return function(*args, **kwargs)
    except TunefarmError as error:
        return error


@functools.cache
def _release() -> str:
    return metadata.version("tunefarm")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
