"""When a job stops, and what its final round may publish."""

import itertools
import statistics

import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tunefarm.core.budget import Budget
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import peak_probe
from tunefarm.search.pacing import patience
from tunefarm_api.v1.fleet_pb2 import Measurement
from tunefarm_tracker.jobs import rounds
from tunefarm_tracker.workers import tasks

WORKLOAD = tunefarm.matmul(48, 80, 40)
PROBLEM = Problem(WORKLOAD, made_up_target())


@pytest.fixture
def puppet(rig, monkeypatch):
    monkeypatch.setattr(rounds, "_PAUSE_S", 0)
    return rig.add_puppet()


def in_final_rounds(puppet, *latencies_us):
    """Trials take 10 µs. Each final round takes the next of these times."""
    times, by_lease = itertools.chain(latencies_us, itertools.repeat(None)), {}

    def latency_us(_, lease):
        if lease.HasField("peak_probe") and lease.token not in by_lease:
            by_lease[lease.token] = next(times)
        return by_lease.get(lease.token, 10)

    puppet.latency_us = latency_us
    puppet.serve()


def test_a_final_round_that_disagrees_with_the_trials_is_run_again(rig, puppet):
    in_final_rounds(puppet, 44, 10.5)
    result = rig.farm.tune(WORKLOAD, trials=3)
    assert (result.best.latency_us, result.message, result.best.conditions) == (10.5, "", None)


def test_on_a_host_that_stays_busy_the_least_disturbed_round_counts_and_the_job_says_so(rig, puppet):
    in_final_rounds(puppet, 44, 20, 30)
    result = rig.farm.tune(WORKLOAD, trials=3)
    assert result.best.latency_us == 20
    assert "2.0 times as long as the trials" in result.message
    assert (
        rig.farm.query(WORKLOAD).conditions == "timed in a disturbed round, which took 2.0 times as long as the trials"
    )


def test_a_winner_of_the_trials_that_loses_to_the_default_is_not_promoted(rig, puppet):
    config = tasks.space_of(PROBLEM).default()
    default = tasks.build(PROBLEM, config).binary.digest
    puppet.latency_us = lambda one, lease: 100 if one.kernel.sha256 == default else 101 if lease.final_round else 90
    puppet.serve()
    assert rig.farm.tune(WORKLOAD, trials=4).best.config == config


def run_at(puppet, share_of_peak, baseline_us=100):
    def with_baseline(lease, report=puppet.report):
        answer = report(lease)
        for result in answer.results.values():
            result.MergeFrom(Measurement(yardstick_us=puppet.baseline_us))
        return answer

    puppet.baseline_us = baseline_us
    puppet.report, puppet.peak_probe_us = with_baseline, 100 * share_of_peak * peak_probe(PROBLEM)[1] / WORKLOAD.flops
    puppet.serve()


@pytest.mark.parametrize(("share_of_peak", "reason"), [(0.97, "near the device's peak"), (0.8, "plateaued")])
def test_with_no_budget_a_job_stops_near_the_peak_or_on_a_plateau(rig, puppet, share_of_peak, reason):
    run_at(puppet, share_of_peak)
    result = rig.farm.tune(WORKLOAD)
    assert reason in result.message
    assert (result.outcomes["ok"] > patience(0, guided=True)) == (reason == "plateaued")


def test_a_budget_is_spent_in_full_unless_it_is_only_a_limit(rig, puppet):
    run_at(puppet, 0.99)
    assert rig.farm._tune(WORKLOAD, Budget(trials=30, stops_early=True), None).outcomes["ok"] < 30
    assert rig.farm.tune(WORKLOAD, trials=12).outcomes == {"ok": 12}


def test_ray_starts_only_for_a_job_with_enough_work_left(rig):
    rig.workers.expect(work_s=3)
    assert rig.workers.starts == 0
    rig.workers.expect(work_s=60)
    assert rig.workers.starts == 1


def test_a_share_of_the_peak_that_cannot_be_true_stops_nothing(rig, puppet):
    run_at(puppet, 1.2)
    assert "plateaued" in rig.farm.tune(WORKLOAD).message


def test_speedups_over_an_earlier_releases_default_do_not_count_towards_the_peak(rig, puppet, monkeypatch):
    run_at(puppet, 0.85, baseline_us=120)
    rig.farm.tune(WORKLOAD, trials=3)
    space = tasks.space_of(PROBLEM)
    monkeypatch.setattr(space, "_default", space.adapt({**space.default(), "tile_rows": 1}))
    puppet.baseline_us = 100
    assert "plateaued" in rig.farm._tune(WORKLOAD, Budget(trials=60, stops_early=True), None).message


@pytest.mark.parametrize(("joined_us", "keeps_default"), [(90, False), (103, True)])
def test_a_range_gets_the_default_alone_if_its_joined_kernel_is_slower(rig, puppet, joined_us, keeps_default):
    ranged = Problem(tunefarm.matmul(range(1, 4097), 16, 16), made_up_target())
    config = tasks.space_of(ranged).default()
    default, plain = tasks.build(ranged, config).binary.digest, puppet.report

    def by_size(lease):
        report, other_us = plain(lease), joined_us if lease.final_round and not lease.without_library else 90
        for one in lease.candidates:
            # The default's table ends where finalists are timed, so only the joined kernel meets the range's upper end.
            each_us, top = (100, 1024) if one.kernel.sha256 == default else (other_us, 4096)
            timed = [
                {"sizes": [rows], "samples_us": [each_us * rows] * 5, "yardstick_us": 100 * rows}
                for (rows,) in (at.sizes for at in lease.timed_sizes)
                if rows <= top
            ]
            samples_us = [statistics.geometric_mean(at["samples_us"][0] for at in timed)] * 5
            report.results[one.id].CopyFrom(Measurement(outcome="ok", samples_us=samples_us, by_size=timed))
        return report

    puppet.report = by_size
    puppet.serve()
    assert (list(rig.farm.tune(ranged.workload, trials=3).best.range.variants) == [config]) == keeps_default
