import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.commands import free_port, read_until, run, run_json, running
from tests.support.programs import need

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def test_a_cluster_compiles_on_several_nodes_and_shares_no_folder_with_the_tracker(tmp_path, home):
    nodes, user, token = tmp_path / "nodes", tmp_path / "user", secrets.token_hex(32)
    nodes.mkdir(), (user / ".ray").mkdir(parents=True)
    (nodes / "ray_bootstrap_config.yaml").write_text("{}")
    (user / ".ray/auth_token").write_text(token)
    (compiler := nodes / "cc").write_text(
        f'#!/bin/sh\necho "$RAY_RAYLET_PID" >> {nodes}/compiles\nexec {need("gcc")} "$@"\n'
    )
    compiler.chmod(0o755)
    own = {
        "HOME": nodes,
        "TUNEFARM_HOME": nodes / "unused",
        "CC": compiler,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
    }
    short = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
    command = [sys.executable, Path(__file__).parents[1] / "support/ray_cluster.py"]
    environment = {**os.environ, **QUIET, "RAY_TMPDIR": short, **{name: str(value) for name, value in own.items()}}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        address = read_until(cluster.stdout, "address").split()[1]
        plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        words = ("tracker", "--listen", "127.0.0.1:0", "--ray-address", address)
        with running(*words, env={**plain, "HOME": str(user)}) as tracker, running("agent"):
            read_until(tracker.stderr, "listening on")
            assert run_json("tune", "matmul", 48, 80, 40, "--trials", 20)["outcomes"] == {"ok": 20}
            assert run_json("model", "train")["items"]
        assert (tracker.returncode, cluster.poll()) == (0, None)
    shutil.rmtree(short)
    assert len(set((nodes / "compiles").read_text().split())) == 2
    assert not (nodes / "unused").exists()


def test_a_cluster_that_is_not_there_is_named_at_once():
    words = ("tracker", "--listen", "127.0.0.1:0", "--ray-address", f"127.0.0.1:{free_port()}")
    assert "cannot join the Ray cluster" in run(*words, status=1).stderr
