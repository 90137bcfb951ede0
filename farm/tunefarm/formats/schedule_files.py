"""The file that `cache export` writes and `cache import` reads: one tuned schedule on each line."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.formats.text import parse_json, read_standard_input, read_text, strict_json

_MAX_BYTES = 256 << 20
_MAX_LINE = 13 << 20
_TRAILING_COMMA = re.compile(r",\s*+([}\]]|$)")


def read_schedule_lines(path: Path) -> dict[int, str]:
    """Returns the lines that hold a schedule, by their numbers."""
    text = read_standard_input(_MAX_BYTES) if str(path) == "-" else read_text(path, _MAX_BYTES)
    stripped = map(str.strip, text.splitlines())
    lines = {number: line for number, line in enumerate(stripped, 1) if line and not line.startswith(("#", "//"))}
    if (first := next(iter(lines.values()), "")).startswith("[") or first == "{":
        lines = _in_one_document(path, text)
    lines |= {
        number: strict_json(line.removesuffix(",")) for number, line in lines.items() if _TRAILING_COMMA.search(line)
    }
    if long := next((number for number, line in lines.items() if len(line) > _MAX_LINE), None):
        raise InputError(f"{path}, line {long}: it is longer than {_MAX_LINE >> 20} MiB; mend or delete it")
    return lines


def _in_one_document(path: Path, text: str) -> dict[int, str]:
    """Reads the array of `cache export --json`, or objects that jq indented. Each is numbered as a line would be."""
    joined = re.sub(r"(?m)^\}(?=\s*+\{)", "},", text)
    entries = parse_json(path, f"[{joined}\n]")
    entries = [one for entry in entries for one in (entry if isinstance(entry, list) else [entry])]
    return dict(enumerate(map(json.dumps, entries), 1))


def write_schedule_lines(path: Path, lines: Iterable[str]) -> None:
    """Leaves an earlier file whole if it fails. A link is followed, and a pipe or a device is written to."""
    text = "".join(f"{line}\n" for line in lines)
    try:
        if path.exists() and not path.is_file():
            path.write_text(text)
            return
        (real := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(f".{real.name}.{os.getpid()}.part")
        try:
            draft.write_text(text)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); name another file") from None
