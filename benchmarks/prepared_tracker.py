"""The real tracker, with the search, the compiler and training taken out, so that its own costs can be measured.

A recording's rows are proposed in a fixed order, and each is padded to the size of a real kernel.
"""

import functools
import random
from dataclasses import replace

from tunefarm.__main__ import main
from tunefarm.model.training_log import Scores
from tunefarm_tracker.learning import learner
from tunefarm_tracker.workers import pool, tasks

BINARY_BYTES = 16 << 10


class PreparedWorkers(pool.Workers):
    async def start(self):
        pass

    async def run(self, function, problem, *arguments):
        if not getattr(getattr(problem, "target", None), "recorded", False):
            return await super().run(function, problem, *arguments)
        if function is tasks.propose:
            return [(next(rows_of(problem)), Scores(1, {})) for _ in range(arguments[-2])]
        build = function(problem, *arguments)
        return replace(build, binary=replace(build.binary, content=build.binary.content.ljust(BINARY_BYTES)))


@functools.cache
def rows_of(problem):
    return iter(tasks.space_of(problem).leftovers(random.Random(0)))


if __name__ == "__main__":
    pool.Workers, learner.Learner.catch_up = PreparedWorkers, lambda *_: None
    main()
