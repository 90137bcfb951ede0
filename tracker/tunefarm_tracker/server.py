"""Puts a tracker together and serves it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefarm.wire.channel import MESSAGE_OPTIONS, StoreDownError  # isort: skip - it quietens grpc

import grpc

from tunefarm.core.errors import TunefarmError
from tunefarm.core.host.ownership import claim_database, find_owner
from tunefarm_api.v1 import admin_pb2, cache_pb2, fleet_pb2, jobs_pb2, models_pb2, sharing_pb2
from tunefarm_tracker.access import guard
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.access.roles import Access
from tunefarm_tracker.cache.queries import Cache
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet.dispatch import Fleet
from tunefarm_tracker.fleet.embedded_host import EmbeddedHost
from tunefarm_tracker.fleet.health_checker import HealthChecker
from tunefarm_tracker.jobs.explorer import Explorer
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.jobs.verifier import Verifier
from tunefarm_tracker.learning.importer import Importer
from tunefarm_tracker.learning.learner import Learner
from tunefarm_tracker.learning.policy import Policy
from tunefarm_tracker.services.admin import AdminService
from tunefarm_tracker.services.cache import CacheService
from tunefarm_tracker.services.fleet import FleetService
from tunefarm_tracker.services.grpc_logging import silence_cancelled_calls
from tunefarm_tracker.services.jobs import JobsService
from tunefarm_tracker.services.models import ModelsService
from tunefarm_tracker.services.sharing import SharingService
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import InUseError, Location
from tunefarm_tracker.store.tables import devices, imported_trials, problems, tokens
from tunefarm_tracker.web.site import Site
from tunefarm_tracker.workers.pool import Workers

log = logging.getLogger(__name__)

_WATCH_S = 0.1
_DURING_OUTAGE = ("GetStatus", "Sync", "Heartbeat")
SERVER_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second tracker could share the port.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 300_000),
    # Every agent of a large fleet may call at the same moment.
    ("grpc.server.max_pending_requests", 30_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
]


@dataclass(frozen=True)
class Settings:
    location: Location
    tokens: Collection[str]
    """These are admin tokens, accepted beside those in the store."""
    listeners: Listeners = field(default_factory=Listeners)
    embedded_host: EmbeddedHost | None = None
    policy: Policy = field(default_factory=Policy)
    check_every_s: float = 0.0
    explores: bool = False
    standby: bool = False
    """A standby may share its state folder with the tracker that it replaces, which may be frozen and still hold it."""


@dataclass(frozen=True)
class Tracker:
    address: str
    advertised: str
    site: Site
    context: TrackerContext
    jobs: Jobs
    access: Access

    @property
    def http(self) -> str | None:
        return self.site.url

    @property
    def busy(self) -> bool:
        return bool(self.jobs.running or self.context.learner.training)

    async def watch_lock(self) -> None:
        """Raises once another tracker has taken over the store."""
        while not self.context.database.deposed:
            await asyncio.sleep(_WATCH_S)
        raise InUseError("another tracker has taken over the store; give this one --standby, to wait for its turn")


class _FencedCalls(guard.Calls):
    """Refuses calls while another tracker may be serving, since what this one remembers may be out of date.

    Agents stay meanwhile. Nothing that they report is acknowledged before it is stored.
    """

    def __init__(self, access: Access, database: Database) -> None:
        super().__init__(access)
        self._database = database

    async def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in _DURING_OUTAGE and (doubt := self._database.doubt):
            raise StoreDownError(doubt)
        return await super().call(name, *args, **kwargs)


@contextlib.asynccontextmanager
async def serve(
    settings: Settings, workers: Workers, clock: Callable[[], float] = time.monotonic
) -> AsyncIterator[Tracker]:
    listeners, embedded_host = settings.listeners, settings.embedded_host
    async with contextlib.AsyncExitStack() as stack:
        claiming = claim_database(settings.location.path, embedded=embedded_host is not None)
        claim = None if settings.standby else stack.enter_context(claiming)
        database = stack.enter_context(contextlib.closing(Database(settings.location)))
        settings.location.leave_note()
        access = Access(database, await database.read(tokens.by_digest), settings.tokens)
        fleet = Fleet(
            database, await database.read(devices.all_known), await database.read(problems.fleet_targets), clock
        )
        learner = Learner(database, workers, settings.policy, embedded=embedded_host is not None)
        context = TrackerContext(database, workers, fleet, learner, Cache(database, workers, learner))
        jobs = Jobs(context, embedded_host)
        importer = Importer(database, workers, learner, await database.read(imported_trials.staged))
        verifier = Verifier(context, jobs)
        health_checker = HealthChecker(context, jobs.restart_on, settings.check_every_s, clock)
        silence_cancelled_calls()
        server = grpc.aio.server(options=SERVER_OPTIONS)
        bound = listeners.bind(server)
        advertised = str(listeners.for_others(bound))
        calls = _FencedCalls(access, database)
        site = Site(context, jobs, calls, listeners)
        services = {
            jobs_pb2.DESCRIPTOR.services_by_name["Jobs"]: JobsService(context, jobs),
            cache_pb2.DESCRIPTOR.services_by_name["Cache"]: CacheService(context, jobs),
            fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]: FleetService(
                context, health_checker, jobs, access, embedded_host
            ),
            models_pb2.DESCRIPTOR.services_by_name["Models"]: ModelsService(context, jobs, importer),
            sharing_pb2.DESCRIPTOR.services_by_name["Sharing"]: SharingService(context, jobs, verifier),
            admin_pb2.DESCRIPTOR.services_by_name["Admin"]: AdminService(
                context, access, "" if embedded_host else advertised, site
            ),
        }
        for descriptor, service in services.items():
            calls.add(descriptor, service)
        server.add_generic_rpc_handlers(guard.handlers(calls, lambda: not database.trouble))
        await server.start()
        stack.push_async_callback(_stop_serving, server, fleet)
        background_tasks = [
            asyncio.create_task(loop)
            for loop in (
                fleet.expire_leases(),
                health_checker.keep_checking(),
                jobs.restart_stalled(),
                importer.finish_abandoned(),
                verifier.keep_verifying(),
                *([Explorer(context, jobs).keep_exploring()] if settings.explores else []),
            )
        ]
        stack.push_async_callback(_stop, background_tasks, jobs, learner)
        stack.push_async_callback(site.close)
        if listeners.http:
            await site.serve(listeners.http)
            log.info("serving metrics on %s/metrics", site.url)
            log.info("serving the web pages on %s; `tunefarm dashboard` prints a link that signs in", site.url)
        if embedded_host is None:
            await jobs.resume()
        local = str(listeners.for_this_host(bound))
        if claim:
            claim.publish(local)
        else:
            background_tasks.append(asyncio.create_task(_publish_when_free(settings.location.path, local)))
        yield Tracker(str(bound), advertised, site, context, jobs, access)


async def _publish_when_free(database: Path, address: str) -> None:
    while True:
        with contextlib.suppress(TunefarmError):
            if find_owner(database) is None:
                with claim_database(database, embedded=False) as claim:
                    claim.publish(address)
                    await asyncio.Event().wait()
        await asyncio.sleep(_WATCH_S)


async def _stop(background_tasks: list[asyncio.Task[None]], jobs: Jobs, learner: Learner) -> None:
    await jobs.close()
    tasks = [*background_tasks, *learner.training.values()]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _stop_serving(server: grpc.aio.Server, fleet: Fleet) -> None:
    """Agents that are waiting for work are answered, so that no call is cut off."""
    stopping = asyncio.create_task(server.stop(1))
    while not stopping.done():
        await asyncio.wait([stopping], timeout=0.01)
        fleet.expel(fleet.scheduler.sessions.values())
