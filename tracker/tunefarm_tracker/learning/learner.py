"""Keeps each template's shared model: serves it, trains successors in the background, and promotes the better."""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from contextvars import Context

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.reports import ModelInfo, ModelReport
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import check_family
from tunefarm.model.quality import deserves_promotion
from tunefarm.search.pool import MIN_TRIALS, Family, RawSample
from tunefarm_tracker import metrics
from tunefarm_tracker.learning.policy import Guidance, PackedModel, Policy
from tunefarm_tracker.store import artifacts, models, pool
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.models import StoredModel
from tunefarm_tracker.workers import tasks
from tunefarm_tracker.workers.pool import Workers

log = logging.getLogger(__name__)

_MIN_BATCH = 96
_GROWTH = 8  # During jobs, a batch is at least this fraction of the pool, which bounds the time spent on training.


class Learner:
    def __init__(self, database: Database, workers: Workers, policy: Policy) -> None:
        self._database, self._workers, self.policy = database, workers, policy
        self._promoted: dict[Family, PackedModel | None] = {}
        self._under_training: dict[Family, PackedModel] = {}
        if bundle := policy.under_training:
            self._under_training[bundle.family, bundle.template_version] = PackedModel.of(bundle.to_bytes())
        self._unlearned: Counter[Family] = Counter()
        self._learned: Counter[Family] = Counter()
        self._loading = asyncio.Lock()
        self._changing: defaultdict[Family, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._due: set[Family] = set()
        self._doubted: dict[Family, int] = {}
        self.training: dict[Family, asyncio.Task[None]] = {}

    async def guidance(self, problem: Problem, warnings: list[str], earlier: Guidance | None = None) -> Guidance:
        """Returns the latest model and hints for a search. It never waits for a model that is being trained."""
        family = tasks.family_of(problem)
        if not self.policy.inference:
            return Guidance(None, (), learns=False)
        hints = earlier.hints if earlier else await self._database.read(pool.hints, problem, family)
        return Guidance(self._under_training.get(family) or await self._current(family, warnings), hints, learns=True)

    def is_under_training(self, model: PackedModel) -> bool:
        return model in self._under_training.values()

    def count_trial(self, family: Family) -> None:
        self._unlearned[family] += 1
        if self._unlearned[family] >= max(_MIN_BATCH, self._learned[family] // _GROWTH):
            self.catch_up(family)

    def catch_up(self, family: Family) -> None:
        """Trains in the background, if there are trials that no model has seen."""
        self._unlearned.pop(family, None)
        self._due.add(family)
        if family not in self.training:
            self.training[family] = asyncio.create_task(self._keep_training(family), context=Context())

    def unlearn(self, family: Family, first_trial: int) -> None:
        """Trials from this one on may have been set aside, so models that saw them go, and another is trained."""
        self._doubted[family] = min(first_trial, self._doubted.get(family, first_trial))
        self.catch_up(family)

    async def train(self, family: Family) -> ModelInfo | None:
        """Trains and stores a model. Returns None if there are too few trials."""
        async with self._changing[family]:
            samples = await self._database.read_much(pool.sample, family)
            if sum(len(one.rows) for one in samples) < MIN_TRIALS:
                return None
            incumbent, stored = await self._current(family, []), await self._database.read(models.promoted, family)
            await self._workers.start()
            content, trials, report = await self._workers.run_aside(
                tasks.train, family, samples, incumbent, stored.last_trial if stored else 0
            )
            self._learned[family] = trials
            if stored and incumbent and incumbent.content == content:
                return stored.info
            origin = {"source": "trained", "trials": trials, "last_trial": _last_trial(samples)}
            return await self._store(family, content, report, deserves_promotion(report), origin)

    async def evaluate(self, family: Family, content: bytes) -> ModelReport:
        check_family(*family)
        samples, incumbent = await self._database.read_much(pool.sample, family), await self._current(family, [])
        await self._workers.start()  # A model from outside may crash XGBoost, so it is never first read here.
        return await self._workers.run_aside(tasks.judge, samples, PackedModel.of(content), incumbent)

    async def adopt(self, family: Family, content: bytes, force: bool) -> ModelInfo:
        async with self._changing[family]:
            stored = await self._database.read(models.promoted, family)
            if stored and stored.digest == PackedModel.of(content).digest:
                return stored.info
            report = await self.evaluate(family, content)
            origin = {"source": "imported", "trials": 0, "last_trial": stored.last_trial if stored else 0}
            return await self._store(family, content, report, force or deserves_promotion(report), origin)

    async def restore(self, number: int) -> ModelInfo:
        stored = await self._database.read(models.require, number)
        family = stored.info.family, stored.info.template_version
        async with self._changing[family]:
            model = PackedModel.of(await self.content_of(stored))
            restored = await self._database.write(models.promote_model, number, "withdrawn")
            self._promoted[family] = model
        return restored.info

    async def content_of(self, stored: StoredModel) -> bytes:
        content = await self._database.read(artifacts.load, stored.digest)
        if content is None:
            raise TunefarmError(f"the stored cost model {stored.id} is damaged; `tunefarm model train` makes a new one")
        return content

    async def _store(
        self, family: Family, content: bytes, report: ModelReport, promote: bool, origin: dict[str, object]
    ) -> ModelInfo:
        stored = await self._database.write(models.add, family, content, report, promote, **origin)
        if promote:
            self._promoted[family] = PackedModel.of(content)
        metrics.MODELS.labels(stored.info.state).inc()
        deciding = report.held_out if promote else report.incumbent
        for name, quality in {"model": deciding, "analytic": report.analytic, "batch": report.batch}.items():
            if quality:
                metrics.MODEL_QUALITY.labels(metrics.template(family[0]), name).set(quality.pairs_in_order)
        log.info("model %d for %s: %s", stored.id, family[0], stored.info.state)
        return stored.info

    async def _current(self, family: Family, warnings: list[str]) -> PackedModel | None:
        async with contextlib.nullcontext() if family in self._promoted else self._loading:
            if family not in self._promoted:
                self._promoted.setdefault(family, await self._load(family, warnings))
        return self._promoted[family]

    async def _load(self, family: Family, warnings: list[str]) -> PackedModel | None:
        """Loads the promoted model. A damaged one is dropped, and one that this XGBoost cannot read is skipped."""
        stored = await self._database.read(models.promoted, family)
        if stored is None:
            return None
        self._learned[family] = stored.info.trials
        if content := await self._database.read(artifacts.load, stored.digest):
            try:
                await self._workers.run(tasks.check_model, model := PackedModel.of(content))
                return model
            except InputError as error:
                cause = f"the stored cost model cannot be used ({str(error).partition(';')[0]})"
        else:
            cause = "the stored cost model is damaged"
            await self._database.write(models.remove, stored.id)
        warnings.append(f"{cause}; the next job trains a new one from the stored trials")
        log.warning("%s", warnings[-1])
        return None

    async def _withdraw(self, family: Family) -> bool:
        if (first := self._doubted.get(family)) is None:
            return False
        async with self._changing[family]:
            await self._database.write(models.withdraw_since, family, first)
            self._promoted.pop(family, None)
        if self._doubted[family] == first:
            del self._doubted[family]
        return True

    async def _keep_training(self, family: Family) -> None:
        try:
            while family in self._due:
                self._due.remove(family)
                latest = await self._database.read(models.latest, family)
                if await self._withdraw(family) or await self._database.read(
                    pool.has_trials_after, family, latest.last_trial if latest else 0
                ):
                    await self.train(family)
        except TunefarmError as error:
            log.warning("training the model for %s failed, so the earlier one stays: %s", family[0], error)
        except Exception:
            log.exception("training the model for %s failed, so the earlier one stays", family[0])
        finally:
            del self.training[family]


def _last_trial(samples: list[RawSample]) -> int:
    return max(row[0] for sample in samples for row in sample.rows)
