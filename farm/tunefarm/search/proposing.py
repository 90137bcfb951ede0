"""Chooses a problem's next trials: those most likely to beat its best, given the pool and its own trials."""

import functools
import random
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tunefarm.core.schedule import Config
from tunefarm.core.trial import Observation, relative_speeds
from tunefarm.core.workload import Array
from tunefarm.kernels.space import Space
from tunefarm.model.quality import MIN_SPEEDUPS
from tunefarm.model.training_log import Scores
from tunefarm.search.evolution import Population
from tunefarm.search.gaussian_process import GaussianProcess, Posterior
from tunefarm.search.prior import Prior

if TYPE_CHECKING:  # A search with no model does not wait for XGBoost to load.
    from tunefarm.model.shared import SharedModel

_SHORTLIST = 96
_GENERATIONS = 5
_RANDOM_CANDIDATES = 48
_NEIGHBOURS = 96
_OFFSPRING = 48
_WARM_START_HINTS = 2
_RANDOM_TRIALS = 4
_PRUNED_TRIALS, _PRUNED_BELOW = 64, 0.7
_EXPLORATION_TRIALS, _EARLY_EXPLORATION_TRIALS = (16, 20, 24, 30, 38), (4, 6, 8, 11)
"""These trials ignore the pool, since those that follow it cannot show that it misleads."""
_MIN_RELIABLE_SPEED = 0.7
_FAILURES_BEFORE_RANDOM = 3
_FASTEST_KEPT, _LATEST_KEPT = 72, 40
_MAX_PENDING = 32


class _Settings(NamedTuple):
    """The search's hyperparameters, which depend on how good the prior is."""

    amplitude: float
    noise: float
    floor: float
    """Speeds below this quantile are raised to it."""
    tournament_size: int


_COLD = _Settings(amplitude=0.25, noise=0.034, floor=0.6, tournament_size=16)
_POOLED = _Settings(amplitude=0.08, noise=0.01, floor=0.3, tournament_size=8)
_GUIDED = _Settings(amplitude=0.05, noise=0.012, floor=0.1, tournament_size=64)


class Search:
    """Proposes one problem's trials. It keeps only caches, so a proposal depends on nothing but its arguments."""

    def __init__(
        self,
        space: Space,
        device: str,
        model: "SharedModel | None" = None,
        hints: Sequence[Config] = (),
        *,
        learns: bool = True,
    ) -> None:
        """`hints` are the best schedules of the nearest problems. Unless it `learns`, the prior alone decides."""
        self._space, self._prior, self._pooled, self._learns = space, Prior(space, device, model), bool(model), learns
        self._settings = _GUIDED if space.guided else _POOLED if model else _COLD
        self._min_speedup = model.min_speedup if model and not space.opaque else MIN_SPEEDUPS[0]
        self._hints = list(map(space.adapt, hints))

    def predict(self) -> Config:
        """Returns the best schedule with no trial. The default stays unless the model has earned trust for more."""
        best, default = self._shortlist[0], self._space.default()
        ours, theirs = self._prior.mean([best, default])
        return default if self._space.has_baseline and not ours > self._min_speedup * theirs else best

    def propose(
        self,
        history: Sequence[Observation],
        pending: Sequence[Config],
        taken: Collection[str],
        count: int,
        seed: str,
        made: int | None = None,
    ) -> list[tuple[Config, Scores]]:
        """Proposes `count` schedules whose digests are not `taken`, or fewer if no more can be found.

        `pending` are being measured, and are among the taken. `made` counts this search's own trials, if others
        have taken some.
        """
        rng = random.Random(seed)
        batch, made = _Batch(self._space, taken, count), len(taken) if made is None else made
        self._warm_start(batch, made)
        population = Population(self._space, self._prior.key, rng)
        population.exclude([*(trial.config for trial in history), *pending, *batch.configs])
        fastest = [
            one.config for one in sorted(history, key=lambda one: one.latency_us or np.inf)[:4] if one.latency_us
        ]
        self._explore(batch, self._random_picks(history, made, count), rng)
        if batch.wanted:
            informed = self._pooled or self._space.guided or not self._learns
            population.add([*self._shortlist, *self._layouts, *self._hints] if informed else self._hints)
            population.add_random(max(_RANDOM_CANDIDATES, 2 * count))
            population.add_offspring(fastest + 2 * fastest[:1], max(_NEIGHBOURS, 4 * count))
            if self._space.guided and made < _PRUNED_TRIALS:
                self._prune(population, fastest[:1] or self._shortlist[:1])
            if self._learns and (fastest or informed) and population.configs:
                self._acquire(batch, population, history, [*pending, *batch.configs][-_MAX_PENDING:])
            batch.offer(population.best(self._prior.mean, len(population.configs)) if batch.wanted else ())
        if batch.wanted:
            batch.offer(self._space.leftovers(rng))
        return [(config, self._prior.scores(config)) for config in batch.configs]

    @functools.cached_property
    def _shortlist(self) -> list[Config]:
        """The shortlist holds the schedules that the prior ranks highest, found by evolutionary search."""
        population = Population(self._space, self._prior.key, random.Random(0))
        population.add([self._space.default(), *self._layouts, *self._hints])
        population.add_random(_NEIGHBOURS)
        for _ in range(_GENERATIONS):
            population.add_offspring(population.best(self._prior.mean, _SHORTLIST // 4), _NEIGHBOURS)
        return population.best(self._prior.mean, _SHORTLIST)

    @functools.cached_property
    def _layouts(self) -> list[Config]:
        return list(self._space.classic_layouts())

    def _prune(self, population: Population, leader: Sequence[Config]) -> None:
        """Rules out what the prior puts far behind the leader."""
        floor = _PRUNED_BELOW * self._prior.mean(leader)[0]
        population.restrict(lambda configs: self._prior.mean(configs) >= floor)

    def _warm_start(self, batch: "_Batch", trials: int) -> None:
        """Starts a search with the baseline, and then with the best schedules of its neighbours."""
        if self._space.has_baseline:
            batch.offer([self._space.default()])
        hints = self._hints
        if hints and (self._pooled or not self._learns):
            hints = [hints[row] for row in np.argsort(-self._prior.mean(hints), kind="stable")]
        batch.offer(hints, self._space.has_baseline + _WARM_START_HINTS - trials - len(batch.configs))

    def _random_picks(self, history: Sequence[Observation], trials: int, count: int) -> int:
        if self._learns and len(history) >= _FAILURES_BEFORE_RANDOM and not any(trial.latency_us for trial in history):
            return count
        if not (self._learns and self._pooled):
            return count if self._learns and not self._space.guided and len(history) < _RANDOM_TRIALS else 0
        # A reliable pool's first choices all run, and at much the same speed.
        erratic = history and np.median(relative_speeds([trial.latency_us for trial in history])) < _MIN_RELIABLE_SPEED
        return sum(
            trials <= number < trials + count
            for number in (*_EXPLORATION_TRIALS, *(_EARLY_EXPLORATION_TRIALS if erratic else ()))
        )

    def _explore(self, batch: "_Batch", count: int, rng: random.Random) -> None:
        """Picks at random, by a tournament that the analytic policy judges."""
        for _ in range(min(count, batch.wanted)):
            draws = [self._space.sample(rng) for _ in range(self._settings.tournament_size)]
            batch.offer(sorted(draws, key=self._space.estimate, reverse=True), 1)

    def _acquire(
        self, batch: "_Batch", population: Population, history: Sequence[Observation], pending: Sequence[Config]
    ) -> None:
        """Picks by expected improvement, and each pick lowers that of the schedules that are like it."""
        process, prior = self._fit(history), self._prior

        def acquisition(configs: Sequence[Config]) -> Array:
            return np.asarray(
                Posterior(process, prior.inputs(configs)).expected_improvement() * prior.success_probability(configs)
            )

        population.add_offspring(population.best(acquisition, 6), _OFFSPRING)
        configs = [*pending, *population.configs]
        posterior, success_probability = Posterior(process, prior.inputs(configs)), prior.success_probability(configs)
        free = np.arange(len(configs)) >= len(pending)
        for row in range(len(pending)):
            posterior.add_pending(row)
        while batch.wanted and free.any():
            row = int(np.argmax(np.where(free, posterior.expected_improvement() * success_probability, -1)))
            free[row] = False
            if batch.offer([configs[row]]) and batch.wanted:
                posterior.add_pending(row)

    def _fit(self, history: Sequence[Observation]) -> GaussianProcess:
        speeds = relative_speeds([trial.latency_us for trial in history])
        # How slow the slower trials are says little about where the best lies, and would swamp the differences that do.
        working = speeds[speeds > 0] if speeds.any() else [0]
        floored = np.maximum(speeds, np.quantile(working, self._settings.floor))
        kept = sorted({*np.argsort(-speeds)[:_FASTEST_KEPT].tolist(), *range(len(history))[-_LATEST_KEPT:]})
        kept = kept if len(history) > _FASTEST_KEPT + _LATEST_KEPT else list(range(len(history)))
        # With no trial yet, the default gives the points their width.
        inputs = self._prior.inputs([*(history[row].config for row in kept), self._space.default()])[: len(kept)]
        return GaussianProcess(inputs, floored[kept], self._settings.amplitude, self._settings.noise)


class _Batch:
    """The schedules of one proposal."""

    def __init__(self, space: Space, taken: Collection[str], count: int) -> None:
        self._space, self._taken, self.wanted = space, taken, count
        self._chosen: dict[str, Config] = {}

    @property
    def configs(self) -> list[Config]:
        return list(self._chosen.values())

    def offer(self, configs: Iterable[Config], limit: int | None = None) -> int:
        """Takes the first that are new, and says how many."""
        before, offered = self.wanted, iter(configs)
        while self.wanted and (limit is None or before - self.wanted < limit) and (config := next(offered, None)):
            digest = self._space.schedule(config).digest
            if digest not in self._taken and digest not in self._chosen:
                self._chosen[digest], self.wanted = config, self.wanted - 1
        return before - self.wanted
