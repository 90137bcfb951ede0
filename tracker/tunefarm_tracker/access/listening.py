"""Where a tracker listens, and by which address others reach it."""

import socket
from dataclasses import dataclass, replace
from typing import Any

import grpc

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.wire.address import Address
from tunefarm_tracker.access.certificates import Identity

_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


@dataclass(frozen=True)
class Listeners:
    listen: str = "127.0.0.1:0"
    http: str | None = None
    advertise: str | None = None
    identity: Identity | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if self.advertise:
            Address.parse(self.advertise)
        for address in map(Address.parse, filter(None, (self.listen, self.http))):
            if address.tls:
                raise InputError(f"a listener is HOST:PORT; write {address.place}, and pass --tls")
            if not (address.is_loopback or self.identity or self.insecure):
                raise InputError(
                    f"{address.host} is not a loopback address, and calls would not be encrypted; "
                    "pass --tls, or pass --insecure on a network that you trust"
                )

    def bind(self, server: Any) -> Address:
        address, identity = Address.parse(self.listen), self.identity
        address = replace(address, host="127.0.0.1") if address.host.lower() == "localhost" else address
        try:
            if identity is None:
                return replace(address, port=server.add_insecure_port(address.place))
            certificate, key, roots = identity.read()
            credentials = grpc.ssl_server_credentials([(key, certificate)], roots, require_client_auth=bool(roots))
            return replace(address, port=server.add_secure_port(address.place, credentials), tls=True, pin=identity.pin)
        except RuntimeError:
            open_socket(address, "--listen").close()  # gRPC does not say why it cannot bind, so the system is asked.
            raise TunefarmError(f"cannot listen on {address.place}; check the TLS files, or change --listen") from None

    def for_this_host(self, bound: Address) -> Address:
        return replace(bound, host=_EVERYWHERE.get(bound.host, bound.host))

    def for_others(self, bound: Address) -> Address:
        bound = bound if self.identity and self.identity.self_made else replace(bound, pin="")
        if self.advertise:
            return replace(bound, host=(given := Address.parse(self.advertise)).host, port=given.port)
        return replace(bound, host=socket.gethostname()) if bound.host in _EVERYWHERE else bound


def open_socket(address: Address, flag: str) -> socket.socket:
    family = socket.AF_INET6 if "[" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.socket_host, address.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise TunefarmError(f"cannot listen on {address.place} ({cause}); change {flag}") from None
