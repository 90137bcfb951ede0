"""The commands that carry tuned schedules between farms."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tunefarm.cli import options as o
from tunefarm.cli.display import say
from tunefarm.core.errors import InputError
from tunefarm.core.host.logs import printable

if TYPE_CHECKING:
    from tunefarm.client.sharing import Sharing

_MEANINGS = {
    "verified": "verified on this farm",
    "verifying": "being verified; run this again to see how far",
    "waiting": "waiting for a device of their target, and guiding searches meanwhile",
    "guiding": "for users' own kernels, which only guide a search; `tunefarm tune JOB` verifies them",
    "outdated": "left out, since they are for another version of their template",
    "failed": "failed",
}


def export(
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Is replaced. Default: standard output.")
    ] = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Write the tuned schedules as sorted JSON lines, with no binaries, for a git repository or another farm."""
    from tunefarm.formats.schedule_files import write_schedule_lines

    with _open(tracker, token_file) as farm:
        lines = farm.export_lines()
    if output is None or str(output) == "-":
        sys.stdout.writelines([f"[{', '.join(lines)}]\n"] if as_json else (f"{line}\n" for line in lines))
        return
    write_schedule_lines(output, lines)
    text = f"exported {len(lines):,} schedule{'' if len(lines) == 1 else 's'} to {output}"
    print(json.dumps({"schedules": len(lines)}) if as_json else printable(text))


def import_(
    file: Annotated[Path, Argument(metavar="FILE", help="What `cache export` wrote, or -.", show_default=False)],
    no_wait: Annotated[bool, Option("--no-wait", help="Return while the farm verifies them.")] = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Take another farm's schedules. Each is built and verified here before it is exact. Exits with 1 if one fails."""
    from tunefarm.formats.schedule_files import read_schedule_lines

    lines = read_schedule_lines(file)
    with _open(tracker, token_file) as farm:
        try:
            added, found = farm.import_lines(lines)
        except InputError as error:
            raise InputError(f"{file}, {error}") from None
        if not no_wait:
            found = farm.await_verdicts(lines, found, lambda left: say(f"verifying: {left:,} left"))
    counts = Counter(one.state for one in found)
    if as_json:
        print(json.dumps({"added": added, "states": counts, "lines": list(map(asdict, found))}))
    else:
        print(printable(f"{file}: {len(found):,} schedule{'' if len(found) == 1 else 's'}, {added:,} new"))
        for state in filter(counts.get, _MEANINGS):
            print(f"  {counts[state]:,} {_MEANINGS[state]}")
    for one in found:
        if one.message:
            say(f"{'error' if one.state == 'failed' else 'warning'}: {file}, line {one.line}: {one.message}")
    if counts["failed"]:
        raise Exit(1)


def _open(tracker: str | None, token_file: Path | None) -> "Sharing":
    from tunefarm.client.sharing import Sharing
    from tunefarm.wire.tokens import read_token

    return Sharing(tracker, read_token(token_file) if token_file else None)
