import pytest

import tunefarm
from tests.support.clocks import step_wall_clock
from tests.support.commands import run, run_json
from tests.support.farms import TOKEN
from tests.support.jobs import scale_job
from tests.support.programs import until
from tests.support.recordings import made_up
from tunefarm.client.models import Models
from tunefarm.search import pool as pool_limits
from tunefarm_agent.devices import find_cpu
from tunefarm_api.v1 import admin_pb2
from tunefarm_api.v1.admin_pb2_grpc import AdminStub
from tunefarm_tracker import pruning
from tunefarm_tracker.fleet import dispatch
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.queries import pool, retention
from tunefarm_tracker.store.tables import devices
from tunefarm_tracker.workers import tasks

WORKLOAD, OTHER, THIRD = (tunefarm.matmul(rows, 64, 32) for rows in (48, 40, 24))
DAY_S = 86_400


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    """The model needs few trials, a batch has few rows, and each call does one batch."""
    monkeypatch.setattr(pool_limits, "MAX_TRIALS", 6)
    monkeypatch.setattr(retention, "HINTS_FROM_EACH", 2)
    monkeypatch.setattr(retention, "BATCH", 7)
    monkeypatch.setattr(pruning, "_CALL_S", 0)


def read(rig, *arguments):
    async def step():
        return await rig.tracker.context.database.read(*arguments)

    return rig.run(step())


def count(rig, table):
    return len(read(rig, lambda connection: connection.execute(table.select()).all()))


def pooled(rig):
    templates = map(tasks.template_of, read(rig, pool.templates).values())
    return [{row for one in read(rig, pool.sample, template) for row in one.rows} for template in templates]


def test_old_trials_and_jobs_go_and_the_cache_the_model_and_running_jobs_keep_theirs(
    rig_on_each_store, monkeypatch, tmp_path
):
    rig = rig_on_each_store
    rig.add_puppet().serve().latency_us = lambda one, _: 100 + 100 / (1 + one.id)
    old, built_on = rig.farm.tune(WORKLOAD, trials=9), rig.farm.tune(OTHER, trials=6)
    with Models(rig.address, TOKEN) as models:
        models.import_trials([made_up(tmp_path)])
    assert not any(rig.admin.prune(older_than_s=90 * DAY_S))
    step_wall_clock(monkeypatch, 100 * DAY_S)
    recent = rig.farm.tune(THIRD, trials=5)
    running = rig.farm.submit(OTHER, trials=1000)
    until(running.trials)
    rig.admin.manage_device("puppet", "drain")
    until(lambda: rig.states() == {"puppet": "drained"})
    before = rig.farm.cache(), pooled(rig), rig.farm.job(recent.job).trials(), rig.farm.job(built_on.job).trials()
    foreseen = rig.admin.prune(dry_run=True, older_than_s=90 * DAY_S)
    assert len(rig.farm.job(old.job).trials()) == 9
    assert rig.admin.prune(older_than_s=90 * DAY_S) == foreseen
    assert foreseen.jobs == 1 and foreseen.trials > 9
    assert not any(rig.admin.prune(older_than_s=90 * DAY_S))
    assert before == (rig.farm.cache(), pooled(rig), *(rig.farm.job(one.job).trials() for one in (recent, built_on)))
    assert {job.job for job in rig.farm.jobs()} == {built_on.job, recent.job, running.id}
    assert rig.farm.export(WORKLOAD, tmp_path / "export")
    running.cancel()
    rig.admin.manage_device("puppet", "resume")
    assert rig.farm.tune(WORKLOAD, trials=2).outcomes == {"ok": 2}


def test_only_devices_that_have_long_been_offline_are_forgotten(rig, monkeypatch):
    monkeypatch.setattr(dispatch, "_TURNS_TO_MARK_SEEN", 1)
    puppets = {name: rig.add_puppet(name) for name in ("gone", "drained", "lately", "online")}
    rig.admin.manage_device("drained", "drain")
    for name in ("gone", "drained"):
        puppets[name].sync(leaving=True)
    rig.admin.create_token("reader")  # Writes keep their order, so none that marks those two is left.
    step_wall_clock(monkeypatch, 100 * DAY_S)
    until(lambda: not read(rig, devices.unseen_since, ["lately"], devices.time.time() - DAY_S))
    puppets["lately"].sync(leaving=True)
    assert [rig.admin.prune(dry_run, 90 * DAY_S).devices for dry_run in (True, False, False)] == [1, 1, 0]
    assert rig.states() == {"drained": "drained", "lately": "offline", "online": "idle"}
    assert count(rig, schema.devices) == 3


def test_a_users_kernel_keeps_its_entry_its_defaults_and_a_waiting_jobs_data(rig, tmp_path):
    plain = tunefarm.read_job(scale_job(tmp_path, "[1, 2, 3]", "[1, 2, 4, 8, 16]"))
    with_data = tunefarm.read_job(scale_job(tmp_path, '"inout"', '"inout"\ndata = "x.npy"\nexpected = "y.npy"'))
    job = rig.farm.submit(with_data, trials=1)
    assert not any(rig.admin.prune(older_than_s=0))
    rig.add_agent(device=find_cpu().taking_custom())
    job.wait()
    best, trials = rig.farm.tune(plain).best, count(rig, schema.trials)
    gone = rig.admin.prune(older_than_s=0)
    assert (gone.jobs, gone.artifacts, count(rig, schema.trials)) == (2, 2, trials)
    assert rig.farm.query(plain, exact=True) == best


def test_the_command_reads_an_age_and_refuses_what_is_none(named_rig, monkeypatch):
    named_rig.farm.submit(WORKLOAD, trials=1).cancel()
    step_wall_clock(monkeypatch, 89 * DAY_S)
    assert "would delete 0 trials, 0 jobs" in run("prune", "--older-than", "90d", "--dry-run").stdout
    assert "s, min, h, d or w" in run("prune", "--older-than", "6m", status=2).stderr
    assert run_json("prune", "--older-than", "12W")["jobs"] == 1
    for bad in ({"older_than_s": -1}, {"older_than_s": float("nan")}, {"older_than_s": 1, "page_token": "jobs:x"}):
        with pytest.raises(tunefarm.InputError):
            named_rig.admin.call(AdminStub, "Prune", admin_pb2.PruneRequest(**bad))
