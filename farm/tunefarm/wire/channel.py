"""A connection to whichever tracker serves: addresses, the token, deadlines, retries, and errors as exceptions."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, as_completed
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
from tunefarm.wire.health import CHECK, SERVING
from tunefarm.wire.tls import UntrustedError, establish_trust
from tunefarm.wire.versions import version_metadata

CALL_TIMEOUT_S = 15.0
FAILOVER_S = 20.0
"""This is long enough for a standby to take over."""
MAX_MESSAGE_BYTES = 64 << 20
MESSAGE_OPTIONS = [(f"grpc.max_{way}_message_length", MAX_MESSAGE_BYTES) for way in ("receive", "send")]
# A fixed window, wide enough for a slow link, saves the ping with which gRPC would size it after each message.
MESSAGE_OPTIONS += [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4 << 20), ("grpc.enable_channelz", 0)]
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


class StandbyError(UnreachableError):
    """This tracker waits while another serves."""

    TEXT = f"{StoreDownError.PREFIX}is held by another tracker, and this one stands by; name both, as in --tracker A,B"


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
_PROBE_S = 1.0
_GLANCE_S = 0.2
_NOT_REPEATED = ("ImportModel",)  # It would add a second model. Any other call adds nothing when it is made again.

Service = Callable[[grpc.Channel], object]


def status_code(error: TunefarmError) -> grpc.StatusCode:
    return next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))


class Channel:
    """Calls one tracker, or with several addresses the one whose health check says that it serves."""

    def __init__(self, address: str, token: str | None) -> None:
        self._endpoints, self.token = [_Endpoint(one) for one in Address.parse_all(address)], token
        self.has_standby = len(self._endpoints) > 1
        self._current, self._found = self._endpoints[0], False

    @property
    def address(self) -> Address:
        """This is the tracker that answered last."""
        return self._current.address

    def call(
        self,
        service: Service,
        method: str,
        request: Message,
        *,
        timeout_s: float = CALL_TIMEOUT_S,
        patience_s: float = 0.0,
    ) -> Any:
        """Makes a call and returns its reply. While no tracker can be reached, it retries for `patience_s`."""
        metadata = version_metadata()
        if self.token:
            metadata.append(("authorization", f"Bearer {self.token}"))
        give_up = time.monotonic() + patience_s

        def send(endpoint: _Endpoint) -> Any:
            try:
                stub = getattr(endpoint.stub(service), method)
                if self.has_standby:
                    return self._await(endpoint, stub.future(request, timeout=timeout_s, metadata=metadata))
                return stub(request, timeout=timeout_s, metadata=metadata)
            except grpc.RpcError as error:
                raise endpoint.explain(error.code(), error.details() or "", self.token) from None
            except ValueError:
                if not endpoint.closed:
                    raise
                raise endpoint.explain(grpc.StatusCode.CANCELLED, "", self.token) from None

        if self.has_standby and method in _NOT_REPEATED:
            self._found = False
            while not self._find() and time.monotonic() < give_up:
                time.sleep(0.1)
            return send(self._current)
        while True:
            try:
                return self._send_to_any(send) if self.has_standby else send(self._current)
            except UnreachableError:
                if time.monotonic() >= give_up or self._current.closed:
                    raise
            time.sleep(0.1)

    def close(self) -> None:
        """Calls that other threads are waiting in, and all later ones, raise `UnreachableError`."""
        for endpoint in self._endpoints:
            endpoint.close()

    def _find(self) -> bool:
        if not self._found:
            probes = {endpoint.probe(): endpoint for endpoint in self._endpoints}
            with contextlib.suppress(TimeoutError):
                if serving := next((one for one in as_completed(probes, _PROBE_S) if one.result()), None):
                    self._current, self._found = probes[serving], True
        return self._found

    def _send_to_any(self, send: Callable[["_Endpoint"], Any]) -> Any:
        """Tries each once, the likeliest first. One that is not healthy, as with a full disk, may still answer."""
        self._find()
        failures: dict[_Endpoint, TunefarmError] = {}
        while untried := [one for one in (self._current, *self._endpoints) if one not in failures]:
            try:
                reply = send(endpoint := untried[0])
            except (UnreachableError, UntrustedError) as error:
                failures[endpoint] = error
                self._found &= self._current is not endpoint
            else:
                self._current, self._found = endpoint, True
                return reply
        causes = [
            f"{one.address.place} stands by" if isinstance(failures[one], StandbyError) else str(failures[one])
            for one in self._endpoints
        ]
        untrusted = all(isinstance(error, UntrustedError) for error in failures.values())
        raise (UntrustedError if untrusted else UnreachableError)(f"no tracker serves: {'. And '.join(causes)}")

    def _await(self, endpoint: "_Endpoint", reply: Any) -> Any:
        """Waits for a reply, unless another tracker takes over. One that is frozen or cut off would never say so."""
        wait_s = _PROBE_S
        while True:
            with contextlib.suppress(grpc.FutureTimeoutError):
                return reply.result(wait_s)
            wait_s = _GLANCE_S
            other = next((one for one in self._endpoints if one is not endpoint and one.seems_to_serve()), None)
            if other and not endpoint.serves() and reply.cancel():
                self._current, self._found = other, True
                raise UnreachableError(
                    f"the tracker at {other.address.place} took over before the one at {endpoint.address.place} "
                    "answered; check whether the call took effect, and make it again if not"
                )


def _health_check(channel: grpc.Channel) -> object:
    return channel.unary_unary(CHECK)


class _Endpoint:
    def __init__(self, address: Address) -> None:
        self.address, self.closed = address, False
        self._channel: grpc.Channel | None = None
        self._opening, self._closing = threading.Lock(), threading.RLock()
        self._stubs: dict[Service, object] = {}
        self._probe: Future[bool] | None = None
        self._probed = 0.0

    def stub(self, service: Service) -> Any:
        if service not in self._stubs:
            channel = self._open()
            with self._closing:
                if self.closed:  # gRPC crashes if a stub is made on a closed channel.
                    raise ValueError("the channel is closed")
                self._stubs[service] = service(channel)
        return self._stubs[service]

    def serves(self) -> bool:
        try:
            return bool(self.stub(_health_check)(b"", timeout=_PROBE_S) == SERVING)
        except (grpc.RpcError, TunefarmError, ValueError):
            return False

    def probe(self) -> Future[bool]:
        """Returns a recent health check, which may still be running."""
        probe = self._probe
        if probe is None or (probe.done() and time.monotonic() - self._probed > _PROBE_S):
            self._probe, self._probed = (probe := Future[bool]()), time.monotonic()
            threading.Thread(target=lambda: probe.set_result(self.serves()), name="tunefarm-probe", daemon=True).start()
        return probe

    def seems_to_serve(self) -> bool:
        return (probe := self.probe()).done() and probe.result()

    def _open(self) -> grpc.Channel:
        if self.closed:
            raise ValueError("the channel is closed")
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
        if self.closed:
            self._channel.close()
        return self._channel

    def explain(self, code: grpc.StatusCode, details: str, token: str | None) -> TunefarmError:
        place = f"the tracker at {self.address.place}"
        if code is grpc.StatusCode.UNAVAILABLE and details.startswith((StoreDownError.PREFIX, DiskFullError.PREFIX)):
            return StandbyError(details) if details == StandbyError.TEXT else UnreachableError(details)
        if code is grpc.StatusCode.UNAVAILABLE and self.address.tls and not self.closed:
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
            problem = "refused the token" if token else "needs a token"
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
        with self._closing:
            self.closed = True
        if self._channel:
            self._channel.close()
