"""Keeps gRPC from reporting a cancelled call as a fault. Its caller has hung up, or simply tries again."""

import asyncio
import logging
import traceback
from types import SimpleNamespace

from grpc._cython import cygrpc  # type: ignore[attr-defined]


def silence_cancelled_calls() -> None:
    logging.getLogger(cygrpc.__name__).addFilter(_is_fault)
    # It prints some of the tracebacks that it logs a second time, straight to stderr.
    cygrpc.traceback = SimpleNamespace(**vars(traceback) | {"print_exc": lambda: None})


def _is_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, asyncio.CancelledError | cygrpc.ExecuteBatchError)
