"""Devices, and what follows when one is quarantined."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace

from sqlalchemy import Connection, func, select

from tunefarm.core.sharing import ImportState
from tunefarm.core.target import Device, Target
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.fleet.health import DeviceHealth
from tunefarm_tracker.store.clock import stamp
from tunefarm_tracker.store.schema import UNFINISHED, devices, imported_schedules, jobs, targets, trials
from tunefarm_tracker.store.tables import entry_history, models
from tunefarm_tracker.store.tables.problems import put
from tunefarm_tracker.store.tables.trials import reinstate

_QUARANTINED = "its device was quarantined"


def save(connection: Connection, device: Device, health: DeviceHealth) -> DeviceHealth:
    """Stores a device as it joins, and returns its health. A new one answers for its results from now on."""
    health = replace(health, sound_unix_s=health.sound_unix_s or stamp(connection))
    put(connection, targets, name=device.target.name, spec=device.target.to_spec())
    names = {"id": device.id, "host": device.host, "target": device.target.name, "driver": device.driver}
    sizes = {"cores": device.cores, "memory_bytes": device.memory_bytes}
    put(connection, devices, standing=asdict(health), seen_unix_s=time.time(), **names, **sizes)
    return health


def save_health(connection: Connection, device: str, health: DeviceHealth) -> None:
    connection.execute(devices.update().where(devices.c.id == device).values(standing=asdict(health)))
    entry_history.confirm(connection, device, health.sound_unix_s)


def mark_seen(connection: Connection, online: Collection[str]) -> None:
    connection.execute(devices.update().where(devices.c.id.in_(list(online))).values(seen_unix_s=time.time()))


def unseen_since(connection: Connection, among: Collection[str], unix_s: float) -> list[str]:
    query = select(devices.c.id).where(devices.c.id.in_(list(among)), devices.c.seen_unix_s < unix_s)
    return list(connection.scalars(query))


def remove_unseen(connection: Connection, among: Collection[str], unix_s: float) -> list[str]:
    for device in (unseen := unseen_since(connection, among, unix_s)):
        remove(connection, device)
    return unseen


def remove(connection: Connection, device: str) -> None:
    connection.execute(devices.delete().where(devices.c.id == device))
    entry_history.confirm(connection, device, math.inf)


def all_known(connection: Connection) -> dict[Device, DeviceHealth]:
    return {
        Device(row.id, row.host, Target(**row.spec), row.cores, row.memory_bytes, row.driver): DeviceHealth(
            **row.standing or {}
        )
        for row in connection.execute(select(devices, targets.c.spec).join(targets))
    }


def quarantine(connection: Connection, device: str, health: DeviceHealth) -> Mapping[TemplateId, int]:
    """Sets aside all that a device measured since its last good check. Returns each template's first such trial."""
    save_health(connection, device, health)
    _verify_imports_again(connection, device, since := health.sound_unix_s)
    entry_history.fall_back(connection, device, since)
    suspect = [
        trials.c.device == device,
        trials.c.finished_unix_s >= since,
        trials.c.set_aside.is_distinct_from(_QUARANTINED),
    ]
    firsts = select(trials.c.template, trials.c.version, func.min(trials.c.id)).where(*suspect)
    found = {
        TemplateId(row[0], row[1]): row[2]
        for row in connection.execute(firsts.group_by(trials.c.template, trials.c.version))
    }
    if not found:
        return found
    suspect.append(trials.c.id >= min(found.values()))
    touched = select(jobs.c.id, jobs.c.problem, jobs.c.budget).where(
        jobs.c.id.in_(select(trials.c.job).where(*suspect))
    )
    for job in connection.execute(touched).all():
        if job.budget.get("remeasure"):
            reinstate(connection, job.id, job.problem)
    # A job that still runs gives them up, so that it spends its budget again and may try the same schedules.
    unfinished = trials.c.job.in_(select(jobs.c.id).where(UNFINISHED))
    connection.execute(trials.update().where(*suspect, unfinished).values(job=None))
    connection.execute(trials.update().where(*suspect).values(set_aside=_QUARANTINED))
    for template, first in found.items():
        models.withdraw_since(connection, template, first)
    return found


def _verify_imports_again(connection: Connection, device: str, since_unix_s: float) -> None:
    """Makes the imported schedules that the device has passed or failed wait for another."""
    judged = imported_schedules.c.device == device, imported_schedules.c.judged_unix_s >= since_unix_s
    again = {"state": ImportState.WAITING, "message": "", "job": None, "device": None}
    connection.execute(imported_schedules.update().where(*judged).values(again))
