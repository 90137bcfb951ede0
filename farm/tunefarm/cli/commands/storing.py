"""The commands that look after the store."""

import json
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunefarm.cli import options as o
from tunefarm.core.errors import InputError
from tunefarm.core.host.logs import printable

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}  # An "m" might be meant as months.


def backup(
    file: Annotated[Path, Argument(metavar="FILE", help="A new file.", show_default=False)],
    db: o.DatabaseUrl = None,
    as_json: o.Json = False,
) -> None:
    """Copy the store, as it is at one moment, into one file. The tracker may go on running."""
    from tunefarm_tracker.store.backups import back_up
    from tunefarm_tracker.store.location import Location

    location = Location.named(db)
    _report(f"backed up {location} to {file}", back_up(location, file), as_json)


def restore(
    file: Annotated[Path, Argument(metavar="FILE", help="What `tunefarm backup` wrote.", show_default=False)],
    db: o.DatabaseUrl = None,
    as_json: o.Json = False,
) -> None:
    """Fill an empty store from a backup. It may be of the other kind, SQLite or PostgreSQL."""
    from tunefarm.core.host.home import make_state_folder
    from tunefarm_tracker.store import backups
    from tunefarm_tracker.store.location import Location

    make_state_folder()
    location = Location.named(db)
    _report(f"restored {file} to {location}", backups.restore(file, location), as_json)


def prune(
    older_than: Annotated[
        str | None,
        Option(metavar="AGE", help="Also delete trials, jobs and offline devices of this age, such as 90d or 12h."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much would go.")] = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Delete the stored sources and binaries that nothing uses. What the cache and the cost model need always stays."""
    older_than_s = None if older_than is None else _age_s(older_than)
    with o.open_admin(tracker, token_file) as admin:
        gone = admin.prune(dry_run, older_than_s)
    text = f"{gone.artifacts:,} unused artifacts, {gone.size_bytes / 2**20:,.1f} MiB"
    if older_than is not None:
        text = f"{gone.trials:,} trials, {gone.jobs:,} jobs, {gone.devices:,} offline devices and {text}"
    print(json.dumps(gone._asdict()) if as_json else f"{'would delete' if dry_run else 'deleted'} {text}")


def _age_s(text: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+)", text.strip().lower())) or found[2] not in _SECONDS:
        raise InputError(f"--older-than is {text[:40]!r}; give a number and one of s, min, h, d or w, such as 90d")
    return float(found[1]) * _SECONDS[found[2]]


def _report(done: str, rows: dict[str, int], as_json: bool) -> None:
    text = f"{done}: {rows['jobs']:,} jobs, {rows['trials']:,} trials and {rows['entries']:,} cache entries"
    print(json.dumps({"rows": rows}) if as_json else printable(text))
