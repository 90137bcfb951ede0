"""Joins an export's kernels into one library for each target."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.errors import TunefarmError
from tunefarm.formats.manifest import Listing
from tunefarm.kernels.cpu.compiler import link_sources
from tunefarm.kernels.cpu.isa import ISAS


def library_files(folder: Path, listings: Sequence[Listing], wanted: bool) -> dict[str, bytes]:
    """A library that is there already is made again, so that it never lags behind the manifest."""
    files = {}
    for target in {listing.schedule.target for listing in listings}:
        own = [listing for listing in listings if listing.schedule.target == target and not listing.workload.custom]
        on_gpu = any(listing.entrypoint.sm for listing in own)
        name = f"libtunefarm-{target}.{'cu' if on_gpu else 'so'}"
        if not own or not (wanted or (folder / name).exists()):
            continue
        try:
            files[name] = _one_source(name, own) if on_gpu else _linked(folder, own)
        except TunefarmError as error:
            (folder / name).unlink(missing_ok=True)
            warnings.warn(f"{name} was not built, though each kernel's own binary is there: {error}", stacklevel=4)
    return files


def _one_source(name: str, listings: Sequence[Listing]) -> bytes:
    command = f"nvcc -arch=sm_{listings[0].entrypoint.sm} -shared -Xcompiler -fPIC {name} -o {Path(name).stem}.so"
    parts = (
        f'namespace kernel{number} {{\n#include "{one.data["source"]}"\n}}\n' for number, one in enumerate(listings)
    )
    return f"/* All the kernels for one target:\n *\n *   {command}\n */\n{''.join(parts)}".encode()


def _linked(folder: Path, listings: Sequence[Listing]) -> bytes:
    isa = next((isa for isa in ISAS.values() if isa.requires == listings[0].entrypoint.requires), None)
    if isa is None:
        raise TunefarmError("this release does not know their instruction set")
    threads = max(listing.workload.threads for listing in listings)
    return link_sources([(folder / listing.data["source"]).absolute() for listing in listings], isa, threads)
