"""Checks of the connection to a tracker, a step at a time. The first that fails is the one to fix."""

import contextlib
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from tunefarm.cli.checks.results import Check, attempt
from tunefarm.core.errors import AccessDeniedError, TunefarmError
from tunefarm.wire.address import Address
from tunefarm.wire.channel import Channel, StandbyError
from tunefarm.wire.tls import establish_trust
from tunefarm.wire.tokens import given_token, stored_token
from tunefarm.wire.versions import PROTOCOL
from tunefarm_api.v1 import admin_pb2
from tunefarm_api.v1.admin_pb2_grpc import AdminStub

_TIMEOUT_S = 5.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def check_tracker(text: str, token_file: Path | None, sms: set[int]) -> Iterator[Check]:
    """Checks each step to the tracker, and adds the architectures of the fleet's GPUs to `sms`."""
    if "," not in text:
        yield from _check_link("tracker", _Link(text, token_file, sms))
        return
    links = {part.strip(): _Link(part, token_file, sms) for part in text.split(",") if part.strip()}
    for number, link in enumerate(links.values(), 1):
        yield from _check_link(f"tracker {number}", link, among_several=True)
    if all(link.stands_by for link in links.values()):
        yield Check("tracker", "failed", "none of these serves; name the one that holds the store too")


def _check_link(title: str, link: "_Link", among_several: bool = False) -> Iterator[Check]:
    steps, broken = {"name": link.name, "connection": link.connection, "TLS": link.tls, "token": link.token}, False
    for name, step in {**steps, "version": link.version, "store": link.store}.items():
        check = (
            Check(f"{title} {name}", "skipped", "an earlier step failed")
            if broken
            else attempt(f"{title} {name}", step)
        )
        if link.stands_by and among_several:
            yield Check(f"{title} role", "ok", "it stands by")
            return
        broken |= check.status == "failed"
        yield check
    if not broken:
        yield attempt(f"{title} fleet", link.fleet, failure="warning")


class _Link:
    def __init__(self, text: str, token_file: Path | None, sms: set[int]) -> None:
        self._text, self._token_file, self._sms = text, token_file, sms
        self._refusal: TunefarmError | None = None
        self.stands_by = False

    def name(self) -> str:
        address = self._address = Address.parse(self._text)
        try:
            found = socket.getaddrinfo(address.socket_host, address.port)[0][4][0]
        except (OSError, UnicodeError):
            raise TunefarmError(f"{address.host} does not resolve; check its spelling, or use its IP address") from None
        return "it is an IP address" if found == address.socket_host else f"{address.host} is {found}"

    def connection(self) -> str:
        try:
            self._connect().close()
        except OSError as error:
            raise TunefarmError(
                f"cannot connect to {self._address.place} ({(error.strerror or 'no answer').lower()}); check that the "
                "tracker runs, that its --listen is not loopback alone, and that no firewall is between"
            ) from None
        return f"{self._address.place} accepts it"

    def tls(self) -> str:
        if self._address.tls:
            establish_trust(self._address)
            return "its certificate is the pinned one" if self._address.pin else "its certificate is trusted"
        with contextlib.suppress(OSError), self._connect() as connection:
            connection.sendall(_HTTP2_GREETING)
            if connection.recv(9)[3:4] == b"\x04":
                return "it is not used"
        raise TunefarmError(
            f"{self._address.place} does not speak plain gRPC; use the address that the tracker prints, "
            "which may start with tls://"
        )

    def token(self) -> str:
        """A tracker looks at the token first, and so any other refusal is for the version."""
        with contextlib.closing(Channel(self._text, given_token(self._token_file) or stored_token())) as channel:
            try:
                self._status = channel.call(AdminStub, "GetStatus", admin_pb2.GetStatusRequest())
            except (AccessDeniedError, StandbyError) as error:
                self.stands_by = isinstance(error, StandbyError)
                raise
            except TunefarmError as error:
                self._refusal = error
                return "it was not refused"
        self._sms.update(int(sm) for name in self._status.targets for sm in re.findall(r"-sm(\d+)-", name))
        limit = "" if self._status.role in ("agent", "admin") else ", which cannot register a host"
        return f"it is named {self._status.name}, with the role {self._status.role}{limit}"

    def version(self) -> str:
        if self._refusal:
            raise self._refusal
        return f"the tracker is tunefarm {self._status.release}, and takes this host's protocol {PROTOCOL}"

    def store(self) -> str:
        if self._status.trouble:
            raise TunefarmError(self._status.trouble)
        return "its last write succeeded"

    def fleet(self) -> str:
        if not (count := self._status.devices_online):
            raise TunefarmError("no device is online, so jobs wait; run `tunefarm agent` with an agent's token")
        return f"{count} device{'s are' if count > 1 else ' is'} online"

    def _connect(self) -> socket.socket:
        return socket.create_connection((self._address.socket_host, self._address.port), _TIMEOUT_S)
