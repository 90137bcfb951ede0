"""The operator's guide, followed with real processes."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import tunefarm
from tests.support.commands import free_port, read_until, run, run_json
from tests.support.postgres import PASSWORD
from tests.support.programs import until
from tests.support.recordings import write_recording
from tunefarm.core.recording import Recorded

ROOT = Path(__file__).parents[2]


def stop(process):
    process.terminate()
    output, log = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in log) == (0, False), log
    return output + log


def test_from_nothing_to_tls_two_hosts_a_backup_and_a_move_to_postgresql(daemon, home, tmp_path, postgres):
    serve = ("tracker", "--tls", "--listen", f"127.0.0.1:{free_port()}", "--log-format", "json")
    tracker = daemon(*serve)
    printed = tracker.stdout.readline()
    lines = [(home / "join").read_text(), run_json("token", "create", "--role", "agent", "--name", "rack")["join"]]
    assert printed.split()[1:] == lines[0].split()[1:] == lines[1].split()[1:]
    elsewhere, agents = {**os.environ, "TUNEFARM_HOME": str(tmp_path / "elsewhere")}, []
    for name, line in zip(("one", "two"), lines, strict=True):
        setting, _, *words = shlex.split(line)
        agents.append(daemon(*words, "--name", name, env=elsewhere | dict([setting.split("=")])))
        read_until(agents[-1].stderr, "joined")
    made = run_json("token", "create", "--role", "submitter", "--name", "ada")
    ada = elsewhere | {"TUNEFARM_TOKEN": made["token"], "TUNEFARM_TRACKER": made["address"]}
    assert run_json("devices", "drain", "one")["items"][0]["state"] in ("drained", "draining")
    job = run_json("tune", "matmul", 48, 80, 40, "--trials", 3, "--priority", 5, env=ada)
    assert len({trial["device"] for trial in run_json("trials", job["job"], env=ada)["items"]}) == 1
    assert "needs admin" in run("cache", "remove", "matmul", 48, 80, 40, env=ada, status=4).stderr
    assert "1 jobs, 3 trials and 1 cache entries" in run("backup", tmp_path / "backup").stdout
    log = stop(tracker)
    secrets = [made["token"], (home / "token").read_text().strip(), *(line.split()[0].split("=")[1] for line in lines)]
    assert not any(secret in printed + log for secret in secrets)
    assert job["job"] in {json.loads(line).get("job") for line in log.splitlines()}

    run("restore", tmp_path / "backup", "--db", url := postgres.new_database())
    tracker = daemon(*serve, "--db", url)
    assert tracker.stdout.readline() == printed
    assert run_json("query", "matmul", 48, 80, 40, env=ada) == job["best"]
    until(
        lambda: {one["host"]: one["state"] for one in run_json("devices")["items"]} == {"one": "drained", "two": "idle"}
    )
    run("token", "revoke", "rack")
    assert agents[1].wait(60) == 4
    assert [one["name"] for one in run_json("token", "list")["items"] if one["revoked_unix_s"]] == ["rack"]
    run("cache", "remove", "matmul", 48, 80, 40)
    assert run_json("prune")["artifacts"] == 2
    stop(agents[0])
    assert PASSWORD not in stop(tracker)
    for words, status in ((("jobs",), 1), (("backup", tmp_path / "empty"), 2)):
        assert "farm is kept in postgresql://farm@127.0.0.1" in run(*words, status=status).stderr


def test_the_slurm_script_runs_a_lean_agent_that_leaves_when_it_is_idle(rig, tmp_path):
    """Packages that a lean agent lacks cannot be imported here."""
    absent = "ray xgboost sqlalchemy alembic cryptography starlette uvicorn psycopg grpc_health grpc_reflection scipy"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent.split()}))")
    (tmp_path / "token").write_text(rig.token("agent"))
    settings = {"TRACKER": rig.address, "VENV": sys.prefix, "TOKEN_FILE": tmp_path / "token", "IDLE_EXIT": 8}
    environment = {
        **os.environ,
        "PYTHONPATH": str(tmp_path),
        **{f"TUNEFARM_{key}": str(one) for key, one in settings.items()},
    }
    job = rig.farm.submit(tunefarm.matmul(8, 8, 8), target="cpu", trials=2)
    command = ["sh", ROOT / "deploy/slurm/agent.sbatch", "--http", "127.0.0.1:0"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "no work has come for 8 s" in done.stderr) == (0, True), done.stderr
    assert (job.info().state, list(rig.states().values())) == ("done", ["offline"])


def test_sigterm_hands_a_lease_back_at_once_and_with_no_blame(rig, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TOKEN", rig.token("agent"))
    words = ("agent", "--tracker", rig.address, "--device", f"replay:{write_recording(tmp_path)}")
    job = rig.farm.submit(Recorded("stencil"), trials=1, run_timeout=1000, seed=0)
    for _ in range(4):  # More than a trial's attempts.
        agent = daemon(*words, "--replay-delay", 900)
        until(lambda: list(rig.states().values()) == ["busy"])
        stop(agent)
        assert list(rig.states().values()) == ["offline"]
    daemon(*words)
    until(lambda: job.info().outcomes)
    assert "lost" not in job.info().outcomes
