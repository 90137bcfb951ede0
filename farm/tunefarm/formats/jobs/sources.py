"""Reads a kernel's source with its local headers inside it, so that it is one text wherever it goes."""

import re
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.custom.directives import replace_includes
from tunefarm.core.custom.spec import MAX_SOURCE
from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_bytes
from tunefarm.formats.text import any_case, plain_line_ends, read_text

_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once[ \t]*$", re.MULTILINE)
_MAX_HEADERS = 1000
_MAX_DEPTH = 50


def read_source(path: Path) -> str:
    return read_text(path, MAX_SOURCE)


def with_headers(text: str, name: str, folder: Path, searched: Sequence[Path]) -> str:
    """Inlines local headers, and leaves the others to the compiler. `name` names the text in diagnostics."""
    count, size = 0, len(text)

    def expand(text: str, name: str, folder: Path, within: tuple[Path, ...]) -> str:
        def replace(included: str, quoted: bool, offset: int) -> str | None:
            nonlocal count, size
            folders = [folder, *searched] if quoted else searched
            path = next((own.resolve() for one in folders if (own := any_case(one / included)).is_file()), None)
            if path is None or path in within:
                return "" if path else None
            header, guard = plain_line_ends(read_source(path)), ""
            count, size = count + 1, size + len(header)
            if count > _MAX_HEADERS or size > MAX_SOURCE or len(within) > _MAX_DEPTH:
                raise InputError(
                    f"with its headers the source passes {MAX_SOURCE >> 20} MiB or {_MAX_HEADERS} includes"
                )
            body = expand(_ONCE.sub("", header), included, path.parent, (*within, path))
            body = f'#line 1 "{included}"\n{body}\n'
            if _ONCE.search(header):
                guard = f"tunefarm_once_{digest_bytes(header.encode())[:12]}"
                body = f"#ifndef {guard}\n#define {guard}\n{body}#endif\n"
            return f'{body}#line {text.count(chr(10), 0, offset) + 1} "{name}"\n'

        return replace_includes(text, replace)

    return expand(plain_line_ends(text), name, folder, ())
