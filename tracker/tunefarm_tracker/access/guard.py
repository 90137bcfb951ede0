"""Every call passes here: its version and its token are checked, it is timed, and its errors become statuses."""

import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import Counter, Histogram

from tunefarm.core.errors import TunefarmError
from tunefarm.wire.channel import STATUS_CODES
from tunefarm.wire.versions import check_caller
from tunefarm_tracker import metrics
from tunefarm_tracker.access.roles import Access, caller

log = logging.getLogger(__name__)

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name


class Calls:
    """The services' methods by name, as callers reach them over gRPC or HTTP."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.services: list[ServiceDescriptor] = []
        self._methods: dict[str, Callable[[Any], Awaitable[Message]]] = {}

    def add(self, descriptor: ServiceDescriptor, service: object) -> None:
        self.services.append(descriptor)
        self._methods.update({method.name: getattr(service, method.name) for method in descriptor.methods})

    async def call(
        self, name: str, request: Message, authorization: str, metadata: Mapping[str, object] | None = None
    ) -> Any:
        """Makes a call for the holder of a token. Any exception but a `TunefarmError` is a bug, and has been logged."""
        started, code = time.perf_counter(), grpc.StatusCode.CANCELLED
        try:
            caller.set(self.access.admit(authorization, name))
            check_caller(metadata or {})
            response = await self._methods[name](request)
            if name != "RevokeToken":  # A call may wait for long, and its token be revoked meanwhile.
                self.access.admit(authorization, name)
            code = grpc.StatusCode.OK
            return response
        except TunefarmError as error:
            code = _status(error)
            raise
        except Exception:
            log.exception("%s failed", name)
            code = grpc.StatusCode.INTERNAL
            raise
        finally:
            seconds, count = _metrics_of(name, code)
            seconds.observe(time.perf_counter() - started)
            count.inc()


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
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
            for method in descriptor.methods
        },
    )


def _guarded(calls: Calls, name: str) -> Callable[[Any, Any], Any]:
    _metrics_of(name, grpc.StatusCode.OK)

    async def handle(request: Message, context: Any) -> Any:
        metadata = dict(context.invocation_metadata() or ())
        try:
            return await calls.call(name, request, str(metadata.get("authorization", "")), metadata)
        except TunefarmError as error:
            code, text = _status(error), str(error)
        except Exception as error:  # noqa: BLE001 - it has been logged
            code, text = grpc.StatusCode.INTERNAL, type(error).__name__
        await context.abort(code, text[:1500])
        return None

    return handle


def _status(error: TunefarmError) -> grpc.StatusCode:
    return next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))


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
            await context.abort(_status(error), str(error))

    coding = (
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return grpc.method_handlers_generic_handler(
        reflection.SERVICE_NAME, {name: grpc.stream_stream_rpc_method_handler(answer, *coding)}
    )
