"""The commands that grant and revoke access."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from tunefarm.cli import options as o
from tunefarm.cli.display import print_json, print_table, say, when
from tunefarm.cli.streams import OutputLostError, check_output
from tunefarm.core.host.logs import printable

app = typer.Typer(no_args_is_help=True, help="Grant and revoke access to a tracker.")


@app.command()
def create(
    role: Annotated[str, Option(help="reader, submitter, kernel-author, agent or admin.", show_default=False)],
    name: Annotated[str, Option(help="Whose it is. Tokens of one name are one submitter.")] = "",
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Make a token and print it. It is never shown again."""
    from tunefarm.wire.tokens import join_line

    with o.open_admin(tracker, token_file) as admin:
        info, secret, address = admin.create_token(role, name)
        line = join_line(address, secret) if address and info.role == "agent" else None
        shown = {**asdict(info), "token": secret, "address": address or None, "join": line}
        print(json.dumps(shown, indent=2) if as_json else secret)
        try:
            check_output()
        except OutputLostError:
            admin.revoke_token(info.id)
            say(f"token {info.id} is revoked, since its secret could not be shown")
            raise
    if as_json:
        return
    say(f"token {info.id} has the role {info.role}, and is not shown again")
    if line:
        say("to register a host, paste this there:")
        say(line)
    elif address:
        say(f"put it in TUNEFARM_TOKEN, with TUNEFARM_TRACKER={address}")


@app.command("list")
def list_(tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False) -> None:
    """List the tokens, without their secrets."""
    with o.open_admin(tracker, token_file) as admin:
        found = sorted(admin.tokens(), key=lambda one: one.created_unix_s)
    if as_json:
        print_json(found)
        return
    rows = [(one.id, one.name, one.role, when(one.created_unix_s), when(one.revoked_unix_s)) for one in found]
    empty = "there is only the state folder's own token; `tunefarm token create --role ROLE` makes others"
    print_table(("TOKEN", "NAME", "ROLE", "CREATED", "REVOKED"), rows, empty)


@app.command()
def revoke(
    name: Annotated[str, Argument(metavar="ID", help="A token's id, or its name.", show_default=False)],
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """End a token at once. Its agents leave the fleet, and its jobs go on."""
    with o.open_admin(tracker, token_file) as admin:
        info = admin.revoke_token(name)
    if as_json:
        print_json(info)
    else:
        print(printable(f"token {info.id} ({info.name}, {info.role}) is revoked"))
