"""`tunefarm tracker` and `tunefarm agent` as processes of their own."""

import json
import os
import re

import psutil
import pytest

import tunefarm
from tests.support.commands import free_port, living, process_tree, read_until, run, run_json
from tests.support.programs import until


def test_a_fleet_survives_a_killed_tracker_and_stops_cleanly(daemon, home):
    address = f"127.0.0.1:{free_port()}"
    agents = [daemon("agent", "--tracker", address, "--name", name) for name in ("one", "größe")]
    read_until(agents[0].stderr, "connecting: cannot reach")  # There is not even a token yet.
    assert "cannot reach" in run("jobs", "--tracker", address, status=4).stderr
    tracker = daemon("tracker", "--listen", address)
    read_until(tracker.stderr, "listening on")
    assert re.search("in use by another tracker", run("tracker", "--listen", "127.0.0.1:0", status=1).stderr)
    wrong = {**os.environ, "TUNEFARM_TOKEN": "wrong"}
    for command in ("jobs", "agent"):
        assert "refused the token" in run(command, "--tracker", address, status=4, env=wrong).stderr

    tuning = daemon("tune", "matmul", 48, 80, 40, "--trials", 30, "--tracker", address, "--json")
    with tunefarm.connect(address) as farm:
        until(lambda: any(job.outcomes.get("ok", 0) >= 10 for job in farm.jobs()))
    processes = process_tree(psutil.Process(tracker.pid))
    tracker.kill()
    until(lambda: not living(processes))
    tracker = daemon("tracker", "--listen", address)
    read_until(tracker.stderr, "listening on")
    printed, log = tuning.communicate(timeout=600)
    assert tuning.returncode == 0, log
    result = json.loads(printed)
    assert (result["state"], result["outcomes"]) == ("done", {"ok": 30})
    # With no address, a command finds the state folder's tracker.
    assert len({str(trial["config"]) for trial in run_json("trials", result["job"])["items"]}) == 30
    assert sorted(device["host"] for device in run_json("devices")["items"]) == ["größe", "one"]

    for process in (*agents, tracker):
        processes = process_tree(psutil.Process(process.pid))
        process.terminate()
        log = process.communicate(timeout=120)[1]
        assert (process.returncode, "Traceback" in log) == (0, False), log
        assert (home / "token").read_text().strip() not in log
        until(lambda processes=processes: not living(processes))


def test_a_dead_ray_is_replaced_and_no_embedded_farm_takes_a_stopped_trackers_place(daemon, home):
    agent = daemon("agent")
    read_until(agent.stderr, "waiting for one to start")
    tracker = daemon("tracker", "--listen", "127.0.0.1:0")
    read_until(agent.stderr, "joined")
    workload = tunefarm.matmul(48, 80, 40)
    with tunefarm.connect() as farm:
        farm.tune(workload, trials=16)
        run("model", "train")  # So short a job starts no Ray.
        next(one for one in psutil.Process(tracker.pid).children() if "raylet" in one.name()).kill()
        assert farm.tune(workload, trials=2).outcomes == {"ok": 2}
        job = farm.submit(workload, target="v100")
        tracker.terminate()
        tracker.wait(120)
        with pytest.raises(tunefarm.UnreachableError, match="has stopped"):
            job.info()
    assert "stays paused: this host has no v100" in run("watch", job.id, status=1).stderr
    assert run_json("jobs")["items"][0]["state"] == "queued"
