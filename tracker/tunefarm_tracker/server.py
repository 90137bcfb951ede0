"""Puts a tracker together and serves it. Every call passes the token check here."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefarm.wire.channel import MESSAGE_OPTIONS, STATUS_CODES, split_address  # isort: skip - it quietens grpc

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.home import claim_database
from tunefarm_api.v1 import cache_pb2, fleet_pb2, jobs_pb2, models_pb2
from tunefarm_tracker.cache import Cache
from tunefarm_tracker.embedding import Embedding
from tunefarm_tracker.fleet import Fleet
from tunefarm_tracker.jobs import Jobs
from tunefarm_tracker.learner import Learner
from tunefarm_tracker.models_service import ModelsService
from tunefarm_tracker.parts import Parts
from tunefarm_tracker.policy import Policy
from tunefarm_tracker.services import CacheService, FleetService, JobsService
from tunefarm_tracker.store import problems
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.workers import Workers

log = logging.getLogger(__name__)

_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


@dataclass(frozen=True)
class Settings:
    database: Path
    tokens: Collection[str]
    listen: str = "127.0.0.1:0"
    insecure: bool = False
    embedding: Embedding | None = None
    policy: Policy = field(default_factory=Policy)


@dataclass(frozen=True)
class Tracker:
    address: str
    parts: Parts
    jobs: Jobs

    @property
    def busy(self) -> bool:
        return bool(self.jobs.running or self.parts.learner.training)


@contextlib.asynccontextmanager
async def serve(
    settings: Settings, workers: Workers, clock: Callable[[], float] = time.monotonic
) -> AsyncIterator[Tracker]:
    host, port = _listener(settings)
    async with contextlib.AsyncExitStack() as stack:
        claim = stack.enter_context(claim_database(settings.database, embedded=settings.embedding is not None))
        database = stack.enter_context(contextlib.closing(Database(settings.database)))
        fleet = Fleet(database, await database.read(problems.all_devices), clock)
        learner = Learner(database, workers, settings.policy)
        parts = Parts(database, workers, fleet, learner, Cache(database, workers, learner))
        jobs = Jobs(parts, settings.embedding)
        services = {
            jobs_pb2.DESCRIPTOR.services_by_name["Jobs"]: JobsService(parts, jobs),
            cache_pb2.DESCRIPTOR.services_by_name["Cache"]: CacheService(parts, jobs),
            fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]: FleetService(parts, settings.embedding),
            models_pb2.DESCRIPTOR.services_by_name["Models"]: ModelsService(parts),
        }
        # Without the last option, gRPC would let a second tracker share this port.
        server = grpc.aio.server(
            handlers=[_handlers(descriptor, service, settings.tokens) for descriptor, service in services.items()],
            options=[*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)],
        )
        try:
            port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise TunefarmError(f"cannot listen on {host}:{port} ({_why_not(host, port)}); change --listen") from None
        await server.start()
        stack.push_async_callback(server.stop, 0.1)
        stack.push_async_callback(_stop, asyncio.create_task(fleet.keep_watch()), jobs, learner)
        if settings.embedding is None:
            await jobs.resume()
        claim.publish(f"{_EVERYWHERE.get(host, host)}:{port}")
        yield Tracker(f"{host}:{port}", parts, jobs)


async def _stop(watch: asyncio.Task[None], jobs: Jobs, learner: Learner) -> None:
    await jobs.close()
    tasks = [watch, *learner.training.values()]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _listener(settings: Settings) -> tuple[str, int]:
    host, port = split_address(settings.listen)
    host = "127.0.0.1" if host.lower() == "localhost" else host
    try:
        loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        loopback = False
    if not (loopback or settings.insecure):
        raise InputError(
            f"{host} is not a loopback address, and calls are not encrypted; "
            "pass --insecure on a network that you trust, or listen on 127.0.0.1 and tunnel to it"
        )
    return host, port


def _why_not(host: str, port: int) -> str:
    """gRPC does not say why it cannot bind, so the system is asked again."""
    try:
        socket.create_server(
            (host.strip("[]"), port), family=socket.AF_INET6 if "[" in host else socket.AF_INET
        ).close()
    except OSError as error:
        return str(error.strerror).partition(" (")[0].lower()
    return "the port was in use"


def _handlers(descriptor: ServiceDescriptor, service: object, tokens: Collection[str]) -> grpc.GenericRpcHandler:
    return grpc.method_handlers_generic_handler(
        descriptor.full_name,
        {
            method.name: grpc.unary_unary_rpc_method_handler(
                _guarded(getattr(service, method.name), tokens),
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
            for method in descriptor.methods
        },
    )


def _guarded(method: Callable[[Any], Awaitable[Message]], tokens: Collection[str]) -> Callable[[Any, Any], Any]:
    accepted = [f"Bearer {token}".encode() for token in tokens]

    async def handle(request: Message, context: Any) -> Message | None:
        offered = str(dict(context.invocation_metadata() or ()).get("authorization", "")).encode()
        if not any(hmac.compare_digest(offered, token) for token in accepted):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
        try:
            return await method(request)
        except TunefarmError as error:
            code, text = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind)), str(error)
        except Exception as error:
            log.exception("%s failed", method.__name__)
            code, text = grpc.StatusCode.INTERNAL, type(error).__name__
        await context.abort(code, text[:1500])
        return None

    return handle
