"""Reads an export's manifest.json."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Entrypoint, Launch, Packing
from tunefarm.core.workload import Workload

FORMAT = 1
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
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this tunefarm reads up to {FORMAT}; upgrade tunefarm")
    if version != FORMAT or not isinstance(document.get("kernels"), list):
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
    schedule = ScheduleInfo(**{name: value for name, value in data["schedule"].items() if name in known})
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
    entrypoint = Entrypoint(symbol, workspace_bytes, requires, steps, alignments, packing)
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
