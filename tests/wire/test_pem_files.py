import ssl

import pytest

from tunefarm.wire.tls import load_chain, read_pem
from tunefarm_tracker.access.certificates import Identity


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n    "])
def test_a_pem_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    Identity.from_flags(tmp_path, True, None, None, None)
    paths = tmp_path / "tls.crt", tmp_path / "tls.key"
    clean = [path.read_bytes() for path in paths]
    for path in paths:
        path.write_bytes(path.read_text().strip().replace("\n", line_end).encode(encoding))
    certificate, key = (read_pem(path, "a flag") for path in paths)
    assert [certificate, key] == clean
    load_chain(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), certificate, key)
    with pytest.raises(ssl.SSLError):
        load_chain(context, certificate, b"")
