"""The real agent against the real tracker."""

import contextlib
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunefarm
from tests.support.kernels import planted
from tests.support.programs import until
from tests.support.proxy import Proxy
from tunefarm.core.schedule import Build
from tunefarm.kernels import backends
from tunefarm_tracker.workers import tasks

WORKLOAD = tunefarm.matmul(48, 80, 40)


def states(rig):
    return [device.state for device in rig.farm.devices()]


def test_an_agent_that_starts_first_names_the_step_and_joins_later(rig, caplog):
    rig.stop()
    agent = rig.add_agent()
    until(lambda: "connecting: cannot reach the tracker" in caplog.text)
    rig.start()
    assert agent.joined.wait(60)


def test_an_agent_with_a_wrong_token_exits_and_names_the_step(rig):
    with pytest.raises(tunefarm.AccessDeniedError, match=r"connecting: .* refused the token"):
        rig.add_agent(token="wrong").ended.result(60)
    assert rig.farm.devices() == []


def test_an_agent_that_fails_its_self_test_never_joins(rig, monkeypatch):
    monkeypatch.setattr(backends, "build_default", lambda problem: planted(""))
    with pytest.raises(tunefarm.TunefarmError, match="known-good kernel fails"):
        rig.add_agent().ended.result(60)
    assert rig.farm.devices() == []


def test_an_agent_behind_a_port_forwarder_works(rig):
    with contextlib.closing(Proxy(int(rig.address.split(":")[1]))) as proxy:
        rig.add_agent(proxy.address)
        assert rig.farm.tune(WORKLOAD, trials=2).outcomes == {"ok": 2}


def test_deleting_the_scratch_folder_mid_job_blames_no_candidate(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rig.add_agent()
    with ThreadPoolExecutor(1) as thread:
        result, deleted = thread.submit(rig.farm.tune, WORKLOAD, trials=12), 0
        while not threading.Event().wait(0.1) and not result.done():
            for folder in tmp_path.glob("tunefarm-[0-9]*"):
                shutil.rmtree(folder, ignore_errors=True)
                deleted += 1
    assert deleted > 1
    assert result.result().outcomes == {"ok": 12}


def test_agents_on_one_host_get_their_own_ids_and_leave_cleanly(rig):
    agents = [rig.add_agent(), rig.add_agent()]
    until(lambda: states(rig) == ["idle", "idle"])
    for agent in agents:
        agent.stop()
        agent.ended.result(60)
    assert states(rig) == ["offline", "offline"]


def test_an_agent_joins_again_after_the_tracker_restarts(rig):
    rig.add_agent()
    until(lambda: states(rig) == ["idle"])
    rig.restart()
    assert rig.farm.tune(WORKLOAD, trials=1).state == "done"
    assert len(rig.farm.devices()) == 1


def test_heartbeats_go_on_after_a_session_ends_in_the_middle_of_a_lease(rig, monkeypatch):
    rig.add_agent().joined.wait(60)
    endless = Build(planted("for (;;) {}"), "", "")
    monkeypatch.setattr(tasks, "build", lambda *_: endless)
    job = rig.farm.submit(WORKLOAD, trials=1, run_timeout=600)
    until(lambda: states(rig) == ["busy"])
    rig.restart()
    until(lambda: states(rig) == ["busy"])  # Only a heartbeat can have told it to drop the old lease.
    job.cancel()
    until(lambda: states(rig) == ["idle"])
