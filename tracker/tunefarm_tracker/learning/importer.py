"""Pools trials that were measured elsewhere, while queries and jobs go on."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import DiskFullError, InputError
from tunefarm.core.recording import TemplateRecording, tied_to
from tunefarm.core.target import Problem
from tunefarm.core.wording import knobs
from tunefarm.kernels.backends import TEMPLATES, space_for
from tunefarm.search.pool import TemplateId
from tunefarm.wire import model_messages
from tunefarm.wire.channel import StoreDownError
from tunefarm_api.v1 import models_pb2
from tunefarm_tracker.learning.learner import Learner
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.tables import imported_trials
from tunefarm_tracker.workers.pool import Workers

_MAX_BYTES_IN_PROCESS = 1 << 18
"""Reading a larger request would hold the interpreter's lock for too long, so it waits for Ray."""
_STAGED_AT_ONCE = 16
_RETRY_S = 5.0

_Packed = tuple[Problem, list[bytes]]


class Importer:
    def __init__(self, database: Database, workers: Workers, learner: Learner, staged: Iterable[str]) -> None:
        self._database, self._workers, self._learner = database, workers, learner
        self._abandoned: asyncio.Queue[str] = asyncio.Queue()
        for import_id in staged:
            self._abandoned.put_nowait(import_id)

    async def add(self, request: models_pb2.ImportTrialsRequest, tied: Problem | None) -> tuple[int, list[str]]:
        """Returns how many trials were new, and each recording's target, which is empty if it was left out."""
        if len(content := request.SerializeToString()) > _MAX_BYTES_IN_PROCESS:
            await self._workers.start()
        found = await self._workers.run_aside(_pack, content, tied)
        imports, import_id = list(filter(None, found)), secrets.token_hex(8)
        batches = [batch for _, own in imports for batch in own]
        try:
            for start in range(0, len(batches), _STAGED_AT_ONCE):
                await self._database.write(imported_trials.stage, import_id, batches[start : start + _STAGED_AT_ONCE])
            await self._database.write(imported_trials.seal, import_id, [problem for problem, _ in imports])
            return await self._finish(import_id), [one[0].target.name if one else "" for one in found]
        except BaseException:
            self._abandoned.put_nowait(import_id)
            raise

    async def finish_abandoned(self) -> None:
        """Goes on with imports whose caller, store or tracker went away, and drops those that were never sealed."""
        while True:
            import_id = await self._abandoned.get()
            try:
                await self._finish(import_id)
            except (StoreDownError, DiskFullError):
                self._abandoned.put_nowait(import_id)
                await asyncio.sleep(_RETRY_S)

    async def _finish(self, import_id: str) -> int:
        # As a write, it follows all those that are queued.
        sealed = await self._database.write(imported_trials.is_sealed, import_id)
        added: Counter[TemplateId] = Counter()
        while (more := await self._database.write(imported_trials.take_batch, import_id, sealed)) is not None:
            added.update(more)
        for template in added:
            self._learner.catch_up(template)
        return added.total()


def _pack(content: bytes, tied: Problem | None) -> list[_Packed | None]:
    request, packed = models_pb2.ImportTrialsRequest.FromString(content), list[_Packed | None]()
    for recording in map(model_messages.read_recording, request.recordings):
        if isinstance(workload := tied and tied.workload, CustomKernel):
            recording = tied_to(workload, recording)
        packed.append((problem := tied or recording.imported, imported_trials.batches(problem, recording)))
    return [*packed, *map(_pack_template, map(model_messages.read_template_recording, request.template_recordings))]


def _pack_template(recording: TemplateRecording) -> _Packed | None:
    """Returns None for another version of the template, whose configs mean other code."""
    problem = recording.imported
    if TEMPLATES.get(recording.template) != recording.version:
        return None
    space, rows = space_for(problem), {}
    for row in recording.rows:
        config = space.adapt(row.config)  # It also spells each value as the space does.
        if config != row.config or space.template != recording.template:
            raise InputError(f"{problem.workload} has no schedule {knobs(row.config)[:300]}; copy the report again")
        rows[space.schedule(config)] = replace(row, config=config)
    return problem, imported_trials.batches(problem, replace(recording, rows=tuple(rows.values())))
