import contextlib
import datetime
import ipaddress
import shutil
import ssl
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import tunefarm
from tests.support.farms import TOKEN, Rig
from tests.support.scraping import fetch
from tunefarm_tracker.access.certificates import Identity
from tunefarm_tracker.access.listening import Listeners


def issue(folder, name, issuer=None):
    """Writes NAME.crt and NAME.key. With no issuer, it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]), datetime.timedelta(days=1)
    signer, signing_key = issuer or (subject, key)
    builder = x509.CertificateBuilder(
        signer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    builder = builder.add_extension(x509.BasicConstraints(issuer is None, None), critical=True)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / f"{name}.crt").write_bytes(builder.sign(signing_key, hashes.SHA256()).public_bytes(pem))
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return subject, key


def tls_rig(folder, certificate=None, key=None, client_ca=None):
    identity = Identity.from_flags(folder, True, certificate, key, client_ca)
    return contextlib.closing(Rig(folder / "farm.db", Listeners(http="127.0.0.1:0", identity=identity)))


def jobs_at(address):
    with tunefarm.connect(address, token=TOKEN) as farm:
        return farm.jobs()


def test_a_certificate_of_its_own_is_kept_and_pinned(tmp_path):
    with tls_rig(tmp_path) as rig:
        assert jobs_at(rig.address) == []
        assert rig.add_agent().joined.wait(60)
        context = ssl.create_default_context(cafile=tmp_path / "tls.crt")
        assert "tunefarm_store_up 1" in fetch(f"{rig.tracker.http}/metrics", TOKEN, context)
        unpinned, pin = rig.address.split("/sha256:")
        for address, error, message in [
            (f"{unpinned}/sha256:{pin[::-1]}", tunefarm.AccessDeniedError, "not the one that the address pins"),
            (unpinned, tunefarm.AccessDeniedError, "cannot trust"),
            (unpinned.removeprefix("tls://"), tunefarm.UnreachableError, "tls:// address"),
            (rig.address[:-1], tunefarm.InputError, "copy the whole"),
        ]:
            with pytest.raises(error, match=message):
                jobs_at(address)
    assert Identity.from_flags(tmp_path, True, None, None, None).pin == pin
    assert (tmp_path / "tls.key").stat().st_mode & 0o777 == 0o600


def test_an_agent_leaves_when_another_certificate_takes_the_pinned_ones_place(tmp_path):
    with tls_rig(tmp_path) as rig:
        (agent := rig.add_agent()).joined.wait(60)
        rig.stop()
        (tmp_path / "tls.crt").unlink()
        rig.listeners = Listeners(rig.listeners.listen, identity=Identity.from_flags(tmp_path, True, None, None, None))
        rig.start()
        assert "not the one that the address pins" in str(agent.ended.exception(60))


def test_tls_to_a_tracker_without_it_says_so(rig):
    with pytest.raises(tunefarm.UnreachableError, match="check that it runs with TLS"):
        jobs_at(f"tls://{rig.address}")


@pytest.mark.parametrize("trusted", ["ca", "self-signed"])
def test_an_authority_that_the_system_trusts_through_a_folder_is_trusted(trusted, tmp_path, monkeypatch):
    issue(tmp_path, "tracker", issue(tmp_path, "ca"))
    files = (tmp_path / "tracker.crt", tmp_path / "tracker.key") if trusted == "ca" else ()
    (folder := tmp_path / "authorities").mkdir()
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    with tls_rig(tmp_path, *files) as rig:
        unpinned = rig.address.partition("/sha256:")[0]
        with pytest.raises(tunefarm.AccessDeniedError, match="cannot trust"):
            jobs_at(unpinned)
        shutil.copy(tmp_path / ("ca.crt" if files else "tls.crt"), folder)
        subprocess.run(["openssl", "rehash", folder], check=True)
        assert jobs_at(unpinned) == []


def test_an_operators_certificate_and_client_certificates(tmp_path, monkeypatch):
    authority, stranger = issue(tmp_path, "ca"), issue(tmp_path, "other-ca")
    for name, issuer in (("tracker", authority), ("host", authority), ("intruder", stranger)):
        issue(tmp_path, name, issuer)
    monkeypatch.setenv("TUNEFARM_TLS_CA", str(tmp_path / "ca.crt"))
    with tls_rig(tmp_path, tmp_path / "tracker.crt", tmp_path / "tracker.key", tmp_path / "ca.crt") as rig:
        assert "sha256" not in rig.tracker.advertised
        for name in ("intruder", "host"):
            with pytest.raises(tunefarm.UnreachableError, match="TUNEFARM_TLS_CERT"):
                jobs_at(rig.tracker.advertised)
            monkeypatch.setenv("TUNEFARM_TLS_CERT", str(tmp_path / f"{name}.crt"))
            monkeypatch.setenv("TUNEFARM_TLS_KEY", str(tmp_path / f"{name}.key"))
        assert jobs_at(rig.tracker.advertised) == []
        monkeypatch.delenv("TUNEFARM_TLS_CA")
        assert jobs_at(rig.address) == []  # As commands on the tracker's own host do.
    with pytest.raises(tunefarm.InputError, match="key values mismatch"):
        Identity.from_flags(tmp_path, False, tmp_path / "tracker.crt", tmp_path / "host.key", None)


def test_a_tracker_takes_files_that_windows_saved(tmp_path):
    issue(tmp_path, "tracker", issue(tmp_path, "ca"))
    files = tmp_path / "tracker.crt", tmp_path / "tracker.key"
    pin = Identity.from_flags(tmp_path, True, *files, None).pin
    for path in files:
        path.write_text(path.read_text(), "utf-16", newline="\r\n")
    with tls_rig(tmp_path, *files) as rig:
        assert rig.listeners.identity.pin == pin and rig.farm.jobs() == []
