"""Runs functions on Ray. No other module imports it, and it starts only when there is something to tune."""

import asyncio
import logging
import os
import secrets
import shutil
import site
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from tunefarm.core.errors import TunefarmError
from tunefarm.runtime.cores import lowest_core, spare_core
from tunefarm_tracker.janitor import clearing_up

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)

# Left alone, a new Ray asks cloud metadata addresses where it is, and a public DNS address for its own.
# These three, with a home that holds an empty bootstrap file, keep it on loopback.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LEAN = {
    "OPENBLAS_NUM_THREADS": "1",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_OBJECT_STORE_BYTES = 100 << 20
_LONGEST_TEMP_PATH = 20  # Ray puts sockets deep inside this folder, and their paths may have 107 bytes.


class _RayFailedError(TunefarmError):
    pass


class Workers:
    def __init__(self) -> None:
        self.count = len(os.sched_getaffinity(0))
        self._remote: Future[Any] | None = None
        self._closing, self._thread = threading.Event(), threading.Thread()

    async def start(self) -> None:
        if self._remote is None or (self._remote.done() and self._remote.exception()):
            self._remote = self._launch()
        await asyncio.wrap_future(self._remote)

    async def run(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Runs on Ray once `start` has finished, and until then in a thread of this process."""
        return await self._run(function, args, kwargs, aside=False)

    async def run_aside(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """For a long task. It takes none of the slots that jobs use, and no device waits for it to leave a core."""
        return await self._run(function, args, kwargs, aside=True)

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    async def _run(
        self, function: Callable[..., Result], args: tuple[Any, ...], kwargs: dict[str, Any], aside: bool
    ) -> Result:
        remote, task = self._remote, (function, args, kwargs)
        if remote is None or not remote.done() or remote.exception():
            result: Result | TunefarmError = await asyncio.to_thread(_call, function, args, kwargs, aside)
        else:
            try:
                result = await self._on_ray(remote, *task, aside=aside)
            except _RayFailedError:
                result = await self._on_ray(await self._replace(remote), *task, aside=aside)
        if isinstance(result, TunefarmError):
            raise result
        return result

    async def _replace(self, failed: Future[Any]) -> Future[Any]:
        """Starts a new Ray, once for all the tasks that the old one failed."""
        if self._remote is failed:
            log.warning("Ray has failed; starting it again")
            self._remote = self._launch(after=(self._closing, self._thread))
        assert self._remote
        await asyncio.wrap_future(self._remote)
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

    @staticmethod
    async def _on_ray(remote: Future[Any], *task: object, aside: bool) -> Any:
        import ray

        reference = (remote.result().options(num_cpus=0) if aside else remote.result()).remote(*task, aside)
        try:
            return await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise _RayFailedError(f"Ray keeps failing ({_first_line(error)}); check the tracker's memory") from error

    def _keep_ray(self, started: Future[Any], closing: threading.Event) -> None:
        """Linux ends Ray's processes when the thread that started them ends, even if this process is killed."""
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        folder = None
        try:
            folder = Path(tempfile.mkdtemp(prefix="tf-", dir=None if short else "/tmp"))
            with _quiet_environment(folder):
                import ray

                ray.init(
                    address="local",
                    num_cpus=self.count,
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=str(folder),
                )
            with clearing_up(folder):
                started.set_result(ray.remote(_call))
                closing.wait()
                ray.shutdown()
        except Exception as error:
            log.exception("Ray failed")
            if not started.done():
                started.set_exception(TunefarmError(f"Ray did not start ({_first_line(error)}); see the tracker's log"))
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _quiet_environment(home: Path) -> Iterator[None]:
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(_QUIET, RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    inherited = {**_LEAN, "HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "TUNEFARM_TOKEN": ""}
    before = {name: os.environ.get(name) for name in inherited}
    os.environ.update(inherited)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _call(
    function: Callable[..., Result], args: tuple[Any, ...], kwargs: dict[str, Any], aside: bool
) -> Result | TunefarmError:
    """An error meant for the user is returned, since Ray would wrap a raised one in a traceback."""
    try:
        with lowest_core() if aside else spare_core():
            return function(*args, **kwargs)
    except TunefarmError as error:
        return error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
