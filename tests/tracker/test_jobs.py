import dataclasses
import errno
import os

import pytest

import tunefarm
from tests.support.farms import Puppet
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tunefarm.core.target import Problem
from tunefarm.kernels import confined
from tunefarm.kernels.backends import space_for
from tunefarm.kernels.cpu.contraction.space import CpuContraction
from tunefarm_api.v1.fleet_pb2 import HeartbeatRequest, Measurement
from tunefarm_tracker.workers import tasks

WORKLOAD = tunefarm.matmul(48, 80, 40)
DEFAULT = space_for(Problem(WORKLOAD, made_up_target())).default()


@pytest.fixture
def rig(rig_on_each_store):
    return rig_on_each_store


def by_digest(candidate, lease):
    return 100 + int(candidate.kernel.sha256[:4], 16) / 100


@pytest.mark.quick
def test_the_fastest_trial_enters_the_cache_which_then_answers(rig):
    puppet = rig.add_puppet().serve()
    puppet.latency_us = by_digest
    result = rig.farm.tune(WORKLOAD, trials=10)
    trials = rig.farm.job(result.job).trials()
    fastest, default = min(trials, key=lambda trial: trial.latency_us), next(t for t in trials if t.config == DEFAULT)
    assert result.outcomes == {"ok": 10}
    assert (result.best.config, result.best.latency_us) == (fastest.config, fastest.latency_us)
    assert (result.best.default_latency_us, result.best.library_latency_us) == pytest.approx((default.latency_us, 150))
    assert rig.farm.cache() == [rig.farm.query(WORKLOAD, exact=True)] == [result.best]
    again = rig.farm.tune(WORKLOAD)
    assert (again.job, again.outcomes, again.best) == (None, {}, result.best)
    assert rig.farm.tune(WORKLOAD, trials=3).outcomes == {"ok": 3}


@pytest.mark.parametrize("trials", [1, 2])
def test_a_tiny_budget_is_never_worse_than_the_default(rig, trials):
    default = tasks.build(Problem(WORKLOAD, made_up_target()), DEFAULT).binary.digest
    rig.add_puppet().serve().latency_us = lambda candidate, _: 50 if candidate.kernel.sha256 == default else 100
    result = rig.farm.tune(WORKLOAD, trials=trials)
    assert (result.outcomes, result.best.config) == ({"ok": trials}, DEFAULT)


def test_a_space_smaller_than_the_budget_ends(rig, monkeypatch):
    monkeypatch.setattr(CpuContraction, "default", lambda _: {**DEFAULT, "tile_rows": 1})
    monkeypatch.setattr(
        CpuContraction, "repair", lambda _, config: {**DEFAULT, "tile_rows": 1 + config["tile_rows"] % 3}
    )
    rig.add_puppet().serve()
    result = rig.farm.tune(tunefarm.matmul(48, 80, 41), trials=100)  # No other test has left its search behind.
    assert (result.state, result.outcomes) == ("done", {"ok": 3})
    assert "no untried schedule" in result.message


def test_eight_equal_jobs_measure_nothing_twice_and_leave_one_entry(rig):
    jobs = [rig.farm.submit(WORKLOAD, trials=3, seed=1) for _ in range(8)]
    puppets = [rig.add_puppet(name).serve() for name in "ab"]
    assert [job.wait().outcomes for job in jobs] == [{"ok": 3}] * 8
    assert len({str(trial.config) for job in jobs for trial in job.trials()}) == 24
    binaries = puppets[0].seen + puppets[1].seen
    assert len(set(binaries)) == len(binaries) == 24
    assert len(rig.farm.cache()) == 1


def test_an_equal_job_with_no_budget_takes_the_answer_of_the_one_before_it(rig):
    rig.add_puppet()
    first = rig.farm.submit(WORKLOAD, trials=2)
    until(lambda: first.info().state == "running")
    second = rig.farm.submit(WORKLOAD)
    rig.add_puppet("worker").serve()
    assert (second.wait().outcomes, second.wait().best) == ({}, first.wait().best)


def test_the_incumbent_stays_until_it_is_clearly_beaten(rig):
    puppet = rig.add_puppet().serve()
    first = rig.farm.tune(WORKLOAD, trials=1).best
    (incumbent,) = puppet.seen
    for rival_us, stays in ((99.5, True), (90, False)):
        puppet.latency_us = lambda one, _, rival_us=rival_us: 100 if one.kernel.sha256 == incumbent else rival_us
        assert (rig.farm.tune(WORKLOAD, trials=2).best.config == first.config) == stays


def test_a_source_that_never_compiles_stops_early_and_poisons_nothing(rig, monkeypatch):
    rig.add_puppet().serve()
    render = CpuContraction.render
    with monkeypatch.context() as broken, pytest.raises(tunefarm.JobFailedError) as failure:
        broken.setattr(CpuContraction, "render", lambda *args: dataclasses.replace(render(*args), text="#error oh no"))
        rig.farm.tune(WORKLOAD, trials=100)
    assert str(failure.value).count("oh no") == 1
    assert 0 < failure.value.info.outcomes["compile_error"] < 40
    assert rig.farm.cache() == []
    assert rig.farm.tune(WORKLOAD, trials=1).best.config == DEFAULT


@pytest.mark.parametrize("writer", ["tracker", "compiler"])
def test_a_job_waits_while_there_is_no_room_to_compile_and_blames_no_candidate(rig, monkeypatch, writer):
    def run_without_room(command, files, limit_s):
        if writer == "tracker":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return run(["cp", *files, "/dev/full"], files, limit_s)

    run = confined._run
    rig.add_puppet().serve()
    monkeypatch.setattr(confined, "_run", run_without_room)
    with pytest.raises(tunefarm.UnreachableError, match="no room"):  # So an agent tries again.
        rig.add_puppet("newcomer", target=made_up_target(model="2"))
    job = rig.farm.submit(WORKLOAD, trials=3)
    until(lambda: "No space left on device" in job.info().message)
    monkeypatch.setattr(confined, "_run", run)
    assert job.wait().outcomes == {"ok": 3}


def test_a_job_says_what_it_waits_for_and_its_clock_waits_too(rig):
    rig.add_puppet().sync(leaving=True)
    rig.add_puppet("another", target=made_up_target(model="2"))
    job = rig.farm.submit(WORKLOAD, target=made_up_target().name.upper(), seconds=0.5)
    with pytest.raises(TimeoutError):
        job.wait(timeout=1)
    assert (job.info().state, job.info().spent_s) == ("queued", 0)
    assert "waiting for a device" in job.info().message
    assert f"the fleet has {made_up_target(model='2').name} (1)" in job.info().message
    assert rig.workers.starts == 0
    rig.add_puppet().serve()
    assert job.wait().best.target == made_up_target().name


def test_impossible_jobs_are_refused_at_once(rig):
    rig.add_puppet(cores=2)
    for workload, target, message in [
        (WORKLOAD, "a100", "unknown target 'a100'; use one of .*sm_80"),
        (tunefarm.matmul(200_000, 200_000, 8), None, "more than the device's 16.0 GiB"),
        (tunefarm.matmul(8, 8, 8, threads=3), "CPU", "lower --threads"),
    ]:
        with pytest.raises(tunefarm.InputError, match=message):
            rig.farm.submit(workload, target=target)
    assert rig.farm.jobs() == []


def test_cancelling_keeps_finished_trials_even_those_still_on_the_device(rig):
    puppet, job = rig.add_puppet(), rig.farm.submit(WORKLOAD, trials=50)
    lease = puppet.take()
    assert job.cancel().state == "cancelled"
    assert puppet.call("Heartbeat", HeartbeatRequest(session=puppet.session)).wanted_lease == ""
    assert not puppet.sync(puppet.report(lease)).token
    assert rig.farm.job(job.id).cancel().outcomes == {"ok": len(lease.candidates)}
    assert rig.farm.cache() == []


def test_a_job_resumes_after_a_restart_and_ends_with_its_budget(rig):
    puppet, job = rig.add_puppet(), rig.farm.submit(WORKLOAD, trials=16)
    lease = puppet.take()
    while len(before := job.trials()) < 5:
        lease = puppet.sync(puppet.report(lease), wait_s=1)
    rig.restart()
    rig.add_puppet().serve()
    assert job.wait().outcomes == {"ok": 16}
    assert all(trial in job.trials() for trial in before)
    assert len({str(trial.config) for trial in job.trials()}) == 16


def test_the_tracker_keeps_nothing_of_an_ended_job_in_memory(rig):
    rig.add_puppet().serve()
    rig.farm.tune(WORKLOAD, trials=6)
    rig.farm.submit(WORKLOAD, trials=50).cancel()
    fleet = rig.tracker.context.fleet
    until(
        lambda: not (rig.tracker.busy or any(lane.queues for lane in fleet.scheduler.lanes.values()) or fleet._awaited)
    )
    assert not rig.tracker.jobs.running


def test_an_offline_device_refuses_nothing(rig):
    rig.add_puppet(cores=1).sync(leaving=True)
    assert "waiting for a device" in rig.farm.submit(tunefarm.matmul(8, 8, 8, threads=2)).info().message


def test_a_default_that_timed_out_is_tried_again_and_an_incumbent_that_times_out_stays(rig):
    puppet, report = rig.add_puppet(), Puppet.report
    slow = {tasks.build(Problem(WORKLOAD, made_up_target()), DEFAULT).binary.digest}

    def with_timeouts(lease):
        answer = report(puppet, lease)
        for candidate in (one for one in lease.candidates if one.kernel.sha256 in slow):
            answer.results[candidate.id].CopyFrom(Measurement(outcome="run_timeout"))
        return answer

    puppet.report = with_timeouts
    puppet.serve()
    first = rig.farm.tune(WORKLOAD, trials=2)
    assert first.outcomes == {"ok": 1, "run_timeout": 1}
    slow.symmetric_difference_update(puppet.seen)
    second = rig.farm.tune(WORKLOAD, trials=1)
    assert [(trial.config, trial.outcome) for trial in rig.farm.job(second.job).trials()] == [(DEFAULT, "ok")]
    assert second.best == first.best
    assert "could not be compared" in second.message
