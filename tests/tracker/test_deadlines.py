"""No caller holds up another, and nothing holds up the tracker's exit."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tunefarm.core.target import Problem
from tunefarm.runtime import cores
from tunefarm_tracker.access import guard
from tunefarm_tracker.services.jobs import JobsService
from tunefarm_tracker.threads import Threads
from tunefarm_tracker.workers import pool, tasks

WORKLOAD, STUCK = tunefarm.matmul(48, 80, 40), tunefarm.matmul(13, 13, 13)


def test_a_caller_whose_queries_are_stuck_holds_up_nobody_else(rig, monkeypatch):
    predict, release, stuck = tasks.predict, threading.Event(), []

    def planted(problem, guidance):
        if problem.workload == STUCK:
            stuck.append(problem)
            release.wait(120)
        return predict(problem, guidance)

    monkeypatch.setattr(tasks, "predict", planted)
    rig.add_puppet()
    greedy, other = rig.connect_as("reader", "greedy"), rig.connect_as("submitter", "other")
    with ThreadPoolExecutor(40) as threads:
        try:
            queries = [threads.submit(greedy.query, STUCK) for _ in range(40)]
            until(lambda: len(stuck) >= pool.THREADS_FOR_EACH_CALLER)
            assert other.query(WORKLOAD).match == "predicted"
            other.submit(WORKLOAD).cancel()
            assert len(stuck) == pool.THREADS_FOR_EACH_CALLER
        finally:
            release.set()
    assert {query.result().match for query in queries} == {"predicted"}


def test_work_that_spins_is_interrupted_and_gives_up_its_place():
    def spin():
        while True:
            pass

    async def main(threads):
        with pytest.raises(tunefarm.TunefarmError, match="gave up on this after 2 s"):
            await threads.run(spin)
        return await threads.run(lambda: "free")

    assert asyncio.run(asyncio.wait_for(main(Threads(1, limit_s=2)), 120)) == "free"


def test_work_keeps_its_place_when_its_caller_hangs_up():
    started, release, order = threading.Event(), threading.Event(), []

    async def main(threads):
        first = asyncio.create_task(threads.run(lambda: (started.set(), release.wait(120), order.append("first"))))
        await asyncio.to_thread(started.wait)
        first.cancel()
        second = asyncio.create_task(threads.run(lambda: order.append("second")))
        await asyncio.wait([second], timeout=0.2)
        release.set()
        await second

    asyncio.run(main(Threads(1)))
    assert order == ["first", "second"]


def test_a_call_that_never_ends_is_given_up(request, monkeypatch):
    monkeypatch.setattr(JobsService, "ListJobs", lambda *_: asyncio.Event().wait())
    rig = request.getfixturevalue("rig")
    monkeypatch.setattr(guard, "DEADLINE_S", 0.1)
    with pytest.raises(tunefarm.TunefarmError, match=r"gave up on this after 0\.1 s"):
        rig.farm.jobs()


def test_an_untuned_query_does_not_wait_for_a_kernel_that_is_being_timed(rig, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rig.add_puppet()
    monkeypatch.setattr(cores, "MAX_WAIT_S", 300)
    with cores.quiet_cores(sorted(os.sched_getaffinity(0))):
        waiting = [asyncio.run_coroutine_threadsafe(rig.workers.run(int), rig._loop) for _ in range(40)]
        assert rig.farm.query(WORKLOAD).match == "predicted"
        assert rig.farm.explain(WORKLOAD).words
        assert rig.farm.explain(WORKLOAD, target="t4").words
        space = tasks.space_of(problem := Problem(WORKLOAD, made_up_target()))
        assert rig.run(rig.workers.run_for_caller(tasks.build_now, problem.target, space.render(space.default())))
        assert not any(one.done() for one in waiting)
    assert [one.result(120) for one in waiting] == [0] * 40


STUCK_FARM = """
import asyncio, os, signal, sys, threading
from tunefarm.cli import embedded, stopping

place, idle = sys.argv[1], embedded._until_idle
stopping.GRACE_S = 3600 if place == "task" else 1

def spin():
    if place == "loop":
        os.kill(os.getpid(), signal.SIGTERM)
    while True:
        pass

async def until_idle(tracker, clients):
    loop = asyncio.get_running_loop()
    if place == "task":
        loop.kept = loop.create_task(tracker.context.workers.run_for_caller(threading.Event().wait))
    elif place == "store":
        tracker.context.database.read(lambda _: threading.Event().wait())
    else:
        loop.call_soon(spin)
    await idle(tracker, clients)

embedded._until_idle, embedded._LINGER_S = until_idle, 0
embedded.main()
"""


@pytest.mark.parametrize(("place", "status"), [("task", 0), ("store", 1), ("loop", 1)])
def test_an_embedded_farm_exits_wherever_work_is_stuck(place, status):
    done = subprocess.run([sys.executable, "-c", STUCK_FARM, place], capture_output=True, text=True, timeout=200)
    assert (done.returncode, "most recent call first" in done.stderr) == (status, bool(status)), done.stderr
