"""Keeps each template's shared model: loads it, and trains it again in the background as trials pool up."""

import asyncio
import logging
from collections import Counter

from tunefarm.core.errors import TunefarmError
from tunefarm.kernels.space import Space
from tunefarm_tracker import tasks
from tunefarm_tracker.store import artifacts, trials
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.workers import Workers

log = logging.getLogger(__name__)

_TRAIN_EVERY = 96
_LEAST_TRIALS = 16
_MOST_TRIALS = 4000

_Template = tuple[str, int]


class Learner:
    def __init__(self, database: Database, workers: Workers) -> None:
        self._database, self._workers = database, workers
        self._models: dict[_Template, bytes | None] = {}
        self._unlearned: Counter[_Template] = Counter()
        self._loading = asyncio.Lock()
        self.training: dict[_Template, asyncio.Task[None]] = {}

    async def model(self, space: Space, warnings: list[str]) -> bytes | None:
        """The latest model, without waiting for one that is being trained. A damaged one is passed over."""
        template = space.template, space.version
        async with self._loading:
            if template not in self._models:
                self._models.setdefault(template, await self._load(template, warnings))
        return self._models[template]

    def count_trial(self, space: Space) -> None:
        self._unlearned[space.template, space.version] += 1
        if self._unlearned[space.template, space.version] >= _TRAIN_EVERY:
            self.catch_up(space)

    def catch_up(self, space: Space) -> None:
        template = space.template, space.version
        if self._unlearned[template] and template not in self.training:
            del self._unlearned[template]
            self.training[template] = asyncio.create_task(self._train(template))

    async def _load(self, template: _Template, warnings: list[str]) -> bytes | None:
        digest = await self._database.read(artifacts.model_digest, *template)
        if digest is None:
            return None
        try:
            if content := await self._database.read(artifacts.load, digest):
                await self._workers.run(tasks.check_model, content)
                return content
            problem = "the stored cost model is damaged"
        except TunefarmError as error:
            problem = str(error)
        warnings.append(f"{problem}; the next job trains a new one from the stored trials")
        log.warning("%s", warnings[-1])
        await self._database.write(artifacts.drop_model, *template)
        return None

    async def _train(self, template: _Template) -> None:
        try:
            pool = await self._database.read(trials.latest, *template, _MOST_TRIALS)
            count = sum(len(observations) for _, observations in pool)
            if count >= _LEAST_TRIALS:
                content = self._models[template] = await self._workers.run(tasks.train, pool)
                await self._database.write(artifacts.save_model, *template, content, count)
        except Exception:
            log.exception("training the model for %s failed, so the earlier one stays", template[0])
        finally:
            del self.training[template]
