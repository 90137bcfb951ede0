"""Runs a job's search against a recording, with no tracker. A row's result is seen only once the row is chosen."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from tunefarm.core.budget import MAX_UNBUDGETED_TRIALS
from tunefarm.core.recording import Recording, Row
from tunefarm.core.schedule import Config
from tunefarm.core.trial import Observation
from tunefarm.kernels.backends import space_for
from tunefarm.model.quality import deserves_promotion
from tunefarm.search import pacing, pool
from tunefarm.search.proposing import Search
from tunefarm.search.training import TrainingSet


class Replay:
    def __init__(self, recording: Recording, others: Sequence[Recording] = ()) -> None:
        """`others` are pooled as an import would pool them."""
        self._recording, self._space = recording, space_for(recording.problem)
        samples = sample_recordings(others)
        training_set, by_problem = TrainingSet(samples), {sample.problem: sample.trials for sample in samples}
        fastest = (by_problem[near][: pool.HINTS_FROM_EACH] for near in pool.nearest(recording.problem, by_problem))
        hints = pool.interleave(
            [one.observation.config for one in best if one.observation.latency_us] for best in fastest
        )
        model = training_set.train() if sum(len(sample.trials) for sample in samples) >= pool.MIN_TRIALS else None
        model = model if model and deserves_promotion(training_set.evaluate(model, None)) else None
        self._search = Search(self._space, recording.problem.target.name, model, hints)

    def run(self, trials: int | None, seed: int) -> list[Row]:
        """Returns the rows that one device measures, in order. With no `trials` it stops as an unbudgeted job does."""
        rows: list[Row] = []
        history: list[Observation] = []
        pending: deque[Config] = deque()
        taken: set[str] = set()
        exhausted = False
        while (left := (trials or MAX_UNBUDGETED_TRIALS) - len(rows)) > 0:
            if trials is None and pacing.has_plateaued([trial.latency_us for trial in history], self._space.guided):
                break
            if not exhausted and (count := pacing.trials_wanted(len(history), len(pending), left)):
                picks = self._search.propose(history, list(pending), taken, count, f"{seed}/{len(taken)}")
                exhausted = not picks
                pending.extend(config for config, _ in picks)
                taken.update(self._space.schedule(config).digest for config, _ in picks)
            if not pending:
                break
            row = self._recording.find(pending.popleft())
            assert row
            rows.append(row)
            history.append(Observation(row.config, row.result.latency_us))
        return rows


def sample_recordings(recordings: Sequence[Recording]) -> list[pool.Sample]:
    """Samples recordings as the store would after an import. Each sample starts with its fastest trial."""
    latest = list({one.problem.key: one for one in reversed(recordings)}.values())[: pool.MAX_PROBLEMS]
    half, samples = pool.half_share(len(latest)), []
    for recording in latest:
        problem = replace(recording.imported, choices=b"")
        schedule = space_for(problem).schedule
        trials = [
            pool.PooledTrial(schedule(row.config).digest, Observation(row.config, row.result.latency_us))
            for row in recording.rows
        ]
        trials.sort(key=lambda trial: trial.observation.latency_us or math.inf)
        fastest = [trial for trial in trials[:half] if trial.observation.latency_us]
        others = sorted(trials[len(fastest) :], key=lambda trial: trial.digest)
        samples.append(pool.Sample(problem, fastest + others[:half]))
    return samples
