"""The programs of commit 9b7a6cb beside today's tracker.

They are kept as `git archive` gives `FOLDERS` and tests/support, so that a copy with no history can run this too.
"""

import contextlib
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import tunefarm
from tests.released.workloads import CPU, V100, WORKLOADS, assert_computes
from tests.support.commands import run, run_json, running
from tests.support.farms import Rig

FOLDERS = ("farm", "protos", "tracker", "device_agent")

# Its tracker makes two tokens, and is stopped with a job that no device has begun.
OLD_TRACKER = """
import contextlib, json, sys, tunefarm
from tests.support.farms import Rig

with contextlib.closing(Rig(sys.argv[1])) as rig:
    job = rig.connect_as("submitter", "ada").submit(tunefarm.matmul(8, 24, 16), target="cpu", trials=2)
    print(json.dumps([tunefarm.__file__, job.id, rig.token("agent"), rig.token("submitter", "ada")]))
"""
OLD_CLIENT = """
import sys, numpy as np, tunefarm

job, export = sys.argv[1:]
workload = tunefarm.bmm(2, 8, 24, 16)
with tunefarm.connect() as farm:
    assert farm.job(job).wait().state == "done"
    assert farm.tune(workload, target="cpu", trials=2).outcomes == {"ok": 2}
    [device] = [one for one in farm.devices() if one.state != "offline"]
    target = device.target
    assert farm.query(workload, target=target).match == "exact"
    assert farm.query(tunefarm.bmm(2, 8, 24, 32), target=target).match == "nearest"
    assert farm.explain(workload, target=target)
    assert job in [one.job for one in farm.jobs()] and str(workload) in [one.workload for one in farm.cache()]
    a, b = (np.ones(one.shape, np.float32) for one in workload.arguments[:-1])
    np.testing.assert_allclose(farm.load(workload, target=target)(a, b), a @ b)
    farm.export(workload, export, target=target)
    waiting = farm.submit(workload, target="t4")
    waiting.cancel()
    assert waiting.info().state == "cancelled"
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("9b7a6cb-programs.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


def python(script, *words, **options):
    command = [sys.executable, "-c", script, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_its_database_agent_and_client_work_with_todays_tracker(checkout, saved, store_url, tmp_path, compiled_once):
    def old(**settings):
        path = os.pathsep.join(str(checkout / folder) for folder in FOLDERS)
        return {"cwd": checkout, "env": {**os.environ, "PYTHONPATH": path, **settings}}

    run("restore", saved / "state/tunefarm.db", "--db", store_url, **old())
    package, job, agent_token, token = json.loads(python(OLD_TRACKER, store_url, **old()))
    assert Path(package).is_relative_to(checkout)
    with contextlib.closing(Rig(store_url)) as rig:
        assert {rig.farm.query(one, target=target).match for one in WORKLOADS for target in (CPU, V100)} == {"exact"}
        agent, client = (old(TUNEFARM_TRACKER=rig.address, TUNEFARM_TOKEN=one) for one in (agent_token, token))
        with running("agent", "--device", "cpu", **agent) as process:
            python(OLD_CLIENT, job, tmp_path / "export", **client)
            assert run_json("tune", "softmax", 4, 96, "--target", "cpu", "--trials", 1, **client)["best"]["verified"]
            today = rig.farm.tune(tunefarm.layernorm(4, 96), target="cpu", trials=1)
            assert_computes(rig.farm.load(tunefarm.layernorm(4, 96), target=today.best.target))
        assert process.returncode == 0
    assert len(tunefarm.load(tmp_path / "export")) == 1
