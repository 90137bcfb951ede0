"""Reads a user's text file however it was saved: gzipped or not, in any usual encoding."""

import contextlib
import gzip
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tunefarm.core.errors import InputError

Value = TypeVar("Value")

_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
"""A file with no byte-order mark has the first of these that fits. The last fits any, so nothing is guessed."""
_FENCE = re.compile(r"(\s*+)```[\w+ ]*+(?=[\r\n])")
_JSON_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_JSON_COMMENT_OR_SPACE = re.compile(rf"{_JSON_STRING}|//[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z)|\u00a0")
_JSON_TRAILING_COMMA = re.compile(rf"{_JSON_STRING}|,(?=\s*+[}}\]])")
_ANY_FILE_MAY_HOLD = 32 << 20
_MAX_GROWTH = 100
"""Real files unpack to far less than this many times their size."""
STANDARD_INPUT = "standard input"


def read_text(path: Path, max_bytes: int) -> str:
    return _read(path, path, max_bytes)


def read_standard_input(max_bytes: int) -> str:
    return _read(0, STANDARD_INPUT, max_bytes)


def _read(source: Path | int, path: Path | str, max_bytes: int) -> str:
    from bs4 import UnicodeDammit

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
    text = (content and UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup) or ""
    # Files that were joined may each have brought a byte-order mark, and Windows' `copy` ends them with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path} is not a text file (line {line} has a NUL); save it as UTF-8 text")
    if (fence := _FENCE.match(text)) and text.rstrip().endswith("```"):  # It was copied from Markdown.
        return fence[1] + text.rstrip()[fence.end() : -3]
    return text


def parse_json(path: Path, text: str) -> Any:
    """Parses JSON that may have been edited by hand. Only a file that needs it pays for `strict_json`."""
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if not text.startswith(("/", ",", "}", "]", "\u00a0"), error.pos):
                raise
        return json.loads(strict_json(text))
    except json.JSONDecodeError as error:
        if not text.strip():
            raise InputError(f"{path} is empty; save or copy it again") from None
        raise InputError(f"{path}, line {error.lineno}: it is not valid JSON ({error.msg}); fix it") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is too deeply nested, or has a number that is too long; name another file") from None


def strict_json(text: str) -> str:
    """Drops comments, trailing commas and no-break spaces. Every line keeps its number."""
    for pattern in (_JSON_COMMENT_OR_SPACE, _JSON_TRAILING_COMMA):
        text = pattern.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    return text


def plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def tidied(text: str) -> str:
    """Gives a name or a word one spelling: composed accents, ordinary spaces, and none at its ends."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def any_case(path: Path) -> Path:
    """Finds a file that was named on a system that ignores letter case and has backslashes, if only one matches."""
    with contextlib.suppress(OSError, ValueError):
        if not path.exists():
            found = Path()
            for part in Path(str(path).replace("\\", "/")).parts:
                if (found / part).exists():
                    found /= part
                else:
                    (found,) = [one for one in found.iterdir() if one.name.lower() == part.lower()]
            return found
    return path


def in_case_of(names: Collection[str], given: Mapping[str, Value]) -> dict[str, Value]:
    """Respells each key that differs from just one of the names, and only in letter case."""
    spelt = {}
    for key, value in given.items():
        alike = [name for name in names if str(name).lower() == str(key).lower()]
        free = len(alike) == 1 and alike[0] not in given and alike[0] not in spelt
        spelt[alike[0] if free else key] = value
    return spelt
