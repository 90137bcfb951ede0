"""Reads CSV as people and spreadsheets save it: any usual separator, lines above the header, decimal commas."""

import csv
import difflib
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.formats.text import tidied

_MAX_COLUMNS = 256
_HEADER_WITHIN = 50
_PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_FULL_WIDTH = {code + 0xFEE0: code for code in b"0123456789+-.,"}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9][0-9]{{0,2}}([{mark} '\u00a0\u202f][0-9]{{3}})+([.,][0-9]*)?") for mark in ",."
}


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    above: Sequence[str]
    """These are the lines above the header."""
    headings: Sequence[str]
    lines: Sequence[int]
    rows: Sequence[Sequence[str]]

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {cause}")

    def column(self, position: int) -> list[str]:
        return [row[position] for row in self.rows]

    def numbers(self, position: int, mark: str = "", often_whole: bool = False) -> tuple[dict[str, float], str]:
        """Maps each of the column's numeric cells to its value, and returns the decimal mark if they show one.

        All are read with one mark. `mark` is the file's, which settles what 1,024 means. Without it, 1.024 is a
        fraction, unless the column is `often_whole` or has whole numbers, and the file may group digits with a point.
        """
        cells = set(self.column(position))
        read = {one: {cell: value for cell in cells if (value := _number(cell, one)) is not None} for one in ".,"}
        point, comma = read.values()
        if len(point) != len(comma):
            return (point, ".") if len(point) > len(comma) or mark == "." else (comma, ",")
        if mark:
            return read[mark], mark
        ambiguous = [cell for cell in point if "," in cell and point[cell] != comma.get(cell)]
        if ambiguous and self.separator != ";":
            cause = f"{min(ambiguous)!r} may have a decimal comma or a thousands comma; write it with a decimal point"
            raise self.error(self.column(position).index(min(ambiguous)), cause)
        dotted = [cell for cell in point if "." in cell and point[cell] != comma.get(cell)]
        has_whole = any(map(str.isdecimal, point))
        # No program writes the fraction 1.250 beside 980: it would pad both with zeros, or neither.
        padded = has_whole and self.separator != "," and any(cell.endswith("0") for cell in dotted)
        if dotted and not ambiguous and (padded or (self.separator == ";" and (has_whole or often_whole))):
            cause = f"{min(dotted)!r} may have a decimal point or a thousands point"
            remedy = "write numbers without grouping, or separate the cells with commas"
            raise self.error(self.column(position).index(min(dotted)), f"{cause}; {remedy}")
        return comma if ambiguous else point, ""


def key(heading: str) -> str:
    """Normalises a heading's letter case and punctuation: `Time (ms)` becomes `time_ms`."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).lower()))


def read_table(path: Path, text: str, needed: Mapping[str, Callable[[str], bool]]) -> Table:
    """Reads the rows under the first line with the needed headings.

    Each has a description, which starts with its usual name, and a test of names.
    """
    start = text[: 1 << 16].splitlines()
    for separator in ",;\t|":
        records = _records(path, text, separator)
        try:
            above = itertools.islice(records, _HEADER_WITHIN)
            line, headings = next((one for one in above if not _lacking(needed, one[1])), (0, []))
        except InputError:
            continue
        if headings:
            return _table(path, separator, start[: line - 1], headings, records)
    cells = [re.split("[,;\t|]", line_text) for line_text in start[:_HEADER_WITHIN]]
    commented = [one for one, own in zip(start, cells, strict=False) if one[:2] == "# " and not _lacking(needed, own)]
    if commented:  # numpy's `savetxt` writes its header so.
        return read_table(path, text.replace(commented[-1], commented[-1].lstrip("# ")), needed)
    for number, own in enumerate(cells, 1):
        if len(lacking := _lacking(needed, own)) == 1 and (
            near := difflib.get_close_matches(min(lacking).split()[0], set(map(key, own)), 1, 0.6)
        ):
            raise InputError(f"{path}, line {number}: it has a column {near[0]}; did you mean {min(lacking)}?")
    raise InputError(f"{path} has no header line with the columns {' and '.join(needed)}; add one")


def _lacking(needed: Mapping[str, Callable[[str], bool]], cells: Sequence[str]) -> list[str]:
    return [name for name, fits in needed.items() if not any(map(fits, cells))]


def _records(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            if any(cells := list(map(_cell, record))) and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}; check its quotes") from None


def _cell(text: str) -> str:
    return text.strip() if text.isascii() else tidied(text).translate(_FULL_WIDTH)


def _table(
    path: Path, separator: str, above: list[str], headings: list[str], records: Iterator[tuple[int, list[str]]]
) -> Table:
    """Columns with no heading, such as a data frame's index, are left out."""
    kept = [position for position, heading in enumerate(headings) if heading]
    names = [headings[position] for position in kept]
    if len(kept) > _MAX_COLUMNS:
        raise InputError(f"{path} has more than {_MAX_COLUMNS} columns; drop the constant ones")
    if twice := [name for number, name in enumerate(names) if name in names[:number]]:
        raise InputError(f"{path} has two columns named {twice[0]!r}; rename one")
    lines, rows = [], []
    for line, cells in records:
        if any(cells[len(headings) :]):
            cause = f"it has {len(cells)} cells under {len(headings)} headings; quote cells that hold {separator!r}"
            raise InputError(f"{path}, line {line}: {cause}")
        if cells != headings:
            cells += [""] * (len(headings) - len(cells))
            lines.append(line)
            rows.append([cells[position] for position in kept])
    if not rows:
        raise InputError(f"{path} has a header and no rows; name another file")
    return Table(path, separator, above, names, lines, rows)


def _number(cell: str, decimal_mark: str) -> float | None:
    other = "," if decimal_mark == "." else "."
    if _GROUPED[other].fullmatch(cell):
        cell = re.sub(rf"(?<=[0-9])[{other} '\u00a0\u202f](?=[0-9]{{3}}(?![0-9]))", "", cell)
    if other in cell or not _PLAIN.fullmatch(cell := cell.replace(",", ".").replace("\u2212", "-")):
        return None
    return value if math.isfinite(value := float(cell)) else None
