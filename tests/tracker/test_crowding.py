"""Many jobs, many entries and large imports are taken a little at a time."""

import asyncio
import random

import pytest

import tunefarm
from benchmarks.made_up import write_recording
from tests.support.entries import store_entries
from tests.support.farms import TOKEN
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tunefarm.client.models import Models
from tunefarm.client.session import Session
from tunefarm.core.target import Problem
from tunefarm.formats.recordings.reading import read_recording
from tunefarm.search import pool
from tunefarm.wire.messages import write_workload
from tunefarm_api.v1 import jobs_pb2
from tunefarm_api.v1.jobs_pb2_grpc import JobsStub
from tunefarm_tracker.cache import queries
from tunefarm_tracker.jobs import slots
from tunefarm_tracker.store.tables import entries, imported_trials, jobs

TARGET = made_up_target()


def submit_all(rig, workloads):
    requests = [
        jobs_pb2.SubmitJobRequest(request_id=str(one), workload_json=write_workload(one), trials=1) for one in workloads
    ]
    return [one.id for one in rig.admin.call(JobsStub, "SubmitJobs", jobs_pb2.SubmitJobsRequest(jobs=requests)).items]


def test_the_index_finds_what_a_search_of_all_entries_does(rig_on_each_store, monkeypatch):
    monkeypatch.setattr(queries, "_SUITS", 0)
    rig, rng = rig_on_each_store, random.Random(0)
    rig.add_puppet()
    stored = []

    def draw():
        return tunefarm.bmm(*(rng.randrange(8, 64) for _ in range(4)))

    def check():
        for asked in (draw() for _ in range(15)):
            distances = {str(one): pool.distance(asked.extents, one.extents) for one in stored}
            answer = rig.farm.query(asked)
            if (least := min(distances.values())) <= 2:
                assert distances[answer.neighbour] == pytest.approx(least)
            else:
                assert answer.match == "predicted"

    for _ in range(2):  # The second lot arrives after the index was built.
        rig.write(store_entries, more := [draw() for _ in range(60)], TARGET)
        stored += more
        check()
    for gone in stored[20:]:
        rig.write(entries.remove_all, Problem(gone, TARGET))
    del stored[20:]
    check()


def test_only_a_few_of_a_submitters_jobs_run_at_once_and_all_end(rig, monkeypatch):
    monkeypatch.setattr(slots, "MIN_SLOTS", 2)
    ids = submit_all(rig, [tunefarm.softmax(rows, 16) for rows in range(1, 6)])
    puppet = rig.add_puppet()
    theirs = rig.connect_as("submitter", "other").submit(tunefarm.softmax(9, 16), trials=1)

    def waiting():
        return [one.job for one in rig.farm.jobs() if "earlier jobs" in one.message]

    until(lambda: sum(one.state == "running" for one in rig.farm.jobs()) == 3 == len(waiting()))
    assert set(waiting()) < set(ids)
    puppet.serve()
    assert [one.wait().state for one in (theirs, *map(rig.farm.job, ids))] == ["done"] * 6


def test_a_job_of_higher_priority_needs_no_free_slot():
    async def scenario():
        gate, admitted = slots.Slots(lambda _: 0), []

        async def job(name, priority):
            async with gate.take("target", "owner", priority):
                admitted.append(name)
                await asyncio.Event().wait()

        tasks = [asyncio.create_task(job(name, name == 99)) for name in (*range(slots.MIN_SLOTS + 1), 99)]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        return admitted

    assert asyncio.run(scenario()) == [*range(slots.MIN_SLOTS), 99]


def test_many_jobs_are_taken_all_or_none_and_once(rig_on_each_store, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_UNFINISHED", 3)
    rig, workloads = rig_on_each_store, [tunefarm.softmax(rows, 16) for rows in range(1, 5)]
    with pytest.raises(tunefarm.TunefarmError, match="none of these 4"):
        submit_all(rig, workloads)
    puppet = rig.add_puppet()
    with pytest.raises(tunefarm.InputError, match="because of softmax 9 16 --threads 8"):
        submit_all(rig, [workloads[0], tunefarm.softmax(9, 16, threads=2 * puppet.device.cores)])
    assert rig.farm.jobs() == []
    assert submit_all(rig, workloads[:3]) == submit_all(rig, workloads[:3])
    assert len(rig.farm.jobs()) == 3


def test_cancelling_all_spares_other_submitters_unless_an_admin_asks(rig):
    other = rig.token("submitter", "other")
    own = submit_all(rig, [tunefarm.softmax(rows, 16) for rows in (1, 2)])
    with tunefarm.connect(rig.address, token=other) as farm, Session(rig.address, other) as session:
        theirs = farm.submit(tunefarm.softmax(3, 16))
        with pytest.raises(tunefarm.AccessDeniedError):
            session.call(JobsStub, "CancelJobs", jobs_pb2.CancelJobsRequest(everyone=True))
        assert rig.admin.call(JobsStub, "CancelJobs", jobs_pb2.CancelJobsRequest()).ids == own
        assert rig.admin.call(JobsStub, "CancelJobs", jobs_pb2.CancelJobsRequest(everyone=True)).ids == [theirs.id]
    assert not rig.tracker.jobs.running


@pytest.mark.parametrize("sealed", [True, False])
def test_an_import_that_its_tracker_left_is_finished_if_it_was_sealed_and_else_dropped(
    rig_on_each_store, tmp_path, sealed
):
    rig, recording = rig_on_each_store, read_recording(write_recording(tmp_path, 4))
    problem = recording.imported
    batches = imported_trials.batches(problem, recording)
    rig.write(imported_trials.stage, "left", batches)
    if sealed:
        rig.write(imported_trials.seal, "left", [problem])
        rig.write(imported_trials.take_batch, "left", True)
    rig.restart()
    until(lambda: not rig.write(imported_trials.staged))
    with Models(rig.address, TOKEN) as models:
        assert models.import_trials([recording])[0] == (0 if sealed else len(recording.rows))
    assert len(batches) > 1
