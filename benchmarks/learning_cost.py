"""Times retraining with a million made-up trials stored, queries meanwhile, and the search's own work for a trial.

python -m benchmarks.learning_cost [--trials 1000000] [--problems 2000]
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import tunefarm
from benchmarks.commands import empty_state
from benchmarks.transfer import random_workloads
from tunefarm.client.models import Models
from tunefarm.core.host.home import database_in
from tunefarm.core.target import Problem
from tunefarm.core.trial import Observation
from tunefarm.kernels.backends import space_for
from tunefarm.model.shared import SharedModel
from tunefarm.runtime.host import cpu_target
from tunefarm.search.pacing import trials_wanted
from tunefarm.search.proposing import Search
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location
from tunefarm_tracker.store.tables import problems

BERT = tunefarm.bmm(16, 384, 384, 64)


def made_up_us(space, config, rng):
    return rng.lognormvariate(0, 0.1) / space.estimate(config)


def fill(connection, count, trials_each):
    """Any legal schedule gives features, so 20 problems' schedules serve all, in other batch sizes."""
    rng, workloads = random.Random(0), random_workloads(0)
    for _, workload in zip(range(20), workloads, strict=False):
        space = space_for(Problem(workload, cpu_target()))
        schedules = [space.schedule(space.sample(rng)) for _ in range(trials_each)]
        rows = [
            {"schedule": one.digest, "config": one.config, "latency_us": made_up_us(space, one.config, rng)}
            for one in schedules
        ]
        for batch in range(count // 20):
            spec = workload.to_spec()
            problem = Problem(tunefarm.einsum(spec["equation"], {**spec["sizes"], "b": 2 + batch}), cpu_target())
            problems.save_problem(connection, problem, space.template)
            common = {"template": space.template, "version": space.version, "outcome": "ok", "origin": "imported"}
            connection.execute(schema.trials.insert().values(problem=problem.key, **common), rows)


def search_ms(model, trials=128):
    """Times the search for one trial, in a job's order and batches, with made-up times in place of a device."""
    space, rng, history, pending, taken = space_for(Problem(BERT, cpu_target())), random.Random(0), [], [], set()
    search, started = Search(space, cpu_target().name, model), time.process_time()
    while len(history) < trials:
        if count := trials_wanted(len(history), len(pending), trials - len(history)):
            pending += [config for config, _ in search.propose(history, pending, taken, count, str(len(taken)))]
            taken |= {space.schedule(config).digest for config in pending}
        history.append(Observation(config := pending.pop(0), made_up_us(space, config, rng)))
    return 1000 * (time.process_time() - started) / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--problems", type=int, default=2000)
    options = parser.parse_args()

    async def store(database):
        await database.write(fill, options.problems, options.trials // options.problems)

    with empty_state() as home:
        with contextlib.closing(Database(Location(database_in(home)))) as database:
            asyncio.run(store(database))
        with tunefarm.connect() as farm, Models(None, None) as models, ThreadPoolExecutor(1) as thread:
            farm.tune(BERT, trials=1)
            models.train(None)  # It also waits for the training that the job set off.
            for _ in range(3):
                started, training, waits = time.perf_counter(), thread.submit(models.train, None), []
                while not training.done():
                    asked = time.perf_counter()
                    farm.query(BERT, exact=True)
                    waits.append(1000 * (time.perf_counter() - asked))
                    time.sleep(0.05)
                print(
                    f"retraining on {training.result()[0].trials:,} of {options.trials:,} trials:"
                    f" {time.perf_counter() - started:.1f} s; exact queries meanwhile:"
                    f" median {statistics.median(waits):.1f} ms, longest {max(waits):.0f} ms"
                )
            model = SharedModel.from_bundle(models.bundle(models.find(None)))
    print(f"search for each trial of {BERT}: {search_ms(None):.1f} ms cold, {search_ms(model):.1f} ms pooled")


if __name__ == "__main__":
    main()
