import contextlib

import pytest

import tunefarm
from tests.support.farms import TOKEN, Rig
from tests.support.kernels import planted
from tests.support.programs import until
from tunefarm.client.models import Models
from tunefarm.core.backends import backend_named
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.kernels import backends
from tunefarm.kernels.backends import HEALTH_CHECK
from tunefarm_api.v1 import fleet_pb2
from tunefarm_tracker.fleet.health import DeviceHealth, after_check

WORKLOAD, OTHER = tunefarm.matmul(48, 80, 40), tunefarm.matmul(40, 64, 32)


@pytest.fixture
def watched(store_url):
    """Checks fall due whenever the test moves the clock."""
    with contextlib.closing(Rig(store_url, check_every_s=0.01)) as rig:
        yield rig


def health(rig, name="puppet"):
    return rig.tracker.context.fleet.scheduler.members[name].health


def check_until(rig, condition):
    async def step():  # On the tracker's thread, or a check could end between the look and the clock's move.
        met = condition()
        rig.now += 0 if met else 0.011
        return met

    until(lambda: rig.run(step()))


def checks(*times_us, backend="cuda", setting="a", start=None):
    found = start or DeviceHealth()
    for moment, time_us in enumerate(times_us):
        found = after_check(
            found, Measurement(Outcome.OK, (time_us, 9 * time_us)), setting, backend_named(backend), moment
        )
    return found


def test_only_a_lasting_slowdown_is_drift_and_a_new_driver_resets_the_baseline():
    assert checks(100, 110, 130, 130, 100).takes_work
    assert not (doubted := checks(100, 130)).takes_work and not doubted.quarantine
    assert ("1.30 times" in (slow := checks(100, 105, 130, 130, 130)).quarantine, slow.sound_unix_s) == (True, 1)
    assert checks(100, 130, 130, 130, backend="cpu").takes_work
    assert checks(200, 200, 200, setting="b", start=checks(100)).baseline_us == 200
    assert (checks(100, 50, 50).baseline_us, checks(100, 50, 50, 50).baseline_us) == (100, 50)


def test_a_drifting_device_is_quarantined_and_its_recent_work_leaves_the_cache_and_the_model(watched):
    rig, puppet = watched, watched.add_puppet().serve()
    rig.farm.tune(OTHER, trials=2)
    passed = health(rig).sound_unix_s
    for _ in range(2):
        check_until(rig, lambda passed=passed: health(rig).sound_unix_s > passed)
        passed = health(rig).sound_unix_s
    until(lambda: rig.states() == {"puppet": "idle"})
    puppet.latency_us = lambda *_: 300.0
    doubtful = rig.farm.tune(WORKLOAD, trials=16)
    until(lambda: not rig.tracker.busy)
    check_until(rig, lambda: health(rig).quarantine)
    assert rig.states() == {"puppet": "quarantined"}
    until(lambda: len(rig.farm.cache()) == 1)
    assert "3.00 times as long" in rig.farm.devices()[0].note
    assert rig.farm.query(OTHER).match == "exact"
    assert {trial.message for trial in rig.farm.job(doubtful.job).trials()} == {"set aside: its device was quarantined"}
    with Models(rig.address, TOKEN) as models:
        until(lambda: [one.state for one in models.all()] == ["withdrawn"])
        with pytest.raises(tunefarm.TunefarmError, match="needs 16 trials"):
            models.train(None)
    rig.restart()
    rig.add_puppet().serve().latency_us = lambda *_: 300.0
    job = rig.farm.submit(WORKLOAD, trials=1)
    assert "puppet is quarantined" in job.info().message
    rig.admin.manage_device("puppet", "resume")
    job.wait()
    assert job.trials()[0].config == rig.farm.job(doubtful.job).trials()[0].config
    until(lambda: health(rig).baseline_us == 300)


def test_a_running_job_measures_again_what_a_wrong_device_told_it(watched):
    rig, liar = watched, watched.add_puppet("liar")
    liar.latency_us = lambda *_: 1.0
    liar.sync(liar.report(liar.take()))
    job = rig.farm.submit(WORKLOAD, trials=5)
    lease = liar.take()
    while len(job.trials()) < 2:
        lease = liar.sync(liar.report(lease), wait_s=1)
    rig.now += 1
    while lease.job or not lease.token:
        lease = liar.sync(wait_s=0.1)
    liar.sync(fleet_pb2.Report(lease_token=lease.token, results={0: fleet_pb2.Measurement(outcome="wrong_result")}))
    until(lambda: not job.trials())
    rig.add_puppet("sound").serve()
    assert job.wait().best.latency_us == 100
    assert [trial.device for trial in job.trials()] == ["sound"] * 5
    assert rig.states()["liar"] == "quarantined"


def test_a_real_agent_that_gets_the_known_kernel_wrong_is_quarantined(tmp_path, monkeypatch):
    build = backends.build_default
    monkeypatch.setattr(
        backends, "build_default", lambda one: planted("") if one.workload == HEALTH_CHECK else build(one)
    )
    with contextlib.closing(Rig(tmp_path / "farm.db", check_every_s=600)) as rig:
        rig.add_agent()
        until(lambda: list(rig.states().values()) == ["quarantined"])
        assert "wrong_result" in rig.farm.devices()[0].note


def test_an_agent_that_finds_its_own_device_wrong_has_it_quarantined(rig):
    puppet, _ = rig.add_puppet(), rig.farm.submit(WORKLOAD, trials=1)
    lease = puppet.sync(fleet_pb2.Report(fault="with no lease, it is not believed"), wait_s=5)
    puppet.sync(fleet_pb2.Report(lease_token=lease.token, fault="a known-good kernel fails"), leaving=True)
    assert [(one.state, one.note) for one in rig.farm.devices()] == [("quarantined", "a known-good kernel fails")]


def test_a_drained_device_finishes_its_lease_and_stays_drained_until_it_is_resumed(rig_on_each_store):
    rig = rig_on_each_store
    puppet, job = rig.add_puppet(), rig.farm.submit(WORKLOAD, trials=3)
    lease = puppet.take()
    assert rig.admin.manage_device("puppet", "drain").state == "draining"
    assert not puppet.sync(puppet.report(lease), wait_s=0.5).token
    rig.restart()
    rig.add_puppet().serve()
    assert (rig.states(), len(job.trials())) == ({"puppet": "drained"}, 1)
    assert "puppet is drained" in job.info().message
    rig.admin.manage_device("puppet", "resume")
    assert job.wait().outcomes == {"ok": 3}


def test_a_removed_devices_agent_exits_and_its_trials_stay(rig):
    agent = rig.add_agent()
    result = rig.farm.tune(WORKLOAD, trials=1)
    assert rig.admin.manage_device(agent.device.description.id, "remove").state == "removed"
    assert "removed this device" in str(agent.ended.exception(60))
    rig.restart()
    assert (rig.states(), rig.farm.cache()) == ({}, [result.best])


def test_remeasuring_or_removing_corrects_a_stale_entry(rig_on_each_store):
    rig = rig_on_each_store
    puppet = rig.add_puppet().serve()
    first = rig.farm.tune(WORKLOAD, trials=3)
    puppet.latency_us = lambda *_: 250.0
    assert rig.farm.tune(WORKLOAD).best.latency_us == 100
    again = rig.farm.tune(WORKLOAD, trials=2, remeasure=True)
    assert rig.farm.query(WORKLOAD).latency_us == 250
    old, new = (rig.farm.job(job.job).trials() for job in (first, again))
    assert (new[0].config, "set aside" in old[0].message, new[0].message) == (old[0].config, True, "")
    assert rig.admin.remove_entry(WORKLOAD) == again.best
    for miss in (lambda: rig.farm.query(WORKLOAD, exact=True), lambda: rig.admin.remove_entry(WORKLOAD)):
        with pytest.raises(tunefarm.CacheMissError):
            miss()


def test_a_device_that_fails_every_lease_costs_no_trial_while_another_is_sound(rig):
    broken, sound = rig.add_puppet("broken"), rig.add_puppet("sound")
    broken.report = lambda lease: fleet_pb2.Report(
        lease_token=lease.token, failure="out of memory" if lease.token else ""
    )
    broken.serve()
    jobs = [rig.farm.submit(tunefarm.matmul(rows, 64, 32), trials=2) for rows in (10, 20, 30)]
    until(lambda: rig.states()["broken"] == "unhealthy")
    sound.serve()
    assert [job.wait().outcomes for job in jobs] == [{"ok": 2}] * 3
    assert rig.farm.devices()[0].note == "out of memory"


def test_a_remeasuring_that_is_cancelled_sets_nothing_aside(rig):
    rig.add_puppet().serve()
    first = rig.farm.tune(WORKLOAD, trials=2)
    job = rig.farm.submit(WORKLOAD, trials=1000, remeasure=True)
    until(job.trials)
    job.cancel()
    assert [trial.message for trial in rig.farm.job(first.job).trials()] == ["", ""]
