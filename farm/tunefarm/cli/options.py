"""Arguments and options that several commands share. Heavy imports wait until a command runs, so help is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

if TYPE_CHECKING:
    from tunefarm.client.admin import Admin
    from tunefarm.client.farm import Farm
    from tunefarm.client.models import Models

JobId = Annotated[str, Argument(metavar="JOB", help="A job's id, as `tunefarm jobs` lists it.", show_default=False)]


def _device_classes() -> list[str]:
    from tunefarm.core.target import DEVICE_CLASSES

    return list(DEVICE_CLASSES)


TargetName = Annotated[
    str | None,
    Option(
        help="A name that `tunefarm devices` prints, or a device class such as cpu, v100, t4 or sm_80.",
        autocompletion=_device_classes,
    ),
]

Trials = Annotated[int | None, Option(help="Measure this many new schedules. Default: until the best time plateaus.")]
Seconds = Annotated[float | None, Option(help="Search for this long, not counting start-up or waiting for a device.")]
Seed = Annotated[int | None, Option(help="Seeds the search.")]
RunTimeout = Annotated[float | None, Option(help="Seconds that one trial may take. The default grows with the size.")]
Priority = Annotated[int, Option(help="From -100 to 100, among your own jobs. An admin's passes everyone's.")]
Remeasure = Annotated[bool, Option("--remeasure", help="Set earlier trials aside, and time the cached kernel again.")]

DatabaseUrl = Annotated[
    str | None,
    Option(metavar="URL", help="sqlite:///PATH or postgresql://... Default: TUNEFARM_DB, else in the state folder."),
]
TrackerAddress = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="HOST:PORT or tls://..., or A,B with a standby. Default: TUNEFARM_TRACKER, else an embedded farm.",
    ),
]
TokenFile = Annotated[Path | None, Option(help="Holds the token. Default: TUNEFARM_TOKEN, else the state folder's.")]
IfBusyFlag = Annotated[
    str | None,
    Option(
        metavar="wait|auto|time",
        help="For a GPU that stays hot or shared. Default: TUNEFARM_IF_BUSY, else auto, which times a steady one.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


def defers_to_subcommand(context: Context) -> bool:
    """Says whether a subcommand was named. If so, the options given before its name are passed on to it."""
    if context.invoked_subcommand:
        context.default_map = {
            context.invoked_subcommand: {name: value for name, value in context.params.items() if value}
        }
    return bool(context.invoked_subcommand)


def open_farm(tracker: str | None, token_file: Path | None) -> "Farm":
    from tunefarm.client.farm import connect

    return connect(tracker, token=_token(token_file))


def open_models(tracker: str | None, token_file: Path | None) -> "Models":
    from tunefarm.client.models import Models

    return Models(tracker, _token(token_file))


def open_admin(tracker: str | None, token_file: Path | None) -> "Admin":
    from tunefarm.client.admin import Admin

    return Admin(tracker, _token(token_file))


def _token(token_file: Path | None) -> str | None:
    from tunefarm.wire.tokens import read_token

    return read_token(token_file) if token_file else None
