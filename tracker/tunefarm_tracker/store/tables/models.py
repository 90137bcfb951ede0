"""Cost models: each template's promoted one, and a bounded history."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Row, func, select

from tunefarm.core.errors import InputError
from tunefarm.core.reports import ModelInfo, ModelReport
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.store.schema import artifacts as artifact_table
from tunefarm_tracker.store.schema import models
from tunefarm_tracker.store.tables import artifacts

_KEPT = {"retired": 10, "rejected": 3, "withdrawn": 3}


@dataclass(frozen=True)
class StoredModel:
    id: int
    info: ModelInfo
    digest: str
    last_trial: int
    """This is the newest trial that the model was trained or evaluated on."""


def add(
    connection: Connection,
    /,
    template: TemplateId,
    content: bytes,
    report: ModelReport,
    promote: bool,
    **origin: object,
) -> StoredModel:
    """Stores a model, and trims the history. `origin` has its source, its trials and its last_trial."""
    values = {
        "family": template.name,
        "version": template.version,
        "report": asdict(report),
        "created_unix_s": time.time(),
    }
    insert = models.insert().values(artifact=artifacts.save(connection, content), state="rejected", **values, **origin)
    connection.execute(insert)
    number = connection.execute(select(func.max(models.c.id))).scalar_one()  # There is one writer.
    stored = promote_model(connection, number, "retired") if promote else require(connection, number)
    for state, kept in _KEPT.items():
        old = _of(template).where(models.c.state == state).order_by(models.c.id.desc()).offset(kept)
        for row in connection.execute(old).all():
            remove(connection, row.id)
    return stored


def promote_model(connection: Connection, number: int, displaced: str) -> StoredModel:
    """Promotes a model. `displaced` is the state that the template's promoted model gets."""
    info = require(connection, number).info
    if earlier := promoted(connection, TemplateId(info.family, info.template_version)):
        connection.execute(models.update().where(models.c.id == earlier.id).values(state=displaced))
    connection.execute(models.update().where(models.c.id == number).values(state="promoted"))
    return require(connection, number)


def withdraw_since(connection: Connection, template: TemplateId, trial: int) -> None:
    """Withdraws the models that may have learned from this trial, and promotes the newest that is left."""
    own = (
        models.c.family == template.name,
        models.c.version == template.version,
        models.c.state.in_(("promoted", "retired")),
    )
    connection.execute(
        models.update()
        .where(*own, models.c.source == "trained", models.c.last_trial >= trial)
        .values(state="withdrawn")
    )
    newest = connection.scalar(select(models.c.id).where(*own).order_by(models.c.id.desc()).limit(1))
    if newest and not promoted(connection, template):
        promote_model(connection, newest, "retired")


def remove(connection: Connection, number: int) -> None:
    digest = connection.scalar(select(models.c.artifact).where(models.c.id == number))
    connection.execute(models.delete().where(models.c.id == number))
    if not connection.scalar(select(models.c.id).where(models.c.artifact == digest).limit(1)):
        connection.execute(artifact_table.delete().where(artifact_table.c.digest == digest))


def promoted(connection: Connection, template: TemplateId) -> StoredModel | None:
    row = connection.execute(_of(template).where(models.c.state == "promoted")).first()
    return _read(row) if row else None


def latest(connection: Connection, template: TemplateId) -> StoredModel | None:
    row = connection.execute(_of(template).order_by(models.c.id.desc()).limit(1)).first()
    return _read(row) if row else None


def require(connection: Connection, number: int) -> StoredModel:
    row = connection.execute(select(models).where(models.c.id == number)).first()
    if row is None:
        raise InputError(f"there is no model {number}; `tunefarm model list` lists them")
    return _read(row)


def current_of_families(connection: Connection) -> dict[str, int]:
    """Returns the id of each template's promoted model, or else its newest, of its latest version, largest first."""
    order = models.c.version, models.c.state == "promoted", models.c.id
    query = select(models.c.family, models.c.id, models.c.trials).order_by(*order)
    chosen = {row.family: row for row in connection.execute(query)}
    return {row.family: row.id for row in sorted(chosen.values(), key=lambda row: -row.trials)}


def page(connection: Connection, before: int | None, size: int) -> list[tuple[int, ModelInfo]]:
    query = select(models).order_by(models.c.id.desc()).limit(size)
    rows = connection.execute(query if before is None else query.where(models.c.id < before))
    return [(row.id, _read(row).info) for row in rows]


def _of(template: TemplateId) -> Any:
    return select(models).where(models.c.family == template.name, models.c.version == template.version)


def _read(row: Row[Any]) -> StoredModel:
    plain = {name: getattr(row, name) for name in ("id", "family", "state", "source", "trials", "created_unix_s")}
    info = ModelInfo(template_version=row.version, report=ModelReport.from_data(row.report), **plain)
    return StoredModel(row.id, info, row.artifact, row.last_trial)
