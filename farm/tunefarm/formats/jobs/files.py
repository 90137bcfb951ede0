"""Reads a job file, in TOML or as T1."""

import contextlib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from tunefarm.core.custom.fields import FieldError
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import InputError
from tunefarm.formats.jobs.building import build_job
from tunefarm.formats.jobs.t1 import describe_t1
from tunefarm.formats.text import parse_json, plain_line_ends, read_text

_MAX_BYTES = 4 << 20
_LOOKALIKES = str.maketrans("\u00a0\u202f\u3000\u2018\u2019\u201c\u201d\u201e\u2212", '   \'\'"""-')
_DEEP_KEY = re.compile(r"""^[ \t\[]*(?:[\w"' -]++\.){32}""", re.MULTILINE)  # TOML takes quadratic time over one.


def read_job(
    path: str | os.PathLike[str], sizes: Mapping[str, int] | None = None, *, threads: int | None = None
) -> CustomKernel:
    """Reads a job file. `sizes` replace those in the file."""
    path, sizes = Path(path), sizes or {}
    text = read_text(path, _MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty; describe the kernel in it, as docs/own-kernels.md shows")
    is_t1 = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    document = parse_json(path, text) if is_t1 else _parse_toml(path, text)
    try:
        if is_t1:
            if isinstance(document, dict) and {"cache", "results"} & document.keys():
                raise InputError("it holds results, and is no job; `tunefarm import` takes it")
            document, sizes = describe_t1(document, path.parent, sizes), {}
        typed = path.name if "*" in str(path) else str(path)  # It is shown in commands, and in C comments.
        return build_job(document, path.parent, sizes, file=typed, threads=threads, launch_macros=is_t1)
    except InputError as error:
        raise InputError(f"{path}{_line_of(error, text)}: {error}") from None


def _parse_toml(path: Path, text: str) -> object:
    """A file that is not TOML as it stands may be, with the spaces and quotes that a web page or an editor replaced."""
    text = plain_line_ends(text)
    try:
        if not _DEEP_KEY.search(retyped := text.translate(_LOOKALIKES)):
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads(text)
            return tomllib.loads(retyped)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {str(error)[:200]}") from None
    except RecursionError:
        pass
    raise InputError(f"{path} is too deeply nested; it is no job file")


def _line_of(error: InputError, text: str) -> str:
    """Parsers keep no positions, so a line is named only if the word at fault is on no other."""
    word = re.escape(error.word) if isinstance(error, FieldError) else ""
    if not word:
        return ""
    lines = [re.sub(r"\s#.*|^#.*", "", line) for line in text.splitlines()]
    for pattern in (rf"""(^|[\s{{,"'\[]){word}["']?\s*[=:\]]""", rf"""["']{word}["']"""):
        if len(found := [number for number, line in enumerate(lines, 1) if re.search(pattern, line)]) == 1:
            return f", line {found[0]}"
    return ""
