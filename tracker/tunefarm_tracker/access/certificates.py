"""The tracker's TLS certificate: the operator's, or one that it makes and that clients pin."""

import datetime
import ipaddress
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_bytes
from tunefarm.wire.tls import load_chain, read_pem
from tunefarm.wire.tokens import write_private

_NAME = "tunefarm-tracker"
_YEARS = 20


@dataclass(frozen=True)
class Identity:
    certificate: Path
    key: Path
    client_ca: Path | None
    pin: str
    self_made: bool
    """Other hosts pin only such a certificate. An operator's is vouched for by its authority, and may be renewed."""

    @classmethod
    def from_flags(
        cls, folder: Path, own: bool, certificate: Path | None, key: Path | None, client_ca: Path | None
    ) -> Self | None:
        if bool(certificate) != bool(key):
            raise InputError("--tls-cert and --tls-key go together; give both, or --tls to have them made")
        if not (own or certificate or client_ca):
            return None
        self_made = not certificate
        if not (certificate and key):
            certificate, key = _own_certificate(folder)
        cls(certificate, key, client_ca, "", self_made).context()
        chain = read_pem(certificate, "--tls-cert").decode()
        first = re.findall("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", chain, re.S)[0]
        return cls(certificate, key, client_ca, digest_bytes(ssl.PEM_cert_to_DER_cert(first)), self_made)

    def read(self) -> tuple[bytes, bytes, bytes | None]:
        """Returns the certificate, the key and the clients' authority."""
        roots = read_pem(self.client_ca, "--tls-client-ca") if self.client_ca else None
        return read_pem(self.certificate, "--tls-cert"), read_pem(self.key, "--tls-key"), roots

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate, key, roots = self.read()
        try:
            load_chain(context, certificate, key)
            if roots:
                context.load_verify_locations(cadata=roots.decode())
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            cause = str(error.reason or "a damaged or encrypted file").lower().replace("_", " ")
            raise InputError(f"cannot use {self.certificate} with {self.key} ({cause}); check the TLS files") from None
        return context


def _own_certificate(folder: Path) -> tuple[Path, Path]:
    paths = folder / "tls.crt", folder / "tls.key"
    if paths[0].exists():
        return paths
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _NAME)])
    names = [x509.DNSName(_NAME), x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    # It starts a day early, for hosts whose clocks are behind.
    dates = now - datetime.timedelta(days=1), now + datetime.timedelta(days=365 * _YEARS)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *dates)
    certificate = builder.add_extension(x509.SubjectAlternativeName(names), critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    write_private(paths[1], key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    write_private(paths[0], certificate.public_bytes(pem))
    paths[0].chmod(0o644)
    return paths
