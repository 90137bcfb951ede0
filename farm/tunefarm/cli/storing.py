"""The commands that look after the store."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunefarm.cli import options as o
from tunefarm.core.host.logs import printable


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
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much would go.")] = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Delete the stored sources and binaries that nothing uses."""
    with o.open_admin(tracker, token_file) as admin:
        count, size_bytes = admin.prune(dry_run)
    text = f"{'would delete' if dry_run else 'deleted'} {count:,} unused artifacts, {size_bytes / 2**20:,.1f} MiB"
    print(json.dumps({"artifacts": count, "size_bytes": size_bytes}) if as_json else text)


def _report(done: str, rows: dict[str, int], as_json: bool) -> None:
    text = f"{done}: {rows['jobs']:,} jobs, {rows['trials']:,} trials and {rows['entries']:,} cache entries"
    print(json.dumps({"rows": rows}) if as_json else printable(text))
