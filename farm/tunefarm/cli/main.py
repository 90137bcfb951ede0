"""The `tunefarm` command. An error that a user can act on ends as one line and an exit status."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from tunefarm.cli import agent, devices, lookup, models, recordings, storing, tokens, tracker, tuning
from tunefarm.cli.display import say
from tunefarm.cli.workloads import TAKES_WORKLOAD
from tunefarm.core.errors import TunefarmError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (tuning.tune, tuning.submit, lookup.query, lookup.export):
    app.command(context_settings=TAKES_WORKLOAD)(command)
for other in (tuning.watch, tuning.cancel, tuning.jobs, tuning.trials, recordings.replay):
    app.command()(other)
app.command("import")(recordings.import_)
for operating in (tracker.tracker, agent.agent, storing.backup, storing.restore, storing.prune):
    app.command()(operating)
for name, group in {
    "cache": lookup.cache_app,
    "devices": devices.app,
    "model": models.app,
    "token": tokens.app,
}.items():
    app.add_typer(group, name=name)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tunefarm {version('tunefarm')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tune kernels on a farm of devices, and keep the best for everyone."""


def run() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # A command needs none, and starting them takes time.
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(prog_name="tunefarm", standalone_mode=sys.argv[1:] in ([], ["model"], ["token"]))
        sys.stdout.flush()
    except TunefarmError as error:
        say(f"error: {error}")
        status = error.exit_status
    except typer.TyperException as error:
        say(f"error: {error.format_message().rstrip('.')}; see --help")
        status = 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status or 0)
