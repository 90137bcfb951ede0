"""The environment, sizes and options that Ray is started with."""

import os
import re
import secrets
import site
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunefarm.runtime.host import usable_cores
from tunefarm.wire.address import Address

TASK_OPTIONS: dict[str, Any] = {"max_retries": 8}
# Left alone, a new Ray asks cloud metadata addresses where it is, and a public DNS address for its own.
# These three, with a home that holds an empty bootstrap file, keep it on loopback.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LEAN = {
    "OPENBLAS_NUM_THREADS": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A call made as Ray is replaced would start one with none of our settings.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would print a stack trace for a plain SIGTERM.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run` it would pack the working folder, tokens and all.
    "RAY_task_oom_retries": "2",  # By default, a task that the memory monitor kills is tried again without end.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
# A user's settings are meant for their own Ray. Ours takes few of them, and a cluster's driver takes no runtime
# environment, hook or client mode.
_TAKEN_LOCALLY = re.compile("RAY_AUTH_TOKEN|RAY_memory_.*")
_LEFT_BY_A_DRIVER = re.compile("RAY_(JOB_CONFIG_JSON_ENV_VAR|RUNTIME_ENV_.*|CLIENT_MODE)")
_OBJECT_STORE_BYTES = 100 << 20


def init_arguments(folder: Path, cluster: Address | None) -> dict[str, Any]:
    if cluster:  # Ray would try for many minutes.
        socket.create_connection((cluster.socket_host, cluster.port), 5).close()
        return {"address": cluster.place}
    sizes = {"num_cpus": usable_cores(), "num_gpus": 0, "object_store_memory": _OBJECT_STORE_BYTES}
    return {"address": "local", "include_dashboard": False, "_temp_dir": str(folder), **sizes}


@contextmanager
def quiet_environment(home: Path, cluster: Address | None) -> Iterator[None]:
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        if _LEFT_BY_A_DRIVER.fullmatch(name) or not (cluster or _TAKEN_LOCALLY.fullmatch(name)):
            del os.environ[name]
    os.environ.update(_QUIET)
    if cluster is None:
        os.environ.update(RAY_AUTH_MODE="token")
        os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
        # The monitor kills every task while other programs fill 95% of the host. Linux does so only when none is left.
        os.environ.setdefault("RAY_memory_monitor_refresh_ms", "0")
    else:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        if (own := Path.home() / ".ray/auth_token").exists():
            os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(own))
        if not cluster.is_loopback:  # Workers on other hosts must be able to call back.
            del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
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
