"""Reads a kernel's source with its local headers inside it, so that it is one text wherever it goes."""

import re
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.custom.spec import MAX_SOURCE
from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_bytes
from tunefarm.formats.text import any_case, read_text

# Comments and strings are matched too, so that an include inside one is passed over.
_PARTS = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"|^[ \t]*\#[ \t]*include[ \t]*(["<])([^">\n]+)[">]""",
    re.DOTALL | re.MULTILINE,
)
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once[ \t]*$", re.MULTILINE)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(if\w*|endif|define|undef)\b[ \t]*(\w*)", re.MULTILINE)
_MAX_HEADERS = 1000
_MAX_DEPTH = 50


def read_source(path: Path) -> str:
    return read_text(path, MAX_SOURCE)


def with_headers(text: str, name: str, folder: Path, searched: Sequence[Path]) -> str:
    """Inlines local headers, and leaves the others to the compiler. `name` names the text in diagnostics."""
    count, size = 0, len(text)

    def expand(text: str, name: str, folder: Path, within: tuple[Path, ...]) -> str:
        def replace(found: re.Match[str]) -> str:
            nonlocal count, size
            if not found[2]:
                return found[0]
            folders = [folder, *searched] if found[1] == '"' else searched
            path = next((own.resolve() for one in folders if (own := any_case(one / found[2])).is_file()), None)
            if path is None or path in within:
                return "" if path else found[0]
            header, guard = _plain_lines(read_source(path)), ""
            count, size = count + 1, size + len(header)
            if count > _MAX_HEADERS or size > MAX_SOURCE or len(within) > _MAX_DEPTH:
                raise InputError(
                    f"with its headers the source passes {MAX_SOURCE >> 20} MiB or {_MAX_HEADERS} includes"
                )
            body = expand(_ONCE.sub("", header), found[2], path.parent, (*within, path))
            body = f'#line 1 "{found[2]}"\n{body}\n'
            if _ONCE.search(header):
                guard = f"tunefarm_once_{digest_bytes(header.encode())[:12]}"
                body = f"#ifndef {guard}\n#define {guard}\n{body}#endif\n"
            return f'{body}#line {text.count(chr(10), 0, found.start()) + 1} "{name}"\n'

        return _PARTS.sub(replace, text)

    return expand(_plain_lines(text), name, folder, ())


def always_defined(text: str) -> list[str]:
    """The macros that a source defines outside any #if, and has not undefined first."""
    code = _PARTS.sub(lambda found: found[0] if found[2] else " ", text)
    depth, names, undefined = 0, [], set()
    for kind, name in _DIRECTIVE.findall(code):
        depth += kind.startswith("if") - (kind == "endif")
        if kind == "undef":
            undefined.add(name)
        elif kind == "define" and not depth and name not in undefined:
            names.append(name)
    return names


def _plain_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
