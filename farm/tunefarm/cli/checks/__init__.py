"""What `doctor` checks. The tracker's own needs are checked only where a tracker would run."""

import os
from collections.abc import Iterator
from pathlib import Path

from tunefarm.cli.checks import host, link
from tunefarm.cli.checks.results import Check, attempt
from tunefarm.core.errors import TunefarmError
from tunefarm.core.home import database_in, state_folder
from tunefarm.core.ownership import find_owner


def run_checks(tracker: str | None, token_file: Path | None, db: str | None) -> Iterator[Check]:
    named, sms = tracker or os.environ.get("TUNEFARM_TRACKER"), set[int]()
    yield attempt("disk", host.disk)
    yield attempt("driver", host.driver, sms)
    if address := named or _local_tracker():
        yield from link.check_tracker(address, token_file, sms)
    else:
        yield Check("tracker", "ok", "none is named, so commands start an embedded farm")
    for name, check, *arguments in (("compiler", host.compiler), ("Ray", host.ray), ("store", host.store, db)):
        yield Check(name, "skipped", "run doctor on the tracker's host") if named else attempt(name, check, *arguments)
    for sm in [] if named else sorted(sms):
        yield attempt(f"NVRTC for sm_{sm}", host.nvrtc, sm)
    if named or not sms:
        yield Check("NVRTC", "skipped", "run doctor on the tracker's host" if named else "there is no GPU to build for")
    yield attempt("timing", host.timing, failure="warning")


def _local_tracker() -> str | None:
    try:
        owner = find_owner(database_in(state_folder()))
    except TunefarmError:
        return None
    return owner.address if owner and not owner.embedded else None
