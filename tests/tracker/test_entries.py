"""What jobs for a user's kernel leave in the cache, when their lists of values differ or the wall clock steps."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

import tunefarm
from tests.support.clocks import step_wall_clock
from tests.support.kernels import made_up_target
from tunefarm.core.schedule import Binary, Build, Entrypoint
from tunefarm.core.target import FLUSHED, WARM, Problem
from tunefarm.kernels.backends import space_for
from tunefarm_agent.devices import find_cpu
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location
from tunefarm_tracker.store.tables import entries, problems

SOURCE = "void f(float *out) { volatile int own = way; for (int i = 0; i < 4; i++) out[i] = own == 1; }"
OUT = {"name": "out", "dtype": "float32", "shape": [4], "role": "out"}


def listing(*ways):
    return tunefarm.custom_kernel("f", SOURCE, parameters={"way": ways}, arguments=[OUT])


def problem_of(*ways, timing=WARM):
    return Problem(listing(*ways), made_up_target(), timing)


def win(connection, problem, way, latency_us):
    build = Build(Binary(Entrypoint("f", 0, ()), bytes([way])), SOURCE, "cc")
    problems.save_problem(connection, problem, None)
    entries.save(connection, problem, space_for(problem).schedule({"way": way}), build, "a", {"latency_us": latency_us})


def served(connection, problem):
    return (entry := entries.find(connection, problem)) and entry.schedule.config["way"]


@pytest.fixture
def write(migrated_url):
    async def call(*arguments):
        return await database.write(*arguments)

    with contextlib.closing(Database(Location.named(migrated_url))) as database:
        yield lambda *arguments: asyncio.run(call(*arguments))


def test_a_wider_job_on_a_slower_day_beats_a_narrower_ones_entry_and_leaves_it(write):
    narrow, wide = problem_of(0, 2), problem_of(0, 2, 3)
    write(win, narrow, 2, 10.0)
    write(win, wide, 3, 20.0)
    assert (write(served, narrow), write(served, wide)) == (2, 3)
    write(win, replace(wide, timing=FLUSHED), 3, 30.0)
    assert write(served, replace(narrow, timing=FLUSHED)) == 2


def test_an_entry_that_fails_against_a_wider_jobs_default_still_answers_its_own(write):
    narrow, wide = problem_of(2), problem_of(0, 2)
    for problem in (narrow, wide):
        write(win, problem, 2, 10.0)
    write(lambda connection: entries.reject(connection, entries.find(connection, wide), "a"))
    assert (write(served, narrow), write(served, wide)) == (2, None)


def test_a_wider_job_whose_default_was_judged_wrong_leaves_the_narrower_entry(rig):
    rig.add_agent(device=find_cpu().taking_custom())
    narrow = rig.farm.tune(listing(1, 0))
    assert rig.farm.tune(listing(0, 1, 2)).best.config["way"] != 1
    assert rig.farm.query(listing(1, 0), exact=True) == narrow.best
    assert rig.farm.tune(listing(0, 1, 2), trials=1, remeasure=True).best.config["way"] != 1
    assert rig.farm.query(listing(1, 0), exact=True) == narrow.best


def test_a_job_during_which_the_wall_clock_steps_back_leaves_its_entry(rig, monkeypatch):
    def stepping_back(*arguments):
        step_wall_clock(monkeypatch, -3600)
        return save(*arguments)

    save = entries.save
    monkeypatch.setattr(entries, "save", stepping_back)
    rig.add_agent(device=find_cpu().taking_custom())
    best = rig.farm.tune(listing(0, 2)).best
    assert rig.farm.query(listing(0, 2), exact=True) == rig.farm.query(listing(2, 0), exact=True) == best
