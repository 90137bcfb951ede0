"""Ray starts and answers, whatever its user's shell holds and however full the host's memory is."""

import json
import os
import secrets
import subprocess
import sys
import tempfile

from tests.end_to_end.test_ray_cluster import QUIET
from tests.support.commands import read_until

ONE_TASK = """
import asyncio, contextlib, sys, time
from tunefarm_tracker.workers.pool import RayFailedError, Workers

async def main(workers):
    await workers.start()
    print(workers.count, dict(sys.modules["ray"].get_runtime_context().runtime_env))
    try:
        await asyncio.wait_for(workers.run(time.sleep, 2), 240)
        print("\\nanswer: done")
    except RayFailedError as error:
        print(f"\\nanswer: {error}\\n", end="")

with contextlib.closing(Workers(*sys.argv[1:])) as workers:
    asyncio.run(main(workers))
"""
ONE_NODE = """
import sys, ray
node = ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
print("address", node.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
FULL = {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}
HOOKS = {
    "RAY_RUNTIME_ENV_HOOK": "absent.hook",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": {"ANOTHER": "job"}}}),
    "RAY_CLIENT_MODE": "1",
}


def one_task_under_uv_run(folder, settings, *address):
    """Ray knows `uv run` by an ancestor's command line. Here that is a shell of that name, with a script named run."""
    (folder / "run").write_text('"$@"\nexit $?\n')
    (folder / "task.py").write_text(ONE_TASK)
    command, environment = ["uv", "run", sys.executable, "task.py", *address], os.environ | HOOKS | settings
    done = subprocess.run(command, executable="/bin/sh", cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    started, *lines = done.stdout.splitlines()  # Ray prints its own reports among them.
    (answer,) = [line.removeprefix("answer: ") for line in lines if line.startswith("answer: ")]
    return started, answer


def test_a_local_ray_takes_no_settings_meant_for_another_and_works_on_a_full_host(tmp_path):
    others = {"RAY_USE_TLS": "1", "RAY_OVERRIDE_RESOURCES": '{"CPU": 999}', "RAY_AUTH_TOKEN": ""}
    started, answer = one_task_under_uv_run(tmp_path, FULL | others)
    workers, runtime_environment = started.split(" ", 1)
    assert int(workers) <= os.cpu_count() and (runtime_environment, answer) == ("{}", "done")


def test_a_cluster_is_sent_no_folder_and_its_memory_monitor_is_reported(tmp_path):
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as short:
        own = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
        monitor = {**FULL, "RAY_memory_monitor_refresh_ms": "20"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | QUIET | token | own | monitor
        with subprocess.Popen([sys.executable, "-c", ONE_NODE], env=environment, **pipes) as node:
            started, answer = one_task_under_uv_run(tmp_path, token, read_until(node.stdout, "address").split()[1])
    assert started == "1 {}"
    assert answer.startswith("Ray keeps failing") and "low on memory" in answer
