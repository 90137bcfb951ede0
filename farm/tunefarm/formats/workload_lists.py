"""Splits a list of workloads into each line's words, whether an editor or a spreadsheet saved it.

Spaces, tabs, commas and semicolons all part words. The values that hold commas of their own are joined up again.
"""

import re
from collections.abc import Iterator

from tunefarm.core.errors import InputError
from tunefarm.core.operators.catalogue import EINSUM, OPERATORS
from tunefarm.core.target import RECORDING

MAX_BYTES = 16 << 20
MAX_LINES = 100_000
_MAX_LINE_LENGTH = 4096
_COMMANDS = ("tune", "submit", "query", "export", "explain")
_LOOKALIKES = str.maketrans(
    dict.fromkeys("\ufeff\u200b\u2060\u200e\u200f\x1a")
    | dict.fromkeys("\u2018\u2019\u201a", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2010\u2011\u2212", "-")
    | dict.fromkeys("\u2013\u2014", "--")
    | {"\u2192": "->"}
)
_PIECE = re.compile(
    r"""(?P<gap>[\s,;]*+)
    (?: (?P<comment>\#.*)
      | "(?P<cell>(?:[^"]|"")*+)"
      | '(?P<quoted>[^']*+)'(?![^\s,;\#])
      | (?P<word>--[\w-]+=|(?:[^\s,;"\#]|(?<=[0-9]),(?=[0-9]))++)
      | (?P<unclosed>")
      | $ )""",
    re.VERBOSE,
)
_FILE = re.compile(r"""(?!\W*tunefarm\s|['"#])[^"]*\.(onnx|toml|json)""", re.IGNORECASE)
_EQUATION = re.compile(r"[a-z\s]*[,;][a-z\s]*->[a-z\s]*", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(
    r"#(NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!|N/A|ERROR!|¿NOMBRE\?|NOM ?\?)(?![^\s,;\"])", re.IGNORECASE
)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,.'])[0-9]{3}(\1[0-9]{3})*")
_WHOLE_DECIMAL = re.compile(r"([0-9]+)[.,]0+")
_FLOAT_FLAGS = ("--eps", "--scale", "--seconds", "--run-timeout")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Joins a line that ends in a backslash to the next, as a shell does."""
    parts: list[str] = []
    for number, match in enumerate(re.finditer(r"([^\r\n]*)(?:\r{0,2}\n|\r|\Z)", text), 1):
        line = match[1].rstrip()
        if line.endswith("\\") and "#" not in line:
            parts.append(line[:-1])
        elif line or parts:
            if not (number == 1 and re.fullmatch('"?sep=.?"?', line, re.IGNORECASE)):  # It is for Excel.
                yield number - len(parts), " ".join([*parts, line])
            parts = []


def words_of(line: str) -> list[str]:
    """Returns the words as a shell would pass them to the command. A row that holds no workload has none."""
    if len(line := line.translate(_LOOKALIKES).strip(" \t,;")) > _MAX_LINE_LENGTH and not line.startswith("#"):
        raise InputError(f"it has more than {_MAX_LINE_LENGTH:,} characters; write one workload a line")
    words: list[str] = []
    _split(line, words)
    for leading in (("$",), ("tunefarm",), _COMMANDS):
        if len(words) > 1 and words[0].lower() in leading:
            del words[0]
    if words and words[0].lower() == RECORDING:
        return [word.lower() if word.startswith("--") else word for word in words]
    words = _joined(words)
    return _with_equation(words) if words and words[0].lower() == EINSUM.name else words


def _split(text: str, words: list[str], in_cell: bool = False) -> bool:
    """Adds the text's words, and says whether a comment ended them."""
    for piece in _PIECE.finditer(text):
        if piece["unclosed"]:
            raise InputError('a quote (") is not closed; close it on the same line')
        if comment := piece["comment"]:
            if error := _SPREADSHEET_ERROR.match(comment):
                raise InputError(f"a spreadsheet wrote {error[0]} in place of a cell; format the cell as text")
            return True
        if word := piece["word"]:
            word = word.strip("'")  # A spreadsheet may take one off the start of a cell, or put one there.
            if "," in word and _GROUPED.fullmatch(word) and not (in_cell or set(piece["gap"]) & set(",;\t")):
                raise InputError(f"{word} may be one number or several; leave out the commas, or put spaces for them")
            words += filter(None, word.split(",") if "," in piece["gap"] else [re.sub("^(--.*)=$", r"\1", word)])
        elif inner := (piece["quoted"] or (piece["cell"] or "").replace('""', '"')).strip():
            is_name = RECORDING in map(str.lower, words[:4]) and not inner.startswith(("--", "#"))
            if is_name or _FILE.fullmatch(inner) or (_EQUATION.fullmatch(inner) and words):
                words.append(inner)
            elif _split(inner, words, in_cell=True):
                return True
    return False


def _joined(pieces: list[str]) -> list[str]:
    words: list[str] = []
    for piece in pieces:
        flag, value = ["", "", *words][-2:]
        if re.match("--+[a-z]", piece, re.IGNORECASE):
            words.append(f"--{piece.lstrip('-').lower()}")
        elif flag == "--epilogue" and piece[0].isalpha() and piece.lower() not in OPERATORS:
            words[-1] += f",{_with_decimal_point(piece)}"
        elif flag == "--dim" and piece[0].isdigit() and not _FILE.fullmatch(piece):
            words[-1] += f",{piece}"
        elif value in (*_FLOAT_FLAGS, "--epilogue"):
            words.append(_with_decimal_point(piece))
        else:
            words.append(piece if value == "--dim" else _with_plain_digits(piece))
    return words


def _with_decimal_point(word: str) -> str:
    return word if _GROUPED.fullmatch(word.rpartition("=")[2]) else word.replace(",", ".")


def _with_plain_digits(word: str) -> str:
    """Reads 4,096 and 64.0 as the whole numbers that they are. 32.000 could be either, and is left to be refused."""
    grouped, whole = _GROUPED.fullmatch(word), _WHOLE_DECIMAL.fullmatch(word)
    if grouped and not whole:
        return word.replace(grouped[1], "")
    return whole[1] if whole and not grouped else word


def _with_equation(words: list[str]) -> list[str]:
    end = next((place for place, word in enumerate(words) if "=" in word or word.startswith("--")), len(words))
    if end == 1:
        return words
    first, *others = words[1:end]
    equation = re.sub(r"\s", "", f"{first},{''.join(others)}" if others else first).replace(";", ",")
    rest = words[end:]
    names = {word[0] for word in rest if word[1:2] == "="}
    # Letters of either case are different indices, unless the sizes show that they are not meant to be.
    if set(filter(str.isalpha, equation)) != names and len({name.lower() for name in names}) == len(names):
        equation, rest = equation.lower(), [word.lower() if word[1:2] == "=" else word for word in rest]
    return [words[0], equation, *rest]
