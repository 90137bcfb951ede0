"""Keeps each template's shared model: serves it, trains successors in the background, and promotes the better."""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from contextvars import Context
from dataclasses import replace

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.reports import ModelInfo, ModelReport
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import check_template, outdated
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.model.quality import deserves_promotion
from tunefarm.search.pool import MIN_TRIALS, RawSample, TemplateId
from tunefarm_tracker import metrics
from tunefarm_tracker.learning.policy import Guidance, PackedModel, Policy
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.queries import pool
from tunefarm_tracker.store.queries.hints import hints
from tunefarm_tracker.store.tables import artifacts, models
from tunefarm_tracker.store.tables.models import StoredModel
from tunefarm_tracker.workers import tasks
from tunefarm_tracker.workers.pool import Workers

log = logging.getLogger(__name__)

_MIN_BATCH = 96
_SMALL_POOL = 4000
"""An embedded farm trains on this many trials in less time than Ray takes to start."""
_GROWTH = 8  # During jobs, a batch is at least this fraction of the pool, which bounds the time spent on training.


class Learner:
    def __init__(self, database: Database, workers: Workers, policy: Policy, embedded: bool = False) -> None:
        self._database, self._workers, self.policy, self._embedded = database, workers, policy, embedded
        self._promoted: dict[TemplateId, PackedModel | None] = {}
        self._under_training: dict[TemplateId, PackedModel] = {}
        if bundle := policy.under_training:
            self._under_training[TemplateId(bundle.template, bundle.template_version)] = PackedModel.of(
                bundle.to_bytes()
            )
        self._untrained: Counter[TemplateId] = Counter()
        self._trained: Counter[TemplateId] = Counter()
        self._loading = asyncio.Lock()
        self._changing: defaultdict[TemplateId, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._due: set[TemplateId] = set()
        self._tainted: dict[TemplateId, int] = {}
        self.training: dict[TemplateId, asyncio.Task[None]] = {}

    async def guidance(self, problem: Problem, warnings: list[str], earlier: Guidance | None = None) -> Guidance:
        """Returns the latest model and hints for a search. It never waits for a model that is being trained."""
        template = tasks.template_of(problem)
        if not self.policy.inference:
            return Guidance(None, (), learns=False)
        model = await self.model_for(template, warnings)
        if earlier:
            return replace(earlier, model=model)
        if isinstance(space := tasks.space_of(problem), RangeSpace):
            sized = [replace(problem, workload=space.workload.at(sizes)) for sizes in space.middles]
            bands = [await self._database.read(hints, one, template, own=True) for one in sized]
            return Guidance(model, (), learns=True, band_hints=bands)
        return Guidance(model, await self._database.read(hints, problem, template), learns=True)

    async def model_for(self, template: TemplateId, warnings: list[str]) -> PackedModel | None:
        if not self.policy.inference:
            return None
        return self._under_training.get(template) or await self._current(template, warnings)

    def is_under_training(self, model: PackedModel) -> bool:
        return model in self._under_training.values()

    def count_trial(self, template: TemplateId) -> None:
        self._untrained[template] += 1
        if self._untrained[template] >= max(_MIN_BATCH, self._trained[template] // _GROWTH):
            self.catch_up(template)

    def catch_up(self, template: TemplateId) -> None:
        """Trains in the background, if there are trials that no model has seen."""
        self._untrained.pop(template, None)
        self._due.add(template)
        if template not in self.training:
            self.training[template] = asyncio.create_task(self._keep_training(template), context=Context())

    def retrain_without(self, template: TemplateId, first_trial: int) -> None:
        """Trials from this one on may have been set aside, so models that saw them go, and another is trained."""
        self._tainted[template] = min(first_trial, self._tainted.get(template, first_trial))
        self.catch_up(template)

    async def train(self, template: TemplateId) -> ModelInfo | None:
        """Trains and stores a model. Returns None if there are too few trials."""
        async with self._changing[template]:
            samples = await self._samples(template)
            if (size := sum(len(one.rows) for one in samples)) < MIN_TRIALS:
                return None
            incumbent, stored = await self._current(template, []), await self._database.read(models.promoted, template)
            if size > _SMALL_POOL or not self._embedded:
                await self._workers.start()
            content, trials, report = await self._workers.run_aside(
                tasks.train, template, samples, incumbent, stored.last_trial if stored else 0
            )
            self._trained[template] = trials
            if stored and incumbent and incumbent.content == content:
                return stored.info
            origin = {"source": "trained", "trials": trials, "last_trial": _last_trial(samples)}
            return await self._store(template, content, report, deserves_promotion(report), origin)

    async def evaluate(self, template: TemplateId, content: bytes) -> ModelReport:
        check_template(*template)
        samples, incumbent = await self._samples(template), await self._current(template, [])
        await self._workers.start()  # A model from outside may crash XGBoost, so it is never first read here.
        return await self._workers.run_aside(tasks.evaluate, samples, PackedModel.of(content), incumbent)

    async def adopt(self, template: TemplateId, content: bytes, force: bool) -> ModelInfo:
        async with self._changing[template]:
            stored = await self._database.read(models.promoted, template)
            if stored and stored.digest == PackedModel.of(content).digest:
                return stored.info
            report = await self.evaluate(template, content)
            origin = {"source": "imported", "trials": 0, "last_trial": stored.last_trial if stored else 0}
            return await self._store(template, content, report, force or deserves_promotion(report), origin)

    async def restore(self, number: int) -> ModelInfo:
        stored = await self._database.read(models.require, number)
        template = TemplateId(stored.info.family, stored.info.template_version)
        async with self._changing[template]:
            model = PackedModel.of(await self.content_of(stored))
            restored = await self._database.write(models.promote_model, number, "withdrawn")
            self._promoted[template] = model
        return restored.info

    async def content_of(self, stored: StoredModel) -> bytes:
        content = await self._database.read(artifacts.load, stored.digest)
        if content is None:
            raise TunefarmError(f"the stored cost model {stored.id} is damaged; `tunefarm model train` makes a new one")
        return content

    async def _samples(self, template: TemplateId) -> list[RawSample]:
        """An earlier version's configs mean other code, so they have no features."""
        return [] if outdated(*template) else await self._database.read_much(pool.sample, template)

    async def _store(
        self, template: TemplateId, content: bytes, report: ModelReport, promote: bool, origin: dict[str, object]
    ) -> ModelInfo:
        stored = await self._database.write(models.add, template, content, report, promote, **origin)
        if promote:
            self._promoted[template] = PackedModel.of(content)
        metrics.MODELS.labels(stored.info.state).inc()
        deciding = report.held_out if promote else report.incumbent
        for name, quality in {"model": deciding, "analytic": report.analytic, "batch": report.batch}.items():
            if quality:
                metrics.MODEL_QUALITY.labels(metrics.template(template.name), name).set(quality.pairs_in_order)
        log.info("model %d for %s: %s", stored.id, template.name, stored.info.state)
        return stored.info

    async def _current(self, template: TemplateId, warnings: list[str]) -> PackedModel | None:
        async with contextlib.nullcontext() if template in self._promoted else self._loading:
            if template not in self._promoted:
                self._promoted.setdefault(template, await self._load(template, warnings))
        return self._promoted[template]

    async def _load(self, template: TemplateId, warnings: list[str]) -> PackedModel | None:
        """Loads the promoted model. A damaged one is dropped, and one that this XGBoost cannot read is skipped."""
        stored = await self._database.read(models.promoted, template)
        if stored is None:
            return None
        self._trained[template] = stored.info.trials
        if content := await self._database.read(artifacts.load, stored.digest):
            try:
                await self._workers.run_for_caller(tasks.check_model, model := PackedModel.of(content))
                return model
            except InputError as error:
                cause = f"the stored cost model cannot be used ({str(error).partition(';')[0]})"
        else:
            cause = "the stored cost model is damaged"
            await self._database.write(models.remove, stored.id)
        warnings.append(f"{cause}; the next job trains a new one from the stored trials")
        log.warning("%s", warnings[-1])
        return None

    async def _withdraw(self, template: TemplateId) -> bool:
        if (first := self._tainted.get(template)) is None:
            return False
        async with self._changing[template]:
            await self._database.write(models.withdraw_since, template, first)
            self._promoted.pop(template, None)
        if self._tainted[template] == first:
            del self._tainted[template]
        return True

    async def _keep_training(self, template: TemplateId) -> None:
        try:
            while template in self._due:
                self._due.remove(template)
                latest = await self._database.read(models.latest, template)
                if await self._withdraw(template) or await self._database.read(
                    pool.has_trials_after, template, latest.last_trial if latest else 0
                ):
                    await self.train(template)
        except TunefarmError as error:
            log.warning("training the model for %s failed, so the earlier one stays: %s", template.name, error)
        except Exception:
            log.exception("training the model for %s failed, so the earlier one stays", template.name)
        finally:
            del self.training[template]


def _last_trial(samples: list[RawSample]) -> int:
    return max(row[0] for sample in samples for row in sample.rows)
