import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tunefarm import InputError
from tunefarm.wire.tokens import ensure_token, read_token


def test_racing_first_starts_agree_on_one_private_token(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(ensure_token, [tmp_path] * 8))) == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600]


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_file_reads_the_same_however_an_editor_saved_it(tmp_path, encoding):
    (tmp_path / "token").write_bytes(" abc123 \r\n\r\n".encode(encoding))
    assert read_token(tmp_path / "token") == "abc123"


@pytest.mark.parametrize("content", [b"", b"two words", b"\x00\x01", b"x" * 5000])
def test_what_is_no_token_is_refused(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(InputError, match="does not hold a token"):
        read_token(tmp_path / "token")
