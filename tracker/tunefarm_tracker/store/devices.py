"""Devices, and what follows when one is quarantined."""

from collections.abc import Mapping
from dataclasses import asdict

from sqlalchemy import Connection, func, select

from tunefarm.core.reports import ENDED_STATES
from tunefarm.core.target import Device, Target
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.fleet.health import DeviceHealth
from tunefarm_tracker.store.problems import put
from tunefarm_tracker.store.schema import devices, entries, jobs, targets, trials


def save(connection: Connection, device: Device, health: DeviceHealth) -> None:
    put(connection, targets, name=device.target.name, spec=device.target.to_spec())
    sizes = {"cores": device.cores, "memory_bytes": device.memory_bytes, "driver": device.driver}
    put(
        connection,
        devices,
        id=device.id,
        host=device.host,
        target=device.target.name,
        standing=asdict(health),
        **sizes,
    )


def save_health(connection: Connection, device: str, health: DeviceHealth) -> None:
    connection.execute(devices.update().where(devices.c.id == device).values(standing=asdict(health)))


def remove(connection: Connection, device: str) -> None:
    connection.execute(devices.delete().where(devices.c.id == device))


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
    since = health.sound_unix_s
    suspect = (trials.c.device == device, trials.c.finished_unix_s >= since, trials.c.set_aside.is_(None))
    firsts = select(trials.c.template, trials.c.version, func.min(trials.c.id)).where(*suspect)
    found = {
        TemplateId(row[0], row[1]): row[2]
        for row in connection.execute(firsts.group_by(trials.c.template, trials.c.version))
    }
    # A job that still runs gives them up, so that it spends its budget again and may try the same schedules.
    unfinished = trials.c.job.in_(select(jobs.c.id).where(jobs.c.state.not_in(ENDED_STATES)))
    connection.execute(trials.update().where(*suspect, unfinished).values(job=None))
    connection.execute(trials.update().where(*suspect).values(set_aside="its device was quarantined"))
    connection.execute(entries.delete().where(entries.c.device == device, entries.c.updated_unix_s >= since))
    return found
