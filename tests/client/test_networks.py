"""A large model's budget, on a simulated farm that has the tracker's limits and a made-up clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import tunefarm
from tunefarm.client import window
from tunefarm.client.networks import NetworkTuning
from tunefarm.core.budget import Budget
from tunefarm.core.reports import JobInfo, ScheduleInfo
from tunefarm_tracker.jobs.slots import MIN_SLOTS
from tunefarm_tracker.store.tables.jobs import MAX_UNFINISHED

TRIAL_S = 10.0


def tuned(workload):
    return ScheduleInfo(
        match="exact",
        verified=True,
        latency_us=100.0,
        origin="measured",
        template="t",
        config={},
        workload=str(workload),
        target="cpu",
    )


class SimulatedFarm:
    """In each wait, every job that has a slot runs one trial."""

    def __init__(self):
        self.now, self.unfinished = 0.0, []

    def start(self, workload, budget):
        if len(self.unfinished) == MAX_UNFINISHED:
            raise tunefarm.TunefarmError("too many unfinished jobs")
        self.unfinished.append(SimulatedJob(self, workload, budget))
        return self.unfinished[-1]

    def step(self):
        self.now += TRIAL_S
        for job in self.unfinished[:MIN_SLOTS]:
            trials = job.info().outcomes.get("ok", 0) + 1
            job._info = replace(job.info(), outcomes={"ok": trials})
            if job.budget.trials_left(trials, trials * TRIAL_S) <= 0:
                job._info = replace(job.info(), state="done")
                self.unfinished.remove(job)


class SimulatedJob:
    def __init__(self, farm, workload, budget):
        self.budget, self.wait = budget, lambda _: farm.step()
        self._info = JobInfo(
            job=str(id(self)),
            state="running",
            outcomes={},
            best=tuned(workload),
            message="",
            workload=str(workload),
            target="cpu",
            trials=budget.trials,
            seconds=budget.seconds,
            spent_s=0.0,
            created_unix_s=0.0,
        )

    def info(self):
        return self._info


@pytest.fixture
def farm(monkeypatch):
    farm = SimulatedFarm()
    monkeypatch.setattr(window, "time", SimpleNamespace(monotonic=lambda: farm.now))
    return farm


def tune(farm, count, budget):
    network = tunefarm.Network({tunefarm.softmax(rows, 8): 1 for rows in range(1, count + 1)})
    return NetworkTuning(network, {}, lambda workload, share, _: lambda: farm.start(workload, share), None).run(budget)


def test_a_model_with_more_workloads_than_may_be_queued_is_tuned_whole(farm):
    info = tune(farm, MAX_UNFINISHED + 1, Budget(trials=5000))
    assert (info.state, info.outcomes, farm.unfinished) == ("done", {"ok": 5000}, [])
    assert [one.after_us for one in info.workloads] == [100.0] * (MAX_UNFINISHED + 1)


@pytest.mark.parametrize(
    ("count", "seconds"), [(4 * MIN_SLOTS, 200), (4 * MIN_SLOTS, 1000), (MAX_UNFINISHED + 1, 4000)]
)
def test_a_models_seconds_hold_though_its_jobs_take_turns(count, seconds, farm):
    tune(farm, count, Budget(seconds=seconds))
    assert seconds <= farm.now <= seconds + TRIAL_S


def test_every_workload_gets_its_first_trial_however_late(farm):
    info = tune(farm, 3 * MIN_SLOTS, Budget(seconds=1))
    assert (info.state, info.outcomes) == ("done", {"ok": 3 * MIN_SLOTS})
