"""Finds the preprocessor's directives in a user's source. Those inside comments and strings are passed over."""

import re
from collections.abc import Callable
from typing import NamedTuple

_COMMENT = r"//[^\n]*|/\*.*?(?:\*/|\Z)"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_INCLUDE = r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)[">]'
_INCLUDES = re.compile(f"{_COMMENT}|{_STRING}|{_INCLUDE}", re.DOTALL | re.MULTILINE)
_COMMENTS = re.compile(f"{_COMMENT}|({_STRING})", re.DOTALL)
_DIRECTIVE = re.compile(r'^[ \t]*#[ \t]*(if\w*|el\w+|endif|define|undef|include)[ \t]*["<]?([\w./]*).*', re.MULTILINE)
_LONE_INCLUDE = re.compile(rf"{_INCLUDE}\s*(//.*|/\*.*\*/\s*)?")


class Directive(NamedTuple):
    kind: str
    name: str
    """This is the macro or the header that it begins with."""
    line: str

    @property
    def nesting(self) -> int:
        return self.kind.startswith("if") - (self.kind == "endif")


def directives(text: str) -> list[Directive]:
    """Returns the conditionals, definitions and includes, each on one line."""
    code = _COMMENTS.sub(lambda found: found[1] or " ", text.replace("\\\n", ""))
    return [Directive(found[1], found[2], found[0].strip()) for found in _DIRECTIVE.finditer(code)]


def always_defined(text: str) -> list[str]:
    """The macros that a source defines outside any #if, and has not undefined first."""
    depth, names, undefined = 0, [], set()
    for one in directives(text):
        depth += one.nesting
        if one.kind == "undef":
            undefined.add(one.name)
        elif one.kind == "define" and not depth and one.name not in undefined:
            names.append(one.name)
    return names


def is_lone_include(line: str) -> bool:
    """Whether the line holds an include, and at most a whole comment beside it."""
    return bool(_LONE_INCLUDE.fullmatch(line))


def replace_includes(text: str, replace: Callable[[str, bool, int], str | None]) -> str:
    """`replace` gets a header's name, whether it is in quotes, and the include's offset. It returns None to keep it."""

    def replacement(found: re.Match[str]) -> str:
        new = replace(found[2], found[1] == '"', found.start()) if found[2] else None
        return found[0] if new is None else new

    return _INCLUDES.sub(replacement, text)
