"""A client's side of TLS. It trusts the certificate that the address pins, or else TUNEFARM_TLS_CA or the system."""

import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from tunefarm.core.errors import AccessDeniedError, InputError, UnreachableError
from tunefarm.core.keys import digest_bytes
from tunefarm.wire.address import Address
from tunefarm.wire.tokens import credential_text

_TIMEOUT_S = 5.0


class UntrustedError(AccessDeniedError):
    """The tracker's certificate is not one that this host trusts."""


@dataclass(frozen=True)
class Trust:
    roots: bytes | None
    name: str
    """The tracker's certificate must bear this name."""
    key: bytes | None
    certificate: bytes | None


def read_pem(path: Path, named_by: str) -> bytes:
    """Returns the file as OpenSSL and gRPC need it: in ASCII, with plain line ends and no indentation."""
    try:
        with path.open("rb") as file:
            content = file.read(4 << 20)
    except OSError as error:
        raise InputError(f"cannot read {path}, which {named_by} names ({error.strerror}); check the path") from None
    if "-----BEGIN " not in (text := credential_text(content)):
        raise InputError(f"{path}, which {named_by} names, is not a PEM file; convert it with openssl")
    return "".join(f"{line.strip()}\n" for line in text.splitlines()).encode("ascii", "replace")


def load_chain(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """OpenSSL takes these only from a file, so they are put in one that is never on a disk."""
    with os.fdopen(os.memfd_create("chain"), "wb") as file:
        file.write(certificate + key)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")


def establish_trust(address: Address) -> Trust:
    """Makes a TLS handshake first, with no token, since gRPC can neither pin a certificate nor say why TLS failed."""
    paths = {part: os.environ.get(f"TUNEFARM_TLS_{part}") for part in ("CA", "KEY", "CERT")}
    roots, key, own = (read_pem(Path(path), f"TUNEFARM_TLS_{part}") if path else None for part, path in paths.items())
    if bool(key) != bool(own):
        raise InputError("a client certificate needs both TUNEFARM_TLS_CERT and TUNEFARM_TLS_KEY; set the other")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    try:
        if own and key:
            load_chain(context, own, key)
        if not address.pin:
            context.load_verify_locations(cadata=roots.decode()) if roots else context.load_default_certs()
    except ssl.SSLError as error:
        raise InputError(f"cannot use the files in TUNEFARM_TLS_* ({error.reason or error}); check them") from None
    if not address.pin:
        certificate, _ = _handshake(address, context)
        # gRPC reads no folder of authorities, such as SSL_CERT_DIR. The handshake has loaded the one that it needed,
        # which is the certificate itself if that is self-signed.
        system = "".join(map(ssl.DER_cert_to_PEM_cert, [*context.get_ca_certs(binary_form=True), certificate]))
        return Trust(roots or system.encode(), address.host.strip("[]"), key, own)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    certificate, _ = _handshake(address, context)
    if digest_bytes(certificate) != address.pin:
        raise UntrustedError(
            f"the certificate at {address.place} is not the one that the address pins, so nothing was sent; "
            "if the tracker has a new one, copy the address that it prints"
        )
    context.verify_mode = ssl.CERT_REQUIRED  # Only a verified certificate shows its names.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    name = next(iter(_handshake(address, context)[1]), address.host)
    return Trust(ssl.DER_cert_to_PEM_cert(certificate).encode(), name, key, own)


def _handshake(address: Address, context: ssl.SSLContext) -> tuple[bytes, list[str]]:
    """Returns the tracker's certificate, and the names in it."""
    place = f"the tracker at {address.place}"
    try:
        plain = socket.create_connection((address.socket_host, address.port), _TIMEOUT_S)
    except OSError as error:
        reason = "its name does not resolve" if isinstance(error, socket.gaierror) else (error.strerror or "no answer")
        raise UnreachableError(
            f"cannot reach {place} ({reason.lower()}); check the address, and that it is running"
        ) from None
    try:
        with plain, context.wrap_socket(plain, server_hostname=address.host.strip("[]")) as secure:
            names = [pair[1] for pair in (secure.getpeercert() or {}).get("subjectAltName", ())]
            certificate = secure.getpeercert(binary_form=True) or b""
            if not secure.recv(1):  # A tracker speaks first, unless it refuses our certificate.
                raise ConnectionResetError
            return certificate, list(map(str, names))
    except ssl.SSLCertVerificationError as error:
        verb = "check that it is" if os.environ.get("TUNEFARM_TLS_CA") else "name"
        raise UntrustedError(
            f"cannot trust {place} ({error.verify_message.rstrip('.')}); use the address that it prints, "
            f"or {verb} its authority in TUNEFARM_TLS_CA"
        ) from None
    except OSError as error:
        reason = str(getattr(error, "reason", None) or "it hung up").lower().replace("_", " ")
        raise UnreachableError(
            f"TLS with {place} failed ({reason}); check that it runs with TLS, that this is its --listen port, and "
            "that TUNEFARM_TLS_CERT and TUNEFARM_TLS_KEY are set if it wants a client certificate"
        ) from None
