"""The real command, with nothing started by hand, and real Ray."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import tunefarm
from tests.support.commands import COMMAND, farm_process, living, process_tree, read_until, run, run_json
from tests.support.programs import need, until
from tunefarm.core.host.home import database_in
from tunefarm.core.host.ownership import claim_database, find_owner

SMALL = ("matmul", 48, 80, 40)


def await_exit(home):
    until(lambda: find_owner(database_in(home)) is None)


@pytest.mark.quick
@pytest.mark.usefixtures("no_shortcuts")
def test_tune_then_query_export_and_load(home, tmp_path):
    bert, workload = ("bmm", 16, 384, 384, 64), tunefarm.bmm(16, 384, 384, 64)
    done = run("tune", *bert, "--trials", 8)
    assert re.search(r"GFLOP/s, \d+% of this device's measured peak.*\n.*× the speed of numpy", done.stdout)
    assert "/8 trials" in done.stderr
    await_exit(home)
    with tunefarm.connect() as farm:
        (job,) = run_json("jobs")["items"]
        assert (job["state"], job["outcomes"]) == ("done", {"ok": 8})
        assert run_json("query", *bert, "--exact") == job["best"] == run_json("cache")["items"][0]
        hit = run_json("tune", *bert)
        assert (hit["job"], hit["outcomes"], hit["best"]) == (None, {}, job["best"])
        assert run_json("query", "bmm", 16, 385, 384, 64)["match"] == "nearest"
        assert run_json("query", *SMALL)["match"] == "predicted"
        assert farm_process(home).children() == []  # Neither Ray nor an agent's child.
        (device,) = run_json("devices")["items"]
        assert (device["state"], device["target"]) == ("idle", job["best"]["target"])
        assert {trial["device"] for trial in run_json("trials", job["job"])["items"]} == {device["id"]}
        assert job["job"] in run("jobs").stdout
        assert "bmm 16 384 384 64" in run("cache").stdout
        assert len(run("trials", job["job"]).stdout.splitlines()) == 9
        run("export", *bert, "-o", tmp_path / "out")
        assert "--allow-unverified" in run("export", *SMALL, "-o", tmp_path / "out", status=3).stderr
        a, b = workload.make_inputs(np.random.default_rng(0))
        for kernel in (farm.load(workload), tunefarm.load(tmp_path / "out")[workload]):
            np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)
    await_exit(home)


def test_an_embedded_run_connects_to_nothing_but_loopback(tmp_path):
    """Where it can, this runs in a network of its own, so that even a regression reaches nobody."""
    alone = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]
    isolated = subprocess.run([*alone, "true"], capture_output=True).returncode == 0
    trace = [need("strace"), "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg"]
    # The last step needs Ray. It names its model, since real times decide whether one is promoted.
    steps = ("tune", *SMALL, "--trials", 32), ("model", "train"), ("model", "eval", 1)
    script = " && ".join(shlex.join(map(str, [*COMMAND, *words])) for words in steps)
    command = [*trace, "-o", tmp_path / "calls", "sh", "-c", script]
    user_home = tmp_path / "user"
    user_home.mkdir()
    subprocess.run([*alone * isolated, *command], check=True, timeout=600, env={**os.environ, "HOME": str(user_home)})
    calls = (tmp_path / "calls").read_text()
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls)
    assert len(addresses) > 10  # Ray's own processes were traced too.
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls
    assert list(user_home.iterdir()) == []


LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
os.execvp(sys.argv[1], sys.argv[1:])
"""


def test_two_commands_at_once_both_succeed(home, daemon):
    commands = [daemon("tune", "matmul", rows, 32, 32, "--trials", 3, "--json") for rows in (16, 24)]
    results = [json.loads(command.communicate(timeout=600)[0]) for command in commands]
    assert [(result["state"], result["outcomes"]) for result in results] == [("done", {"ok": 3})] * 2
    await_exit(home)


def runs_ray(farm):
    with contextlib.suppress(psutil.NoSuchProcess):  # Compilers come and go.
        return any("raylet" in process.name() for process in farm.children())


def test_ctrl_c_cancels_keeps_the_trials_and_leaves_no_process(home, daemon):
    command = daemon("tune", *SMALL, "--trials", 50_000, "--json", process_group=0)  # Enough to repay Ray's start.
    seen = int(re.search(r"(\d+)/50000 trials", read_until(command.stderr, "fastest trial"))[1])
    until(lambda: runs_ray(farm_process(home)))
    processes = process_tree(farm_process(home))
    os.killpg(command.pid, signal.SIGINT)
    out, errors = command.communicate(timeout=120)
    assert (command.returncode, json.loads(out)["state"], "Traceback" in errors) == (130, "cancelled", False)
    until(lambda: not living(processes))
    assert len(run_json("trials", json.loads(out)["job"])["items"]) >= seen
    await_exit(home)


def test_a_killed_farm_leaves_no_process_and_watch_resumes_its_job_but_a_read_does_not(home):
    job = run_json("submit", *SMALL, "--trials", 14)["job"]
    with tunefarm.connect() as farm:
        until(lambda: len(farm.job(job).trials()) >= 3)
        processes = process_tree(farm_process(home))
        processes[0].kill()
        until(lambda: not living(processes))
        assert "paused" in farm.jobs()[0].message
        assert farm_process(home).children() == []
    assert run_json("watch", job)["outcomes"] == {"ok": 14}
    await_exit(home)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("tune bmm 16 0 384 64", 2, "size M is 0"),
        ("tune matmul 4 -4 4", 2, "size N is -4"),
        ("tune einsum mk,kn->mq m=1 n=1 k=1", 2, "q is in neither"),
        ("tune matmul 4 4 4 --dtype int4", 2, "use float32, float16, bfloat16"),
        ("tune matmul 4 4 4 --trails 4", 2, "no such option: --trails"),
        ("tune matmul 4 4 4 --trials many", 2, "--trials"),
        ("tune matmul 4 4 4 --trials 0", 2, "--trials is 0"),
        ("tune matmul 4 4 4 --target v1000", 2, "unknown target"),
        ("tune matmul 900000 900000 64", 2, "memory; use smaller sizes"),
        ("tune matmul 4 4 4 --target v100", 1, "run `tunefarm agent` on a host that has one"),
        ("query matmul 4 4 4 --exact", 3, "run `tunefarm tune matmul 4 4 4`"),
        ("watch nonesuch", 2, "`tunefarm jobs` lists them"),
        ("jobs --tracker nonsense", 2, "HOST:PORT"),
        ("agent --device tpu", 2, "use cpu, cuda"),
        ("watch \udcff", 2, "plain text"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause_and_the_fix(words, status, message):
    done = run(*words.split(), status=status)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert message in done.stderr


def test_no_compiler_gets_one_line(tmp_path):
    (line,) = run("tune", *SMALL, status=2, env={**os.environ, "PATH": str(tmp_path), "CC": ""}).stderr.splitlines()
    assert "install gcc or clang" in line


def test_a_state_folder_in_use_on_another_host_is_refused_with_advice(home, monkeypatch):
    home.mkdir()
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    with claim_database(database_in(home), embedded=True):
        assert "in use on the host elsewhere; set TUNEFARM_HOME" in run("jobs", status=4).stderr


def test_clients_and_agents_load_neither_ray_nor_xgboost():
    script = (
        "import sys, tunefarm.cli.main, tunefarm_agent.agent, tunefarm; tunefarm.connect().jobs(); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "grpc" in modules
    assert not {"ray", "xgboost", "sqlalchemy", "tunefarm_tracker"} & set(modules)


def test_every_public_name_exists():
    assert [name for name in tunefarm.__all__ if getattr(tunefarm, name).__name__ != name] == []
