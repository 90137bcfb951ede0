"""Reads a user's text file however it was saved: gzipped or not, in any usual encoding."""

import codecs
import gzip
import zlib
from pathlib import Path

from tunefarm.core.errors import InputError

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(most_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged or cut-off gzip file; copy it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None
    if len(content) > most_bytes:
        raise InputError(f"{path} holds more than {most_bytes >> 20} MiB; split it")
    try:
        text = content.decode(next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8"))
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as UTF-8 text")
    return text
