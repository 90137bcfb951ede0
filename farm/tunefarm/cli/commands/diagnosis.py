"""The commands that say why: a kernel is slow, or a host does not work."""

import json
import signal
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tunefarm.cli import options as o
from tunefarm.cli.display import print_json, print_schedule, say, timing_lines
from tunefarm.cli.streams import check_output
from tunefarm.cli.workloads import single, takes_workload
from tunefarm.core.host.logs import printable
from tunefarm.core.wording import effect_words, occupancy_words, roofline_words, summary, table_words

if TYPE_CHECKING:
    from tunefarm.core.network import Network
    from tunefarm.core.workload import Workload


@takes_workload
def explain(
    workload: "Workload | Network",
    source: Annotated[bool, Option("--source", help="Print the kernel's source too.")] = False,
    target: o.TargetName = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Say why a kernel is as fast as it is, and what to try next.

    With --target it explains a prediction for a GPU that the farm does not have.
    """
    with o.open_farm(tracker, token_file) as farm:
        facts = farm.explain(single(workload, "explain"), target=target, source=source)
    if as_json:
        print_json(facts)
        return
    whole = facts.schedule.range if facts.schedule.match == "range" else None
    within = {"sizes": timing_lines(whole), "table": table_words(whole)} if whole else {}
    print_schedule(
        facts.schedule,
        **within,
        how=facts.words,
        roofline=roofline_words(facts.roofline) if facts.roofline else (),
        resources=occupancy_words(facts.occupancy) if facts.occupancy else (),
        trials=str(facts.trials),
        knobs=list(map(effect_words, facts.knobs)) or "none stands out so far",
        failures=[f"{one.count} × {one.outcome}: {summary(one.message)}" for one in facts.failures],
        next=facts.advice,
    )
    if facts.source:
        print("", *(printable(line.expandtabs(4)) for line in facts.source.splitlines()), sep="\n")


def doctor(
    tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, db: o.DatabaseUrl = None, as_json: o.Json = False
) -> None:
    """Check this host and its way to the tracker, with fixes."""
    from tunefarm.cli.checks import run_checks

    found = []
    for check in run_checks(tracker, token_file, db):
        found.append(check)
        if not as_json:
            print(printable(f"{check.status:<9}{check.name:<19} {check.detail}"), flush=True)
            print(printable(f"{'':<29}fix: {check.fix}") + "\n" if check.fix else "", end="")
    failed = any(check.status == "failed" for check in found)
    if as_json:
        print(json.dumps({"ok": not failed, "items": list(map(asdict, found))}, indent=2))
    raise typer.Exit(failed)


def dashboard(
    port: Annotated[
        int, Option(min=0, max=65535, help="For an embedded farm, on loopback. Default: any free one.")
    ] = 0,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Print a link to the farm's web pages. For an embedded farm, serve them until Ctrl-C."""
    import contextlib

    with o.open_admin(tracker, token_file) as admin, contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        url, embedded = admin.open_dashboard(port)
        print(json.dumps({"url": url}) if as_json else url)
        check_output()
        if port and f":{port}/" not in url:
            say(f"warning: the pages are being served already, so --port {port} is not used")
        how_to_stop = "; Ctrl-C stops serving" if embedded else ""
        say(f"whoever opens this link within 15 minutes can read the farm{how_to_stop}")
        if embedded:
            signal.pause()
