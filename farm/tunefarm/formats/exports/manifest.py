"""Reads an export's manifest.json."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tunefarm.core.dispatch import Dispatch
from tunefarm.core.errors import InputError
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.ranges import corners
from tunefarm.core.reports import RangeInfo, ScheduleInfo
from tunefarm.core.schedule import Entrypoint, Launch, Packing
from tunefarm.core.workload import Workload

FORMATS = FIXED_FORMAT, RANGED_FORMAT = 1, 2
"""A reader of the first would misread a range's kernel, so a manifest has the second only if it holds one."""
MANIFEST = "manifest.json"
HEADER = "tunefarm_kernels.h"
_MAX_BYTES = 64 << 20
_SYMBOL = r"[A-Za-z_]\w*"
_FILE_NAME = r"\w[\w.-]*"


@dataclass(frozen=True)
class Listing:
    """One kernel in a manifest."""

    workload: Workload
    schedule: ScheduleInfo
    entrypoint: Entrypoint
    binary: str
    sha256: str
    data: dict[str, Any]
    """All of it as it was read, so that writing it again keeps the fields that this version does not know."""


def read_manifest(folder: Path) -> list[Listing]:
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); name a folder that `tunefarm export` wrote") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); export again") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMATS[-1]:
        raise InputError(f"{path} has format {version}, and this tunefarm reads up to {FORMATS[-1]}; upgrade tunefarm")
    if version not in FORMATS or not isinstance(document.get("kernels"), list):
        raise InputError(f"{path} is not the manifest of a tunefarm export; name another folder")
    listings = []
    for number, data in enumerate(document["kernels"], 1):
        try:
            listings.append(read_listing(data))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"kernel {number} in {path} is damaged ({cause}); export again") from None
    return listings


def read_listing(data: dict[str, Any]) -> Listing:
    known = {field.name for field in fields(ScheduleInfo)}
    described = {name: value for name, value in data["schedule"].items() if name in known}
    schedule = ScheduleInfo(**{**described, "range": RangeInfo.from_data(described.get("range"))})
    workload, workspace_bytes = workload_from_spec(data["workload"]), _bytes(data, "workspace_bytes")
    if not isinstance(data["requires"], list):
        raise TypeError("requires is not a list")
    requires = tuple(_matching(feature, r"\w+", "a required feature") for feature in data["requires"])
    steps = tuple(
        _read_launch(step) for step in data.get("steps", ()) if "zero" not in step
    )  # The workload says those.
    alignments = _numbers([one["alignment"] for one in data["arguments"]], len(workload.arguments), "alignment")
    packing = (
        None if (place := workload.constant_place) is None else _read_packing(data["arguments"][place], bool(steps))
    )
    symbol = _matching(data["symbol"], _SYMBOL, "symbol")
    dispatch = _read_dispatch(data["range"], workload, steps, schedule) if workload.ranges else None
    entrypoint = Entrypoint(symbol, workspace_bytes, requires, steps, alignments, packing, dispatch)
    if bool(steps) != entrypoint.backend.accelerator:
        raise ValueError("a cubin needs both its sm and its steps")
    # A kernel would overrun buffers of any other size than it was built for.
    if workload.digest[:12] not in entrypoint.symbol:
        raise ValueError("its workload is not the one that its binary was built for")
    _matching(schedule.target, _FILE_NAME, "target")
    _matching(data["source"], _FILE_NAME, "source")
    binary, sha256 = (
        _matching(data["binary"], _FILE_NAME, "binary"),
        _matching(data["sha256"], "[0-9a-f]{64}", "sha256"),
    )
    return Listing(workload, schedule, entrypoint, binary, sha256, data)


def _read_dispatch(
    data: dict[str, Any], workload: Workload, steps: Sequence[Launch], schedule: ScheduleInfo
) -> Dispatch:
    dispatch = Dispatch.from_data({**data, "workload_json": json.dumps(workload.to_spec())})
    if dispatch.sizes != workload.ranges or dispatch.table[-1].up_to != corners(workload)[-1]:
        raise ValueError("its sizes or its table are not those of its workload")
    if [grid.launch for one in dispatch.variants for grid in one.grids] != [step.symbol for step in steps]:
        raise ValueError("its variants do not launch its steps")
    if schedule.range and (schedule.range.table, len(schedule.range.variants)) != (
        dispatch.table,
        len(dispatch.variants),
    ):
        raise ValueError("its two tables differ")
    return dispatch


def _read_packing(argument: dict[str, Any], on_gpu: bool) -> Packing:
    launch = _read_launch(argument["pack_step"]) if on_gpu else None
    return Packing(_matching(argument["pack"], _SYMBOL, "pack"), _bytes(argument, "packed_bytes"), launch)


def _bytes(data: dict[str, Any], name: str) -> int:
    if type(size := data[name]) is not int or not 0 <= size < 2**48:
        raise ValueError(f"{name} is {size!r}")
    return size


def _read_launch(step: dict[str, Any]) -> Launch:
    grid, block = (_numbers(step[name], 3, name) for name in ("grid", "block"))
    (shared_bytes,) = _numbers([step["shared_bytes"]], 1, "shared_bytes", least=0)
    return Launch(_matching(step["launch"], _SYMBOL, "launch"), grid, block, shared_bytes)


def _numbers(values: list[Any], count: int, name: str, least: int = 1) -> tuple[int, ...]:
    if len(values) != count or not all(type(value) is int and least <= value < 2**31 for value in values):
        raise ValueError(f"{name} is {values!r}")
    return tuple(values)


def _matching(value: object, pattern: str, name: str) -> str:
    if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)):
        raise ValueError(f"{name} is {value!r}")
    return value
