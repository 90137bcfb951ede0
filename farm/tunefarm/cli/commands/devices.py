"""The commands that list and manage the fleet's devices."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer
from typer import Argument

from tunefarm.cli import options as o
from tunefarm.cli.display import print_json, print_table
from tunefarm.core.reports import DeviceInfo
from tunefarm.core.wording import device_states

app = typer.Typer()

_ACTIONS = {
    "drain": "Let devices finish what they hold, and give them no more. It outlasts their agents' restarts.",
    "resume": "Put drained or quarantined devices back to work. A quarantined one gets a new baseline.",
    "remove": "Forget devices, and end their agents. Their trials are kept.",
}


@app.callback(invoke_without_command=True)
def devices(
    context: typer.Context, tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False
) -> None:
    """List the fleet's devices, or drain, resume or remove some."""
    if not o.defers_to_subcommand(context):
        with o.open_farm(tracker, token_file) as farm:
            _print(farm.devices(), as_json)


def _command(action: str) -> Callable[..., None]:
    def manage(
        names: Annotated[list[str], Argument(metavar="DEVICE", help="A device's id, or a host for all of its own.")],
        tracker: o.TrackerAddress = None,
        token_file: o.TokenFile = None,
        as_json: o.Json = False,
    ) -> None:
        from tunefarm.client.farm import Farm
        from tunefarm.core.errors import InputError

        with o.open_admin(tracker, token_file) as admin:
            known = Farm(admin).devices()
            if unknown := [name for name in names if not any(name in (one.id, one.host) for one in known)]:
                raise InputError(f"there is no device or host {unknown[0]!r}; `tunefarm devices` lists them")
            _print([admin.manage_device(one.id, action) for one in known if {one.id, one.host} & set(names)], as_json)

    return manage


for name, text in _ACTIONS.items():
    app.command(name, help=text)(_command(name))


def _print(found: Sequence[DeviceInfo], as_json: bool) -> None:
    if as_json:
        print_json(list(found))
        return
    rows = [
        (
            one.id,
            one.target,
            ", ".join(device_states(one)),
            one.cores,
            f"{one.memory_bytes / 2**30:.1f} GiB",
            one.host,
            one.note,
        )
        for one in found
    ]
    empty = "no device has joined; run `tunefarm agent --tracker HOST:PORT` on each host"
    print_table(("DEVICE", "TARGET", "STATE", "CORES", "MEMORY", "HOST", "NOTE"), rows, empty)
