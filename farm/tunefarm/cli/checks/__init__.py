"""What `doctor` checks. The tracker's own needs are checked only where a tracker would run."""

import os
from collections.abc import Iterator
from pathlib import Path

from tunefarm.cli.checks import host, link, packages
from tunefarm.cli.checks.results import Check, attempt
from tunefarm.core.errors import TunefarmError
from tunefarm.core.host.environment import is_lean_install, missing_for_tracker
from tunefarm.core.host.home import database_in, state_folder
from tunefarm.core.host.ownership import find_owner


def run_checks(tracker: str | None, token_file: Path | None, db: str | None) -> Iterator[Check]:
    named, local, sms = tracker or os.environ.get("TUNEFARM_TRACKER"), _local_tracker(), set[int]()
    yield attempt("disk", host.disk)
    yield attempt("driver", host.driver, sms)
    yield attempt("packages", packages.overwritten, failure="warning")
    if address := named or local:
        yield from link.check_tracker(address, token_file, sms)
    else:
        yield attempt("tracker", _no_tracker, failure="failed" if is_lean_install() else "warning")
    if is_lean_install() or (named and not (local or db)):
        advice = "run doctor on the tracker's host, with no tracker named"
        yield from (Check(name, "skipped", advice) for name in ("compiler", "C++", "Ray", "store", "NVRTC"))
    else:
        yield from _trackers_needs(db, sms)
    yield attempt("timing", host.timing, failure="warning")


def _trackers_needs(db: str | None, sms: set[int]) -> Iterator[Check]:
    yield attempt("compiler", host.compiler)
    yield attempt("C++", host.cpp_compiler, failure="warning")
    yield attempt("Ray", host.ray)
    yield attempt("store", host.store, db)
    for sm in sorted(sms):
        yield attempt(f"NVRTC for sm_{sm}", host.nvrtc, sm)
    if not sms:
        yield Check("NVRTC", "skipped", "there is no GPU to build for")


def _no_tracker() -> str:
    if missing := missing_for_tracker():
        raise TunefarmError(
            f"none is named, and this install cannot run one without {', '.join(missing)}; "
            "pass --tracker, as to the agent, or install tunefarm with its dependencies"
        )
    if (state_folder() / "join").is_file():
        raise TunefarmError("the one that used this state folder is not running; if agents await it, start it again")
    return "none is named, so commands start an embedded farm"


def _local_tracker() -> str | None:
    try:
        owner = find_owner(database_in(state_folder()))
    except TunefarmError:
        return None
    return owner.address if owner and not owner.embedded else None
