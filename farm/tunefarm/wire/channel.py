"""A connection to a tracker: addresses, the token, deadlines, retries, and errors as exceptions."""

import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would print its own lines beside our one-line errors.

import grpc
from google.protobuf.message import Message

from tunefarm.core.errors import (
    AccessDeniedError,
    CacheMissError,
    DiskFullError,
    InputError,
    TunefarmError,
    UnreachableError,
)
from tunefarm.wire.address import Address
from tunefarm.wire.tls import establish_trust
from tunefarm.wire.versions import version_metadata

CALL_TIMEOUT_S = 15.0
MAX_MESSAGE_BYTES = 64 << 20
MESSAGE_OPTIONS = [(f"grpc.max_{way}_message_length", MAX_MESSAGE_BYTES) for way in ("receive", "send")]
_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A connection that dies with no word, as in a network's partition, is given up and made again.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class SessionOverError(TunefarmError):
    """The tracker no longer knows this agent's session."""


class UnknownTokenError(AccessDeniedError):
    """The token is missing, wrong or revoked, as opposed to valid but lacking the role."""


class StoreDownError(UnreachableError):
    """The tracker's database is away or full, which may pass."""

    PREFIX = "the tracker's store "


STATUS_CODES: dict[type[TunefarmError], grpc.StatusCode] = {
    UnknownTokenError: grpc.StatusCode.UNAUTHENTICATED,
    AccessDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    StoreDownError: grpc.StatusCode.UNAVAILABLE,
    DiskFullError: grpc.StatusCode.UNAVAILABLE,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    CacheMissError: grpc.StatusCode.NOT_FOUND,
    SessionOverError: grpc.StatusCode.ABORTED,
    TunefarmError: grpc.StatusCode.FAILED_PRECONDITION,
}
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Channel:
    def __init__(self, address: str, token: str | None) -> None:
        self.address, self.token = Address.parse(address), token
        self._channel: grpc.Channel | None = None
        self._opening = threading.Lock()
        self._stubs: dict[Callable[[grpc.Channel], object], object] = {}
        self._closed = False

    def call(
        self,
        service: Callable[[grpc.Channel], object],
        method: str,
        request: Message,
        *,
        timeout_s: float = CALL_TIMEOUT_S,
        patience_s: float = 0.0,
    ) -> Any:
        """Makes a call and returns its reply. While the tracker is unreachable, it retries for `patience_s`."""
        metadata = version_metadata()
        if self.token:
            metadata.append(("authorization", f"Bearer {self.token}"))
        give_up = time.monotonic() + patience_s
        while True:
            try:
                if service not in self._stubs:
                    self._stubs[service] = service(self._open())
                return getattr(self._stubs[service], method)(request, timeout=timeout_s, metadata=metadata)
            except grpc.RpcError as error:
                if error.code() not in _UNREACHABLE or time.monotonic() >= give_up or self._closed:
                    raise self._explain(error.code(), error.details() or "") from None
            except ValueError:
                if not self._closed:
                    raise
                raise self._explain(grpc.StatusCode.CANCELLED, "") from None
            time.sleep(0.1)

    def _open(self) -> grpc.Channel:
        address = self.address
        # Resolving "localhost" may ask a DNS server, and an explicit scheme keeps a host named "unix" a host.
        target = f"ipv4:127.0.0.1:{address.port}" if address.host.lower() == "localhost" else f"dns:///{address.place}"
        with self._opening:
            if self._channel is None and address.tls:
                trust = establish_trust(address)
                credentials = grpc.ssl_channel_credentials(trust.roots, trust.key, trust.certificate)
                options = [*_OPTIONS, ("grpc.ssl_target_name_override", trust.name)]
                self._channel = grpc.secure_channel(target, credentials, options)
            self._channel = self._channel or grpc.insecure_channel(target, _OPTIONS)
        if self._closed:
            self._channel.close()
        return self._channel

    def _explain(self, code: grpc.StatusCode, details: str) -> TunefarmError:
        place = f"the tracker at {self.address.place}"
        if code is grpc.StatusCode.UNAVAILABLE and details.startswith((StoreDownError.PREFIX, DiskFullError.PREFIX)):
            return UnreachableError(details)
        if code is grpc.StatusCode.UNAVAILABLE and self.address.tls and not self._closed:
            establish_trust(self.address)  # It raises if the certificate is the cause.
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return InputError(f"a message may have at most {MAX_MESSAGE_BYTES >> 20} MiB; send less at a time")
        if code is grpc.StatusCode.PERMISSION_DENIED:
            return AccessDeniedError(details)
        if code in _UNREACHABLE:
            known = re.search("Connection refused|No route to host|Network is unreachable", details)
            reason = known[0].lower() if known else "no connection"
            if code is grpc.StatusCode.DEADLINE_EXCEEDED:
                reason = "no answer in time"
            elif re.search("resolv|lookup", details):
                reason = "its name does not resolve"
            advice = "that it is running"
            if reason == "no connection" and not self.address.tls:
                advice += "; one with TLS is reached by the tls:// address that it prints"
            return UnreachableError(f"cannot reach {place} ({reason}); check the address, and {advice}")
        if code is grpc.StatusCode.UNAUTHENTICATED:
            problem = "refused the token" if self.token else "needs a token"
            return AccessDeniedError(
                f"{place} {problem}; give one from `tunefarm token create`, or the one in its state folder, "
                "with TUNEFARM_TOKEN or --token-file"
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return UnreachableError(
                f"{self.address.place} is no tunefarm tracker, or is too old; check the address, or upgrade the tracker"
            )
        kind = next((kind for kind, own in STATUS_CODES.items() if own is code), None)
        return kind(details) if kind else TunefarmError(f"the tracker failed ({details}); see its log")

    def close(self) -> None:
        """Calls that other threads are waiting in, and all later ones, raise `UnreachableError`."""
        self._closed = True
        if self._channel:
            self._channel.close()
