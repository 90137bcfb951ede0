"""A tracker's address: HOST:PORT, or with TLS tls://HOST:PORT, which may end in /sha256:PIN to name its certificate."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self

from tunefarm.core.errors import InputError

_FORM = re.compile(r"(tls://)?(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})(?:/|/sha256:([0-9A-Fa-f]{64}))?")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool = False
    pin: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _FORM.fullmatch(str(text).strip())
        if not found or int(found[3]) > 65535 or (found[4] and not found[1]):
            advice = "write it as HOST:PORT, as in 127.0.0.1:7470"
            if "tls" in str(text) or "sha256" in str(text):
                advice = "copy the whole of it, from tls:// to the pin's 64th digit"
            raise InputError(f"cannot read the address {text!r}; {advice}")
        return cls(found[2], int(found[3]), bool(found[1]), (found[4] or "").lower())

    @classmethod
    def parse_all(cls, text: str) -> list[Self]:
        """Reads the addresses of a tracker and its standbys, which have commas between them."""
        parts = [part for part in str(text).split(",") if part.strip()]
        return list(dict.fromkeys(map(cls.parse, parts or [text])))

    @property
    def socket_host(self) -> str:
        """The host to give a socket. "localhost" becomes an IP address, since resolving it may ask a DNS server."""
        return "127.0.0.1" if self.host.lower() == "localhost" else self.host.strip("[]")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.socket_host).is_loopback
        except ValueError:
            return False

    @property
    def place(self) -> str:
        return f"{self.host}:{self.port}"

    def __str__(self) -> str:
        scheme, pin = "tls://" if self.tls else "", f"/sha256:{self.pin}" if self.pin else ""
        return f"{scheme}{self.place}{pin}"
