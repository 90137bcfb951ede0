"""Loads the kernels of an export. It needs no tracker, compiler or writable folder."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from tunefarm.core.errors import CacheMissError, InputError
from tunefarm.core.ranges import breadth, schedule_within, sizes_within
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.manifest import MANIFEST, Listing, read_manifest
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.loader import Variant


class _NotExportedError(CacheMissError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Bundle(Mapping[Workload, Kernel]):
    """An export's kernels by workload. Each picks the best of its binaries that this host can run.

    A range's kernel also answers for every size that it holds.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listings: dict[str, list[Listing]] = {}
        self._loaded: dict[Workload, Kernel] = {}
        for listing in read_manifest(folder):
            self._listings.setdefault(listing.workload.digest, []).append(listing)

    def __getitem__(self, workload: Workload) -> Kernel:
        if workload not in self:
            held = "; ".join(str(own) for own in list(self)[:5]) or "nothing"
            raise _NotExportedError(f"{self._folder} has no kernel for {workload}; it has {held}")
        if workload not in self._loaded:
            variants = [Variant(self._read_binary(one), _schedule(one, workload)) for one in self._serving(workload)]
            self._loaded[workload] = Kernel(workload, variants)
        return self._loaded[workload]

    def __contains__(self, workload: object) -> bool:
        return isinstance(workload, Workload) and bool(self._serving(workload))

    def __iter__(self) -> Iterator[Workload]:
        return (listings[0].workload for listings in self._listings.values())

    def __len__(self) -> int:
        return len(self._listings)

    def _serving(self, workload: Workload) -> list[Listing]:
        """Its own listings, and then those of the ranges that hold it, from the narrowest."""
        ranges = (one for one in self if one.digest != workload.digest and sizes_within(one, workload) is not None)
        digests = [workload.digest, *(one.digest for one in sorted(ranges, key=breadth))]
        return [listing for digest in digests for listing in self._listings.get(digest, ())]

    def _read_binary(self, listing: Listing) -> Binary:
        path = self._folder / listing.binary
        try:
            binary = Binary(listing.entrypoint, path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path} ({error.strerror}); copy the whole export, or export again") from None
        if binary.digest != listing.sha256:
            raise InputError(f"{path} does not match its sha256 in {MANIFEST}; copy it again, or export again")
        return binary


def _schedule(listing: Listing, workload: Workload) -> ScheduleInfo:
    if listing.workload.digest == workload.digest:
        return listing.schedule
    if listing.schedule.range is None:  # It was never tuned.
        return replace(listing.schedule, workload=str(workload))
    return schedule_within(listing.schedule, listing.workload, workload)


def load(folder: str | os.PathLike[str]) -> Bundle:
    """Opens a folder that `tunefarm export` wrote: `load("exported/")[workload]` is a kernel."""
    return Bundle(Path(folder).absolute())
