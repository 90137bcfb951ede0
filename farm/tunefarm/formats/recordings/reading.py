"""Reads a file of trials that were measured elsewhere, in whichever format it has."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.core.recording import Recorded, Recording, Row, TemplateRecording
from tunefarm.core.schedule import Value
from tunefarm.formats.gpu_report import is_report, read_report_trials
from tunefarm.formats.recordings.csv_files import read_csv_rows
from tunefarm.formats.recordings.other_tuners import read_results
from tunefarm.formats.text import read_text, tidied

_MAX_BYTES = 1 << 30


def names_of(path: Path) -> tuple[str, str]:
    """A recording's kernel is its folder's name, and its device is the file's name."""
    folder = Path(os.path.normpath(path.absolute())).parent
    kernel, device = tidied(folder.name), tidied(re.sub(r"(?i)(\.(csv|tsv|txt|json))?(\.gz)?$", "", path.name))
    if not (kernel and device and f"{kernel}{device}".isprintable()):
        raise InputError(f"{path} names no kernel or no device; keep it as KERNEL/DEVICE.csv")
    return kernel, device


def read_recordings(path: Path) -> list[Recording]:
    found = read_importable(path)
    if not (recordings := [one for one in found if isinstance(one, Recording)]) and found:
        raise InputError(f"{path} is a report of gpu-check, which cannot be replayed; give it to `tunefarm import`")
    return recordings


def read_importable(path: Path) -> Sequence[Recording | TemplateRecording]:
    """Reads one recording for each shape in the file. Of equal configs, the first that worked is kept."""
    text = read_text(path, _MAX_BYTES)
    if is_report(text):
        return read_report_trials(path, text)
    if re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', text) or re.search(r"(?i)\.json(\.gz)?$", path.name):
        names, rows = read_results(path, text)
        kernel, device = (
            names.get(key) or names_of(path)[place] for place, key in enumerate(("kernel_name", "device_name"))
        )
        shapes = {names["problem_size"]: rows}
    else:
        (kernel, device), shapes = names_of(path), read_csv_rows(path, text)
    del text
    recordings = [Recording(Recorded(kernel, shape), device, _distinct(rows)) for shape, rows in shapes.items()]
    if repeats := sum(map(len, shapes.values())) - sum(len(one.rows) for one in recordings):
        knobs = ", ".join(recordings[0].rows[0].config)[:200]
        warnings.warn(f"{path}: {repeats:,} rows repeat another's knobs ({knobs}), and are left out", stacklevel=2)
    return recordings


def _distinct(rows: Sequence[Row]) -> tuple[Row, ...]:
    kept: dict[tuple[Value, ...], Row] = {}
    for row in rows:
        earlier = kept.setdefault(values := tuple(row.config.values()), row)
        if row.result.samples_us and not earlier.result.samples_us:
            kept[values] = row
    return tuple(kept.values())


def read_recording(path: Path) -> Recording:
    """Reads a file that holds a single shape, as a replay needs."""
    first, *others = read_recordings(path)
    if others:
        raise InputError(f"{path} holds {1 + len(others)} shapes, and a replay takes one; keep the rows of one")
    return first
