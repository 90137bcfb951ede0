import asyncio

import grpc
import pytest
from grpc._cython import cygrpc

from tunefarm_tracker.services.grpc_logging import silence_cancelled_calls


class Fault(BaseException):
    """Like a cancellation that comes before the handler starts, it passes gRPC's own handling of errors."""


async def call_once(error):
    async def fail(request, context):
        raise error

    server = grpc.aio.server()
    handlers = {"Fail": grpc.unary_unary_rpc_method_handler(fail)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    async with grpc.aio.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}") as channel:
        await server.start()
        await channel.channel_ready()
        with pytest.raises(grpc.RpcError):
            await channel.unary_unary("/test/Fail")(b"", timeout=2)
    await server.stop(1)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


@pytest.mark.parametrize(("error", "logged"), [(cygrpc.ExecuteBatchError(), 0), (Fault(), 1)])
def test_a_caller_that_hangs_up_is_no_fault_and_a_fault_is_reported_once(error, logged, caplog, capsys):
    silence_cancelled_calls()
    asyncio.run(call_once(error))
    assert sum(bool(one.exc_info) for one in caplog.records) == logged and "Traceback" not in capsys.readouterr().err
