"""Writes an export: sources, binaries, a header, an example and the manifest."""

import fcntl
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.dispatch import Dispatch
from tunefarm.core.errors import InputError
from tunefarm.core.keys import spelt_number
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Binary, Launch, Packing
from tunefarm.core.workload import Argument, Workload
from tunefarm.formats.exports.c_interface import render_header
from tunefarm.formats.exports.exporters.exporter import exporter_of
from tunefarm.formats.exports.exporters.linkage import with_own_names
from tunefarm.formats.exports.libraries import library_files
from tunefarm.formats.exports.manifest import (
    FIXED_FORMAT,
    HEADER,
    MANIFEST,
    RANGED_FORMAT,
    Listing,
    read_listing,
    read_manifest,
)

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class ExportedKernel:
    workload: Workload
    schedule: ScheduleInfo
    binary: Binary
    source: str
    compiler: str


def write_export(folder: StrPath, kernels: Sequence[ExportedKernel], as_library: bool = False) -> list[ScheduleInfo]:
    """Adds to an earlier export in the folder, and gives the schedules that now stand there for these kernels.

    It replaces no file that an export did not write, and no verified kernel with an unverified one.
    """
    path = Path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            earlier = read_manifest(path) if (path / MANIFEST).exists() else []
            verified = {listing.binary: listing.schedule for listing in earlier if listing.schedule.verified}
            kept = [None if one.schedule.verified else verified.get(_listing(one).binary) for one in kernels]
            fresh = [kernel for kernel, better in zip(kernels, kept, strict=True) if not better]
            _replace(path, _files(path, earlier, fresh))
            libraries = library_files(path, read_manifest(path), as_library)
            try:
                _replace(path, libraries)
            except OSError:
                for name in libraries:  # They would lag behind the manifest.
                    (path / name).unlink(missing_ok=True)
                raise
        finally:
            os.close(descriptor)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot export to {path} ({reason}); choose another folder") from None
    for better in filter(None, kept):
        warnings.warn(f"{path} has a verified kernel for {better.target} already, which stays", stacklevel=3)
    return [better or kernel.schedule for kernel, better in zip(kernels, kept, strict=True)]


def _files(folder: Path, earlier: Sequence[Listing], kernels: Sequence[ExportedKernel]) -> dict[str, bytes]:
    """The manifest comes last, so that it never names a file that is not there yet."""
    added = [_listing(kernel) for kernel in kernels]
    new_names = {HEADER, *map(_example_name, added)} - ({HEADER, *map(_example_name, earlier)} if earlier else set())
    if foreign := sorted(name for name in new_names if (folder / name).exists()):
        raise InputError(
            f"{folder / foreign[0]} is not part of an export, and would be replaced; choose another folder"
        )
    files: dict[str, bytes] = {}
    for kernel, listing in zip(kernels, added, strict=True):
        source = kernel.source
        if isinstance(kernel.workload, CustomKernel):
            source = with_own_names(source, kernel.workload, listing)
        files |= {listing.data["source"]: source.encode(), listing.binary: kernel.binary.content}
    listings = list({listing.binary: listing for listing in (*earlier, *added)}.values())
    version = RANGED_FORMAT if any(listing.workload.ranges for listing in listings) else FIXED_FORMAT
    manifest = json.dumps({"format": version, "kernels": [listing.data for listing in listings]}, indent=2) + "\n"
    firsts = {_example_name(listing): listing for listing in reversed(listings)}
    texts = {name: exporter_of(listing.entrypoint).example(listing) for name, listing in firsts.items()}
    texts |= {HEADER: render_header(listings), MANIFEST: manifest}
    return files | {name: text.encode() for name, text in texts.items()}


def _example_name(listing: Listing) -> str:
    return exporter_of(listing.entrypoint).example_name


def _listing(kernel: ExportedKernel) -> Listing:
    entrypoint, workload = kernel.binary.entrypoint, kernel.workload.as_packed()
    stem = f"{entrypoint.symbol}-{kernel.schedule.target}"
    alignments = entrypoint.alignments or [argument.item_bytes for argument in workload.arguments]
    steps = list(map(_step, entrypoint.steps))
    steps[:0] = [{"zero": one.name} for one in workload.arguments if one.zeroed and steps]
    exporter = exporter_of(entrypoint)
    return read_listing(
        {
            "schedule": asdict(kernel.schedule),
            "workload": workload.to_spec(),
            "requires": list(entrypoint.requires),
            "source": f"{stem}.{exporter.source_suffix(workload)}",
            "binary": f"{stem}.{exporter.binary_suffix}",
            "sha256": kernel.binary.digest,
            "compiler": kernel.compiler,
            "symbol": entrypoint.symbol,
            "arguments": [
                _argument(*one, entrypoint.packing) for one in zip(workload.arguments, alignments, strict=True)
            ],
            "workspace_bytes": entrypoint.workspace_bytes,
            **({"steps": steps} if steps else {}),
            **({"range": _range(entrypoint.dispatch)} if entrypoint.dispatch else {}),
        }
    )


def _range(dispatch: Dispatch) -> dict[str, object]:
    data = asdict(dispatch)
    sizes = [{"name": size.name, "low": size.low, "high": size.high} for size in dispatch.sizes]
    capacity = {"max_capacity": dispatch.max_capacity} if dispatch.max_capacity else {}
    return {"sizes": sizes, "variants": data["variants"], "table": data["table"], **capacity}


def _step(step: Launch) -> dict[str, object]:
    return {"launch": step.symbol, "grid": step.grid, "block": step.block, "shared_bytes": step.shared_bytes}


def _argument(argument: Argument, alignment: int, packing: Packing | None) -> dict[str, object]:
    shape = [size if isinstance(size, int) else str(size) for size in argument.ranged_shape or argument.shape]
    size = {"shape": shape} if argument.value is None else {"value": spelt_number(argument.value)}
    data: dict[str, object] = {
        "name": argument.name,
        "dtype": str(argument.dtype),
        **size,
        "role": argument.role,
        "alignment": alignment,
    }
    data |= {"holds": argument.holds} if argument.holds else {}
    data |= {"symbol": argument.name, "passed": argument.passed} if argument.symbol else {}
    if packing and argument.pack_order is not None:
        data |= {"pack": packing.symbol, "packed_bytes": packing.packed_bytes}
        data |= {"pack_step": _step(packing.launch)} if packing.launch else {}
    return data


def _replace(folder: Path, files: Mapping[str, bytes]) -> None:
    """All are written before any is replaced, so a full disk changes nothing. A loaded binary stays whole."""
    drafts = {name: folder / f".{name}.part" for name in files}
    try:
        for name, draft in drafts.items():
            draft.write_bytes(files[name])
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
