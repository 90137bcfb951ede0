"""Joins an export's kernels into one library for each target."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.errors import TunefarmError
from tunefarm.formats.exports.exporters.exporter import exporter_of
from tunefarm.formats.exports.manifest import Listing


def library_files(folder: Path, listings: Sequence[Listing], wanted: bool) -> dict[str, bytes]:
    """A library that is there already is made again, so that it never lags behind the manifest."""
    files = {}
    for target in {listing.schedule.target for listing in listings}:
        own = [listing for listing in listings if listing.schedule.target == target and not listing.workload.custom]
        if not own:
            continue
        exporter = exporter_of(own[0].entrypoint)
        name = f"libtunefarm-{target}.{exporter.library_suffix}"
        if not (wanted or (folder / name).exists()):
            continue
        try:
            files[name] = exporter.library(folder / name, own)
        except TunefarmError as error:
            (folder / name).unlink(missing_ok=True)
            warnings.warn(f"{name} was not built, though each kernel's own binary is there: {error}", stacklevel=4)
    return files
