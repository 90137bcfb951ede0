"""Finds and makes the token that every call carries."""

import contextlib
import json
import os
import re
import secrets
import shlex
import tempfile
from pathlib import Path

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.home import state_folder

_MAX_BYTES = 1024


def given_token(token_file: Path | None = None) -> str | None:
    """Returns the token that the user named, by file or in the environment."""
    if token_file is not None:
        return read_token(token_file)
    text = os.environ.get("TUNEFARM_TOKEN", "")
    return checked_token(text, "TUNEFARM_TOKEN") if text.strip() else None


def stored_token() -> str | None:
    path = state_folder() / "token"
    return read_token(path) if path.exists() else None


def ensure_token(folder: Path) -> str:
    """Returns the state folder's token, which is made on first use and which only its owner can read."""
    path = folder / "token"
    if not path.exists():
        write_private(path, f"{new_token()}\n".encode(), replace=False)
    return read_token(path)


def new_token() -> str:
    return secrets.token_hex(24)


def join_line(address: str, token: str) -> str:
    return f"TUNEFARM_TOKEN={token} tunefarm agent --tracker {shlex.quote(address)}"


def write_private(path: Path, content: bytes, replace: bool = True) -> None:
    """Writes a file atomically, so that only its owner can read it."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
            with open(
                draft := Path(folder, "draft"), "xb", opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileExistsError):
                (os.replace if replace else os.link)(draft, path)
    except OSError as error:
        raise TunefarmError(f"cannot write {path} ({error.strerror}); check its folder and its disk") from None


def read_token(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the token file {path} ({error.strerror}); check its path and mode") from None
    return checked_token("" if len(content) > _MAX_BYTES else credential_text(content), str(path))


def credential_text(content: bytes) -> str:
    """Decodes a token or a PEM file. Both are ASCII, so only the Unicode encodings differ, as they do for JSON."""
    return content.decode(json.detect_encoding(content), "replace").replace("\ufeff", "")  # A chain's files are joined.


def checked_token(text: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise InputError(f"{source} does not hold a token; copy the one word in the tracker's token file")
    return text.strip()
