"""Reads a user's text file however it was saved: gzipped or not, in any usual encoding."""

import codecs
import contextlib
import gzip
import json
import os
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tunefarm.core.errors import InputError

Value = TypeVar("Value")

_BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_ANY_FILE_MAY_HOLD = 32 << 20
_MAX_GROWTH = 100
"""Real files unpack to far less than this many times their size."""
STANDARD_INPUT = "standard input"


def read_text(path: Path, max_bytes: int) -> str:
    return _read(path, path, max_bytes)


def read_standard_input(max_bytes: int) -> str:
    return _read(0, STANDARD_INPUT, max_bytes)


def _read(source: Path | int, path: Path | str, max_bytes: int) -> str:
    try:
        with open(source, "rb", closefd=isinstance(source, Path)) as file:
            zipped, size = file.peek(2)[:2] == b"\x1f\x8b", os.fstat(file.fileno()).st_size
            if zipped and size:
                max_bytes = min(max_bytes, max(_ANY_FILE_MAY_HOLD, _MAX_GROWTH * size))
            reader, parts, count = (
                gzip.GzipFile(fileobj=file) if zipped else file,
                [],
                size if size > max_bytes and not zipped else 0,
            )
            while count <= max_bytes and (part := reader.read(1 << 22)):
                parts.append(part)
                count += len(part)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged or cut-off gzip file; copy it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None
    except ValueError:
        raise InputError(f"cannot read {str(path)!r}; check the path") from None
    if count > max_bytes:
        raise InputError(f"{path} holds more than {max_bytes >> 20} MiB; {'unpack or ' if zipped else ''}split it")
    content = b"".join(parts)
    del parts
    try:
        text = content.decode(
            next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8")
        )
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as UTF-8 text")
    return text


def parse_json(path: Path, text: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: it is not valid JSON ({error.msg}); fix it") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is too deeply nested, or has a number that is too long; name another file") from None


def any_case(path: Path) -> Path:
    """Finds a file that was named on a system that ignores letter case, if only one matches."""
    with contextlib.suppress(OSError, ValueError):
        if not path.exists():
            (path,) = [one for one in path.parent.iterdir() if one.name.lower() == path.name.lower()]
    return path


def in_case_of(names: Collection[str], given: Mapping[str, Value]) -> dict[str, Value]:
    """Respells each key that differs from just one of the names, and only in letter case."""
    spelt = {}
    for key, value in given.items():
        alike = [name for name in names if str(name).lower() == str(key).lower()]
        free = len(alike) == 1 and alike[0] not in given and alike[0] not in spelt
        spelt[alike[0] if free else key] = value
    return spelt
