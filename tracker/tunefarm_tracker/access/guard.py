"""Every call passes here: its token, version and fields are checked, it gets a deadline, and errors become statuses."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import Counter, Histogram

from tunefarm.core.errors import TunefarmError
from tunefarm.wire.channel import status_code
from tunefarm.wire.versions import check_caller
from tunefarm_tracker import metrics
from tunefarm_tracker.access import bounds
from tunefarm_tracker.access.roles import Access, caller
from tunefarm_tracker.threads import Threads, caller_name

log = logging.getLogger(__name__)

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
DEADLINE_S = 120.0
_LONG_DEADLINES_S = dict.fromkeys(
    ("SubmitJobs", "ImportTrials", "TrainModel", "EvaluateModel", "ImportModel", "Prune"), 3600.0
)
_MAX_JSON_ON_THE_LOOP = 2048
_MAX_DETAILS_BYTES = 2000  # gRPC may escape each byte as three, and a client takes 8 KiB of metadata.


class Calls:
    """The services' methods by name, as callers reach them over gRPC or HTTP."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.services: list[ServiceDescriptor] = []
        self._methods: dict[str, Callable[[Any], Awaitable[Message]]] = {}
        self._requests: dict[str, Descriptor] = {}
        self._json_readers = Threads(4, for_each_caller=1, limit_s=DEADLINE_S / 2)

    def add(self, descriptor: ServiceDescriptor, service: object) -> None:
        self.services.append(descriptor)
        self._methods.update({method.name: getattr(service, method.name) for method in descriptor.methods})
        self._requests.update({method.name: method.input_type for method in descriptor.methods})

    async def call(
        self, name: str, request: Message | bytes, authorization: str, metadata: Mapping[str, object] | None = None
    ) -> Any:
        """Makes a call for the holder of a token. Any exception but a `TunefarmError` is a bug, and has been logged."""
        started, code = time.perf_counter(), grpc.StatusCode.CANCELLED
        try:
            caller.set(token := self.access.admit(authorization, name))
            caller_name.set(token.name)
            check_caller(metadata or {})
            if isinstance(request, bytes):  # Only a caller who has been admitted can make the tracker parse.
                request = bounds.parse(self._requests[name], request)
            response = await self._answer(name, request)
            if name != "RevokeToken":  # A call may wait for long, and its token be revoked meanwhile.
                self.access.admit(authorization, name)
            code = grpc.StatusCode.OK
            return response
        except TunefarmError as error:
            code = status_code(error)
            raise
        except Exception:
            log.exception("%s failed", name)
            code = grpc.StatusCode.INTERNAL
            raise
        finally:
            seconds, count = _metrics_of(name, code)
            seconds.observe(time.perf_counter() - started)
            count.inc()

    async def _answer(self, name: str, request: Message) -> Message:
        limit_s = _LONG_DEADLINES_S.get(name, DEADLINE_S)
        try:
            async with asyncio.timeout(limit_s) as deadline:
                if fields := bounds.check(request):
                    await self._check_json(fields)
                return await self._methods[name](request)
        except TimeoutError:
            if not deadline.expired():
                raise
            log.warning("%s by %r was given up after %g s", name, caller.get().name, limit_s)
            raise TunefarmError(
                f"the tracker gave up on this after {limit_s:g} s; try again, or ask for less at a time"
            ) from None

    async def _check_json(self, fields: list[bounds.JsonField]) -> None:
        if sum(len(text) for _, text in fields) <= _MAX_JSON_ON_THE_LOOP:
            bounds.check_json(fields)
        else:
            await self._json_readers.run(functools.partial(bounds.check_json, fields))


@functools.cache
def _metrics_of(name: str, code: grpc.StatusCode) -> tuple[Histogram, Counter]:
    return metrics.RPC_SECONDS.labels(name), metrics.RPCS.labels(name, code.name)


def handlers(calls: Calls, healthy: Callable[[], bool]) -> list[grpc.GenericRpcHandler]:
    names = [descriptor.full_name for descriptor in calls.services]
    own = [_service(descriptor, calls) for descriptor in calls.services]
    return [*own, _health(names, healthy), _reflection([*names, _HEALTH, reflection.SERVICE_NAME], calls.access)]


def _service(descriptor: ServiceDescriptor, calls: Calls) -> grpc.GenericRpcHandler:
    return grpc.method_handlers_generic_handler(
        descriptor.full_name,
        {
            method.name: grpc.unary_unary_rpc_method_handler(
                _guarded(calls, method.name),
                response_serializer=GetMessageClass(method.output_type).SerializeToString,
            )
            for method in descriptor.methods
        },
    )


def _guarded(calls: Calls, name: str) -> Callable[[Any, Any], Any]:
    _metrics_of(name, grpc.StatusCode.OK)

    async def handle(request: bytes, context: Any) -> Any:
        metadata = dict(context.invocation_metadata() or ())
        try:
            return await calls.call(name, request, str(metadata.get("authorization", "")), metadata)
        except TunefarmError as error:
            code, text = status_code(error), str(error)
        except Exception as error:  # noqa: BLE001 - it has been logged
            code, text = grpc.StatusCode.INTERNAL, type(error).__name__
        await context.abort(code, text.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore"))
        return None

    return handle


def _health(names: Iterable[str], healthy: Callable[[], bool]) -> grpc.GenericRpcHandler:
    """Serves the health check. Probes have no token, so it needs none, and says only whether the store is writable."""
    known, reply = {"", *names}, health_pb2.HealthCheckResponse

    async def check(request: Any, context: Any) -> Any:
        if request.service not in known:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return reply(status=reply.SERVING if healthy() else reply.NOT_SERVING)

    handler = grpc.unary_unary_rpc_method_handler(
        check, health_pb2.HealthCheckRequest.FromString, reply.SerializeToString
    )
    return grpc.method_handlers_generic_handler(_HEALTH, {"Check": handler})


def _reflection(names: list[str], access: Access) -> grpc.GenericRpcHandler:
    servicer, name = reflection.aio.ReflectionServicer(names), "ServerReflectionInfo"

    async def answer(requests: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
        authorization = str(dict(context.invocation_metadata() or ()).get("authorization", ""))
        try:
            access.admit(authorization, name)
            async for response in servicer.ServerReflectionInfo(requests, context):
                access.admit(authorization, name)
                yield response
        except TunefarmError as error:
            await context.abort(status_code(error), str(error))

    coding = (
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return grpc.method_handlers_generic_handler(
        reflection.SERVICE_NAME, {name: grpc.stream_stream_rpc_method_handler(answer, *coding)}
    )
