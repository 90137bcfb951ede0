"""Every gRPC call passes here: its version and its token are checked, it is timed, and its errors become statuses."""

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

from tunefarm.core.errors import TunefarmError
from tunefarm.wire.channel import STATUS_CODES
from tunefarm.wire.versions import check_caller
from tunefarm_tracker import metrics
from tunefarm_tracker.access.roles import Access, caller

log = logging.getLogger(__name__)

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name


def handlers(
    services: Mapping[ServiceDescriptor, object], access: Access, healthy: Callable[[], bool]
) -> list[grpc.GenericRpcHandler]:
    names = [descriptor.full_name for descriptor in services]
    own = [_service(descriptor, service, access) for descriptor, service in services.items()]
    return [*own, _health(names, healthy), _reflection([*names, _HEALTH, reflection.SERVICE_NAME], access)]


def _service(descriptor: ServiceDescriptor, service: object, access: Access) -> grpc.GenericRpcHandler:
    return grpc.method_handlers_generic_handler(
        descriptor.full_name,
        {
            method.name: grpc.unary_unary_rpc_method_handler(
                _guarded(getattr(service, method.name), method.name, access),
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
            for method in descriptor.methods
        },
    )


def _guarded(method: Callable[[Any], Awaitable[Message]], name: str, access: Access) -> Callable[[Any, Any], Any]:
    seconds, succeeded = metrics.RPC_SECONDS.labels(name), metrics.RPCS.labels(name, "OK")

    async def handle(request: Message, context: Any) -> Message | None:
        started, metadata = time.perf_counter(), dict(context.invocation_metadata() or ())
        try:
            caller.set(access.admit(authorization := str(metadata.get("authorization", "")), name))
            check_caller(metadata)
            response = await method(request)
            if name != "RevokeToken":  # A call may wait for long, and its token be revoked meanwhile.
                access.admit(authorization, name)
            succeeded.inc()
            return response
        except TunefarmError as error:
            code, text = _status(error), str(error)
        except Exception as error:
            log.exception("%s failed", name)
            code, text = grpc.StatusCode.INTERNAL, type(error).__name__
        finally:
            seconds.observe(time.perf_counter() - started)
        metrics.RPCS.labels(name, code.name).inc()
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
