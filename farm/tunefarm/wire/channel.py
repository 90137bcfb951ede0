"""A connection to a tracker: addresses, the token, deadlines, retries, and errors as exceptions."""

import os
import re
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would print its own lines beside our one-line errors.

import grpc
from google.protobuf.message import Message

from tunefarm.core.errors import AccessDeniedError, CacheMissError, InputError, TunefarmError, UnreachableError

CALL_TIMEOUT_S = 15.0
MOST_MESSAGE_BYTES = 64 << 20
MESSAGE_OPTIONS = [(f"grpc.max_{way}_message_length", MOST_MESSAGE_BYTES) for way in ("receive", "send")]
_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class SessionOverError(TunefarmError):
    """The tracker no longer knows this agent's session."""


STATUS_CODES: dict[type[TunefarmError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    CacheMissError: grpc.StatusCode.NOT_FOUND,
    SessionOverError: grpc.StatusCode.ABORTED,
    TunefarmError: grpc.StatusCode.FAILED_PRECONDITION,
}
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", str(address).strip())
    if not found or int(found[2]) > 65535:
        raise InputError(f"cannot read the address {address!r}; write it as HOST:PORT, as in 127.0.0.1:7470")
    return found[1], int(found[2])


class Channel:
    def __init__(self, address: str, token: str | None) -> None:
        host, port = split_address(address)
        self.address, self.token = f"{host}:{port}", token
        # Resolving "localhost" may ask a DNS server, and an explicit scheme keeps a host named "unix" a host.
        loopback = host.lower() == "localhost"
        self._channel = grpc.insecure_channel(
            f"ipv4:127.0.0.1:{port}" if loopback else f"dns:///{self.address}", _OPTIONS
        )
        self._stubs: dict[Callable[[grpc.Channel], object], object] = {}
        self._calls: set[Any] = set()
        self._interrupted = False

    def call(
        self,
        service: Callable[[grpc.Channel], object],
        method: str,
        request: Message,
        *,
        timeout_s: float = CALL_TIMEOUT_S,
        patience_s: float = 0.0,
    ) -> Any:
        """The reply. While the tracker cannot be reached, the call is repeated for `patience_s`."""
        if service not in self._stubs:
            self._stubs[service] = service(self._channel)
        metadata = [("authorization", f"Bearer {self.token}")] if self.token else []
        give_up = time.monotonic() + patience_s
        while True:
            call = getattr(self._stubs[service], method).future(request, timeout=timeout_s, metadata=metadata)
            self._calls.add(call)
            if self._interrupted:
                call.cancel()
            try:
                return call.result()
            except grpc.FutureCancelledError:
                raise self._explain(grpc.StatusCode.CANCELLED, "") from None
            except grpc.RpcError as error:
                if error.code() not in _UNREACHABLE or time.monotonic() >= give_up:
                    raise self._explain(error.code(), error.details() or "") from None
            finally:
                self._calls.discard(call)
                call.cancel()
            time.sleep(0.1)

    def interrupt(self) -> None:
        """Makes the calls that other threads are waiting in, and all later ones, raise `UnreachableError`."""
        self._interrupted = True
        for call in tuple(self._calls):
            call.cancel()

    def _explain(self, code: grpc.StatusCode, details: str) -> TunefarmError:
        if code in _UNREACHABLE:
            known = re.search("Connection refused|No route to host|Network is unreachable", details)
            reason = known[0].lower() if known else "no connection"
            if code is grpc.StatusCode.DEADLINE_EXCEEDED:
                reason = "no answer in time"
            elif re.search("resolv|lookup", details):
                reason = "its name does not resolve"
            return UnreachableError(
                f"cannot reach the tracker at {self.address} ({reason}); check the address, and that it is running"
            )
        if code is grpc.StatusCode.UNAUTHENTICATED:
            problem = "refused the token" if self.token else "needs a token"
            return AccessDeniedError(
                f"the tracker at {self.address} {problem}; give the one in its state folder's token file, "
                "with TUNEFARM_TOKEN or --token-file"
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return UnreachableError(
                f"{self.address} is not a tunefarm tracker, or is an older one; check or upgrade it"
            )
        kind = next((kind for kind, own in STATUS_CODES.items() if own is code), None)
        return kind(details) if kind else TunefarmError(f"the tracker failed ({details}); see its log")

    def close(self) -> None:
        self._channel.close()
