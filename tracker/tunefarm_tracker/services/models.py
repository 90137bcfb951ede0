"""Cost models and imported trials."""

import time
from dataclasses import replace

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.gpus import catalogued
from tunefarm.core.reports import ModelInfo
from tunefarm.core.target import IMPORTED, Problem
from tunefarm.model.bundle import ModelBundle
from tunefarm.search.pool import MIN_TRIALS, TemplateId
from tunefarm.wire import messages, model_messages
from tunefarm_api.v1 import models_pb2
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.learning.importer import Importer
from tunefarm_tracker.services import paging
from tunefarm_tracker.store.queries import pool
from tunefarm_tracker.store.tables import models
from tunefarm_tracker.workers import tasks


class ModelsService:
    def __init__(self, context: TrackerContext, jobs: Jobs, importer: Importer) -> None:
        self._importer = importer
        self._database, self._learner, self._jobs = context.database, context.learner, jobs

    async def ListModels(self, request: models_pb2.ListModelsRequest) -> models_pb2.ListModelsResponse:
        rows = await self._database.read(models.page, paging.number(request.page), paging.size(request.page))
        return models_pb2.ListModelsResponse(**paging.listing(rows, request.page, model_messages.write_model))

    async def ExportModel(self, request: models_pb2.ExportModelRequest) -> models_pb2.Bundle:
        content = await self._learner.content_of(await self._database.read(models.require, request.id))
        return models_pb2.Bundle(files=ModelBundle.from_bytes(content).to_files())

    async def TrainModel(self, request: models_pb2.TrainModelRequest) -> models_pb2.TrainModelResponse:
        known = await self._database.read(pool.templates)
        if request.family and request.family not in known:
            choices = f"use one of {', '.join(known)}" if known else "tune a workload, or import a recording"
            raise InputError(f"no trials of the template {request.family[:80]!r} are stored; {choices}")
        templates = [tasks.template_of(problem) for name, problem in known.items() if request.family in ("", name)]
        trained = list(filter(None, [await self._learner.train(template) for template in templates]))
        if not trained:
            raise TunefarmError(
                f"a model needs {MIN_TRIALS} trials of its template's current version; "
                "tune a workload, or import a recording"
            )
        return models_pb2.TrainModelResponse(items=map(model_messages.write_model, trained))

    async def EvaluateModel(self, request: models_pb2.EvaluateModelRequest) -> models_pb2.Model:
        if request.HasField("bundle"):
            bundle = ModelBundle.from_files(request.bundle.files)
            report = await self._learner.evaluate(
                TemplateId(bundle.template, bundle.template_version), bundle.to_bytes()
            )
            info = ModelInfo(
                id=None,
                family=bundle.template,
                template_version=bundle.template_version,
                state="unstored",
                source="imported",
                trials=0,
                created_unix_s=time.time(),
                report=report,
            )
            return model_messages.write_model(info)
        stored = await self._database.read(models.require, request.id)
        template = TemplateId(stored.info.family, stored.info.template_version)
        report = await self._learner.evaluate(template, await self._learner.content_of(stored))
        return model_messages.write_model(replace(stored.info, report=report))

    async def ImportModel(self, request: models_pb2.ImportModelRequest) -> models_pb2.Model:
        bundle = ModelBundle.from_files(request.bundle.files)
        template = TemplateId(bundle.template, bundle.template_version)
        return model_messages.write_model(await self._learner.adopt(template, bundle.to_bytes(), request.force))

    async def RestoreModel(self, request: models_pb2.RestoreModelRequest) -> models_pb2.Model:
        return model_messages.write_model(await self._learner.restore(request.id))

    async def ImportTrials(self, request: models_pb2.ImportTrialsRequest) -> models_pb2.ImportTrialsResponse:
        tied = await self._tied_problem(request) if request.workload_json else None
        added, targets = await self._importer.add(request, tied)
        return models_pb2.ImportTrialsResponse(added=added, targets=targets)

    async def _tied_problem(self, request: models_pb2.ImportTrialsRequest) -> Problem:
        workload = messages.read_workload(request.workload_json)
        if not (workload.custom and request.target):
            raise InputError("rows are tied to a job by its file and a target; give both --job and --target")
        targets = await self._jobs.known_targets(workload, request.target)
        if not (target := targets[0] if targets else catalogued(request.target)):
            raise InputError(f"no {request.target} device has ever joined this farm; run `tunefarm agent` on one")
        return Problem(workload, target, IMPORTED)
