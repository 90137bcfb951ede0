"""`tracker --explore`: idle devices tune the shapes near those that users ask for."""

import contextlib

import pytest

import tunefarm
from tests.support.farms import Rig
from tests.support.programs import until
from tunefarm.core import budget
from tunefarm_tracker.jobs import explorer

ASKED = tunefarm.matmul(16, 48, 32)
NEAR = [tunefarm.matmul(rows, 48, 32) for rows in (8, 16, 32)]


@pytest.fixture
def farm_that(tmp_path, compiled_once, monkeypatch):
    monkeypatch.setattr(explorer, "_SWEEP_S", 0.02)
    monkeypatch.setattr(budget, "MAX_UNBUDGETED_TRIALS", 2)
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(contextlib.closing(Rig(tmp_path / "farm.db", **settings)))


def test_idle_devices_tune_what_was_asked_for_and_its_neighbours_and_go_no_further(farm_that):
    rig = farm_that(explores=True)
    rig.add_puppet().serve()
    assert rig.farm.query(ASKED).match == "predicted"
    until(lambda: len(rig.farm.cache()) == len(NEAR))
    rig.farm.query(tunefarm.softmax(1, 64))
    until(lambda: len(rig.farm.cache()) == len(NEAR) + 1)
    assert [job.submitter for job in rig.farm.jobs()] == [explorer.SUBMITTER] * (len(NEAR) + 1)
    assert {rig.farm.query(one).match for one in NEAR} == {"exact"}


def test_a_users_trials_go_before_an_exploring_jobs(farm_that):
    rig = farm_that(explores=True)
    puppet = rig.add_puppet()
    rig.farm.query(ASKED)
    lane = rig.tracker.context.fleet.scheduler.lanes[puppet.device.target.name]
    until(lambda: sum(bool(queue.waiting) for queue in lane.queues) == 1)
    job = rig.farm.submit(tunefarm.matmul(40, 40, 40), trials=1)
    until(lambda: sum(bool(queue.waiting) for queue in lane.queues) == 2)
    assert puppet.take().job == job.id


def test_nothing_is_explored_unless_the_operator_asks(farm_that):
    rig = farm_that()
    rig.add_puppet().serve()
    rig.farm.query(ASKED)
    for rows in (40, 50):
        rig.farm.tune(tunefarm.matmul(rows, 40, 40), trials=2)
    assert len(rig.farm.jobs()) == 2
