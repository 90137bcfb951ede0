"""Reads a CSV recording: a column for each knob, then `status`, then `time_ms`, then anything."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.core.recording import Row
from tunefarm.core.schedule import Value
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.formats.recordings.units import (
    CHOICES,
    MILLISECOND_US,
    agreed_us,
    is_run_time,
    name_and_unit,
    number_and_unit,
    unit_us,
)
from tunefarm.formats.tables import Table, key, read_table

_MAX_WORD = 200
_TIME = "time_ms (or time_us, time_ns or time_s)"
_NO_TIME = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none"}
# Any other word for a failure is taken as a failure to run.
_OUTCOMES = {
    **{outcome.value: outcome for outcome in Outcome if outcome is not Outcome.LOST},
    "compile_failed": Outcome.COMPILE_ERROR,
    "build_timeout": Outcome.COMPILE_TIMEOUT,
    "instantiation_failed": Outcome.INVALID,
    "constraints": Outcome.INVALID,
    "compile": Outcome.COMPILE_ERROR,
    "correctness": Outcome.WRONG_RESULT,
    "timeout": Outcome.RUN_TIMEOUT,
    **dict.fromkeys(("runtime", "run_failed", "failed"), Outcome.LAUNCH_ERROR),
}
_SUMMARIES = {"total", "totals", "grand_total", "sum", "mean", "average", "median", "min", "max", "best", "count"}
_REMARKS = {"note", "notes", "comment", "comments", "message", "error", "origin", "device", "timestamp", "date"}
_UNIT_IN_TITLE = re.compile(
    r"(?i)\b(?:time_?)?(?:units?|times?|timings?)\W+(?:(?:are|is|given|measured|in) )*+(?=([^\W\d]+))"
)


def read_csv_rows(path: Path, text: str) -> dict[str, list[Row]]:
    """Groups the rows by the shape that a column `workload` names."""
    table = read_table(path, text, {"status": lambda heading: key(heading) == "status", _TIME: is_run_time})
    keys = list(map(key, table.headings))
    status = keys.index("status")
    time, named = _time_column(table, status), keys.index("workload") if "workload" in keys else None
    table, units = _trials_only(table, status, time)
    unit = _unit_column(table, keys)
    positions = _knob_columns(table, status, time, {named, unit})
    times_us, mark = _times_us(table, time, unit, units)
    knobs = {table.headings[position]: _values(table, position, mark) for position in positions}
    shapes: dict[str, list[Row]] = {}
    results = _results(table, status, time, times_us)
    for number, (result, *values) in enumerate(zip(results, *knobs.values(), strict=True)):
        row = Row(number, dict(zip(knobs, values, strict=True)), result)
        shapes.setdefault("" if named is None else table.rows[number][named], []).append(row)
    return shapes


def _time_column(table: Table, status: int) -> int:
    """Of several run times, `time_ms` counts, or else the first after the status."""
    times = [place for place, heading in enumerate(table.headings) if is_run_time(heading)]
    return min(times, key=lambda place: (key(table.headings[place]) != "time_ms", place < status, abs(place - status)))


def _trials_only(table: Table, status: int, time: int) -> tuple[Table, list[str]]:
    """Drops a row of units under the header and rows of totals, and returns the units stated for the whole column."""
    units = [name_and_unit(table.headings[time])[1]]
    units += [word for line in table.above for word in _UNIT_IN_TITLE.findall(line) if unit_us(word)]
    first, start, end = table.rows[0], 0, len(table.rows)
    if first[time] and not re.search("[0-9]", "".join(first)) and key(first[status]) in ("", "text", "status"):
        start, units = 1, units if first[time] in _NO_TIME else [*units, first[time]]
    while end > start and not table.rows[end - 1][status] and _SUMMARIES & set(map(key, table.rows[end - 1])):
        end -= 1
    if start == end:
        raise InputError(f"{table.path} has a header and no rows; name another file")
    return replace(table, lines=table.lines[start:end], rows=table.rows[start:end]), units


def _unit_column(table: Table, keys: Sequence[str]) -> int | None:
    """A column named `unit` that holds no unit of time may be a knob."""
    for place, name in enumerate(keys):
        if re.fullmatch("time_?units?", name) or (name in ("unit", "units") and any(map(unit_us, table.column(place)))):
            return place
    return None


def _knob_columns(table: Table, status: int, time: int, others: set[int | None]) -> list[int]:
    """Columns that are in another order have their knobs wherever there are more than remarks and times."""
    low, high = sorted((status, time))
    before, between, after = (
        [place for place in span if place not in others]
        for span in (range(low), range(low + 1, high), range(high + 1, len(table.headings)))
    )
    if before and status < time and not between:
        return before

    def likely(places: list[int]) -> list[int]:
        return [place for place in places if not (key(table.headings[place]) in _REMARKS or _is_time(table, place))]

    sides = [side for side in map(likely, (before, between, after)) if side]
    if not sides:
        raise InputError(f"{table.path} has no column before status and time_ms; put the tuning parameters first")
    knobs = before if status < time and likely(before) else sides[0]
    if ignored := [place for side in sides[1:] for place in side]:
        taken, left = (", ".join(table.headings[place] for place in one)[:200] for one in (knobs, ignored))
        cause = f"the knobs are taken to be {taken}, and not {left}"
        warnings.warn(f"{table.path}: {cause}; put all knobs first, then status, then time_ms", stacklevel=2)
    return knobs


def _is_time(table: Table, place: int) -> bool:
    """Knobs such as `tile_h` and `block_min` end in a unit too, but they hold no fractions."""
    name, unit = name_and_unit(table.headings[place])
    if unit in ("s", "h", "min") and "time" not in name:
        return any(not value.is_integer() for value in table.numbers(place)[0].values())
    return bool(unit)


def _times_us(table: Table, time: int, unit: int | None, units: list[str]) -> tuple[list[float | None], str]:
    """Returns each row's time, if it has one, and the decimal mark that they show. A cell's own unit comes first."""
    parts = {cell: number_and_unit(cell) for cell in set(table.column(time))}
    bare = replace(table, rows=[[parts[row[time]][0]] for row in table.rows])
    all_units = {*units, *(own for _, own in parts.values()), *(() if unit is None else table.column(unit))}
    finest_us = min(filter(None, map(unit_us, all_units)), default=MILLISECOND_US)
    numbers, mark = bare.numbers(0, often_whole=finest_us < MILLISECOND_US)
    scales: dict[tuple[str, str], float] = {}
    times_us: list[float | None] = []
    for row, cells in enumerate(table.rows):
        number, own = parts[cells[time]]
        if number in numbers and (stated := (own, "" if unit is None else cells[unit])) not in scales:
            try:
                scale = agreed_us(*stated) if own else agreed_us(*stated, *units)
            except ValueError as error:
                raise table.error(row, f"it {error}; correct the unit") from None
            if scale is None:
                raise table.error(row, f"{table.headings[time]} has no unit; name it as in time_ms, with {CHOICES}")
            scales[stated] = scale
        times_us.append(numbers[number] * scales[stated] if number in numbers else None)
    return times_us, mark


def _values(table: Table, position: int, mark: str) -> Sequence[Value]:
    cells, name = table.column(position), table.headings[position]
    numbers, _ = table.numbers(position, mark, often_whole=True)
    for row, cell in enumerate(cells):
        if not 0 < len(cell) <= _MAX_WORD:
            raise table.error(row, f"{name} is {'too long' if cell else 'empty'}; give a value, or remove the line")
    if {cell.lower() for cell in set(cells)} <= {"true", "false"}:
        return [cell.lower() == "true" for cell in cells]
    if (words := set(cells) - numbers.keys()) and numbers and all(map(_is_blank, words)):
        row = cells.index(min(words))
        raise table.error(row, f"{name} is {cells[row]!r}, among numbers; give a number, or remove the line")
    fractions = [value for value in numbers.values() if not value.is_integer()]
    if words or len(set(fractions)) < len(fractions):  # As with the versions 1.1 and 1.10.
        return [cell.removeprefix("'") for cell in cells]  # A spreadsheet's mark for text.
    exact = {
        cell: int(cell if cell.isdecimal() else value) if value.is_integer() else value
        for cell, value in numbers.items()
    }
    return [exact[cell] for cell in cells]


def _is_blank(cell: str) -> bool:
    """Says whether the cell is what a program or a spreadsheet writes where it has no number."""
    return cell.lower() in _NO_TIME - {"none"} or cell.startswith("#")


def _results(table: Table, status: int, time: int, times_us: Sequence[float | None]) -> list[Measurement]:
    words, heading = {cell: key(cell) for cell in set(table.column(status))}, table.headings[time]
    results = []
    for row, (cells, time_us) in enumerate(zip(table.rows, times_us, strict=True)):
        word, text = words[cells[status]], cells[time]
        if word == Outcome.OK:
            if time_us is None or not 1e-6 < time_us < 1e12:
                cause = f"the status is ok, but {heading} is {text[:40]!r}; give a time from 1e-9 to 1e9 ms"
                raise table.error(row, cause)
            results.append(Measurement(Outcome.OK, (time_us,)))
        elif not word:
            raise table.error(row, "the status is empty; write ok, or a word for the failure")
        elif word not in _OUTCOMES and text.lower() not in _NO_TIME:
            cause = f"the status is {cells[status][:40]!r}, but there is a time; write ok, or leave {heading} empty"
            raise table.error(row, cause)
        else:
            outcome = _OUTCOMES.get(word, Outcome.LAUNCH_ERROR)
            results.append(Measurement(outcome, message=f"recorded as {word[:_MAX_WORD]}"))
    return results
