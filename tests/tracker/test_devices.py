import contextlib
import os
import subprocess
import time

import pytest
from sqlalchemy import func, select

import tunefarm
from tests.support.clocks import step_wall_clock
from tests.support.farms import TOKEN, Rig
from tests.support.kernels import planted
from tests.support.programs import until
from tunefarm.client.models import Models
from tunefarm.client.sharing import Sharing
from tunefarm.core.backends import backend_named
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.kernels import backends
from tunefarm.kernels.backends import HEALTH_CHECK
from tunefarm_agent.cpu.contention import Usage, contention
from tunefarm_agent.devices import find_cpu
from tunefarm_api.v1 import fleet_pb2
from tunefarm_tracker.fleet.health import DeviceHealth, after_check
from tunefarm_tracker.fleet.health_checker import HealthChecker
from tunefarm_tracker.store.schema import entries

WORKLOAD, OTHER = tunefarm.matmul(48, 80, 40), tunefarm.matmul(40, 64, 32)


@pytest.fixture
def watched(migrated_url):
    """Checks fall due whenever the test moves the clock."""
    with contextlib.closing(Rig(migrated_url, check_every_s=0.01)) as rig:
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


def test_a_slowdown_that_other_work_accounts_for_is_no_drift():
    def after(result, contention=1.0, times=3):
        found = checks(100, backend="cpu")
        for _ in range(times):
            found = after_check(found, result, "a", backend_named("cpu"), 1, contention)
        return found

    slow, timeout = Measurement(Outcome.OK, (900.0,)), Measurement(Outcome.RUN_TIMEOUT)
    assert (after(slow, 8).takes_work, after(slow, 8).baseline_us) == (True, 100)
    assert "9.00 times" in after(slow, 4).quarantine
    assert after(Measurement(Outcome.WRONG_RESULT), 8, times=1).quarantine
    for unfinished in (timeout, Measurement(Outcome.LOST)):
        assert not after(unfinished, times=2).quarantine and unfinished.outcome in after(unfinished).quarantine


def test_contention_counts_the_wait_for_a_core_and_a_busy_hyper_thread():
    start = Usage(0, 0, {1: (0, 0)})
    assert contention(start, Usage(1, 1, {1: (100, 100)})) == contention(start, Usage(1, 1, {1: (0, 0)})) == 1
    assert contention(start, Usage(1, 0.25, {1: (50, 100)})) == 6


def test_a_real_cpu_that_becomes_overloaded_keeps_passing_its_checks(tmp_path):
    device = find_cpu()
    with contextlib.closing(Rig(tmp_path / "farm.db", check_every_s=0.01)) as rig, contextlib.ExitStack() as stack:
        name = rig.add_agent(device=device).device.description.id
        until(lambda: rig.states() and health(rig, name).baseline_us)
        for _ in range(6):
            rival = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"], process_group=0))
            stack.callback(rival.kill)
            os.sched_setaffinity(rival.pid, device.cores[:1])
        for _ in range(4):
            passed = health(rig, name).sound_unix_s
            check_until(rig, lambda at=passed: health(rig, name).sound_unix_s > at or health(rig, name).quarantine)
            assert health(rig, name).takes_work


def pass_a_check(rig, name="puppet"):
    """The first check to end may have begun earlier."""
    for _ in range(2):
        passed = health(rig, name).sound_unix_s
        check_until(rig, lambda at=passed: health(rig, name).sound_unix_s > at)


def quarantine(rig, name="puppet"):
    puppet = rig.tracker.context.fleet.scheduler.members[name]
    rig.run(
        HealthChecker(rig.tracker.context, rig.tracker.jobs.restart_on, 0, time.monotonic).quarantine(puppet, "bad")
    )


@pytest.mark.parametrize("step_s", [-86_400, 1e11], ids=["back", "forward"])
def test_a_quarantine_falls_back_on_the_last_confirmed_entry_whatever_the_wall_clock_does(
    watched, step_s, monkeypatch, tmp_path
):
    rig, puppet, near = watched, watched.add_puppet().serve(), tunefarm.matmul(48, 80, 48)
    with monkeypatch.context() as stepped:
        step_wall_clock(stepped, step_s)
        rig.farm.tune(WORKLOAD, trials=1)
        puppet.latency_us = lambda *_: 101.0
        confirmed = rig.farm.tune(WORKLOAD, trials=1, remeasure=True)
    pass_a_check(rig)
    step_wall_clock(monkeypatch, -2 * 86_400)
    for latency_us in (102.0, 103.0):
        puppet.latency_us = lambda *_, own=latency_us: own
        rig.farm.tune(WORKLOAD, trials=2, remeasure=True)
    rig.farm.tune(OTHER, trials=1)
    assert (rig.farm.query(WORKLOAD).latency_us, rig.farm.query(near).match) == (103, "nearest")
    rig.admin.prune()
    latest = rig.run(last_stamp(rig))
    quarantine(rig)
    assert rig.farm.cache() == [confirmed.best] and rig.run(last_stamp(rig)) > latest
    assert rig.farm.query(near).neighbour == str(WORKLOAD)
    assert rig.farm.export(WORKLOAD, tmp_path / "export")
    assert [trial.message for trial in rig.farm.job(confirmed.job).trials()] == [""]


async def last_stamp(rig):
    return await rig.tracker.context.database.read(lambda one: one.scalar(select(func.max(entries.c.updated_unix_s))))


def test_a_quarantine_brings_back_another_devices_entry_but_none_that_an_admin_removed(rig):
    rig.add_puppet("sound").serve()
    first, _ = (rig.farm.tune(one, trials=1) for one in (WORKLOAD, OTHER))
    rig.admin.manage_device("sound", "drain")
    rig.add_puppet("bad").serve().latency_us = lambda *_: 1.0
    for one in (WORKLOAD, OTHER):
        rig.farm.tune(one, trials=1, remeasure=True)
    rig.admin.remove_entry(OTHER)
    rig.restart()
    quarantine(rig, "bad")
    assert rig.farm.cache() == [first.best]
    quarantine(rig, "sound")
    assert rig.farm.cache() == []


def test_an_imported_schedule_that_a_quarantined_device_verified_is_verified_again(rig):
    rig.add_puppet("bad").serve()
    rig.farm.tune(WORKLOAD, trials=1)
    with Sharing(rig.address, TOKEN) as sharing:
        lines = dict(enumerate(sharing.export_lines(), 1))
        rig.admin.remove_entry(WORKLOAD)
        sharing.import_lines(lines)
    until(rig.farm.cache)
    quarantine(rig, "bad")
    rig.add_puppet("sound").serve().latency_us = lambda *_: 150.0
    assert [entry.latency_us for entry in until(rig.farm.cache)] == [150]


def test_a_drifting_device_is_quarantined_and_its_recent_work_leaves_the_cache_and_the_model(watched):
    rig, puppet = watched, watched.add_puppet().serve()
    rig.farm.tune(OTHER, trials=2)
    pass_a_check(rig)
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
