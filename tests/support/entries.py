"""Fills a cache with made-up entries, which all hold the first workload's default kernel."""

from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm_tracker.store.tables import entries, problems
from tunefarm_tracker.workers import tasks


def store_entries(connection, workloads, target):
    space = space_for(first := Problem(workloads[0], target))
    schedule, build = space.schedule(space.default()), tasks.build(first, space.default())
    for problem in (Problem(one, target) for one in workloads):
        problems.save_problem(connection, problem, space.template)
        entries.save(connection, problem, schedule, build, "made-up", {"latency_us": 100.0})
