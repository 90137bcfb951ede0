"""The `tunefarm` command. An error that a user can act on ends as one line and an exit status."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from tunefarm.cli.commands import (
    agent,
    devices,
    diagnosis,
    gpu_check,
    lookup,
    models,
    recordings,
    sharing,
    storing,
    tokens,
    tracker,
    tuning,
)
from tunefarm.cli.display import say
from tunefarm.cli.streams import OutputLostError, check_output
from tunefarm.cli.usage import HELP_FLAGS, complaint, help_for
from tunefarm.cli.workloads import TAKES_WORKLOAD
from tunefarm.core.errors import TunefarmError

_COMMANDS: dict[Callable[..., None], tuple[str, ...]] = {
    tuning.tune: (
        "tune bmm 16 384 384 64",
        "tune matmul 128 3072 768 --epilogue bias,gelu --constant b --trials 64",
        "tune bert.onnx --dim sequence_length=128,384 --seconds 600",
        "tune job.toml --size n=4096",
        "tune --from workloads.txt --trials 64",
    ),
    tuning.submit: ("submit attention 1 16 384 64 --dtype float16 --target v100",),
    tuning.watch: ("watch JOB",),
    tuning.cancel: ("cancel JOB", "cancel --all"),
    tuning.jobs: ("jobs --json",),
    tuning.trials: ("trials JOB --format csv",),
    lookup.query: ("query bmm 16 384 384 64 --exact", "query softmax 128 768 --target t4"),
    lookup.export: ("export bmm 16 384 384 64 -o kernels",),
    diagnosis.explain: ("explain bmm 16 384 384 64 --target v100 --source",),
    diagnosis.doctor: ("doctor", "doctor --tracker HOST:7470"),
    gpu_check.gpu_check: ("gpu-check", "gpu-check --device 1 --time 'attention 1 16 384 64 --dtype float16'"),
    diagnosis.dashboard: ("dashboard",),
    tracker.tracker: ("tracker --listen 0.0.0.0:7470 --tls --http 0.0.0.0:7471",),
    agent.agent: ("agent --tracker HOST:7470 --device cuda:0",),
    recordings.import_: ("import cache.json --job job.toml --target v100", "import gpu-check.json"),
    recordings.replay: ("replay gemm/T4.csv --pool gemm/V100.csv --trials 50 --seeds 10",),
    storing.backup: ("backup farm.db",),
    storing.restore: ("restore farm.db",),
    storing.prune: ("prune --older-than 90d --dry-run", "prune --older-than 90d"),
}
_GROUPS: dict[str, tuple[typer.Typer, *tuple[str, ...]]] = {
    "cache": (
        lookup.cache_app,
        "cache",
        "cache remove bmm 16 384 384 64",
        "cache export -o schedules.jsonl",
        "cache import schedules.jsonl",
    ),
    "devices": (devices.app, "devices", "devices drain HOST", "devices resume HOST", "devices remove HOST"),
    "model": (
        models.app,
        "model list",
        "model show cpu.contraction",
        "model train",
        "model eval bundle",
        "model export cpu.contraction -o bundle",
        "model import bundle",
        "model rollback cpu.contraction",
    ),
    "token": (tokens.app, "token create --role agent --name rack-1", "token list", "token revoke rack-1"),
}


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  tunefarm {line}" for line in lines)  # \b keeps the lines as they are.


app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 120},
    epilog=_examples(
        "tune bmm 16 384 384 64", "explain bmm 16 384 384 64", "export bmm 16 384 384 64 -o kernels", "doctor"
    ),
)
for command, lines in _COMMANDS.items():
    settings = TAKES_WORKLOAD if "words" in command.__annotations__ else {}
    app.command(command.__name__.rstrip("_").replace("_", "-"), epilog=_examples(*lines), context_settings=settings)(
        command
    )
lookup.cache_app.command("export")(sharing.export)
lookup.cache_app.command("import")(sharing.import_)
for name, (group, *shown) in _GROUPS.items():
    for one in group.registered_commands:
        own = f"{name} {one.name or getattr(one.callback, '__name__', '')}"
        one.epilog = _examples(*(line for line in shown if line.startswith(own)))
    app.add_typer(group, name=name, epilog=_examples(*shown))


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
    words = [*sys.argv[2:], "--help"] if sys.argv[1:2] == ["help"] else sys.argv[1:]
    status = _status_of(words)
    try:
        check_output()
    except OutputLostError as error:
        # All that a tracker prints without these flags is the line to join by, which is in a file too.
        if words[:1] != ["tracker"] or {"--json", *HELP_FLAGS} & set(words):
            if not error.reader_left:
                say(f"error: {error}")
            status = status or error.exit_status
    sys.exit(status)


def _status_of(words: list[str]) -> int:
    try:
        if text := help_for(app, words):
            print(text)
            return 0
        return int(app(words, prog_name="tunefarm", standalone_mode=words in ([], ["model"], ["token"])) or 0)
    except SystemExit as error:
        return int(error.code or 0)
    except OutputLostError as error:
        return error.exit_status
    except TunefarmError as error:
        say(f"error: {error}")
        return error.exit_status
    except typer.TyperException as error:
        say(f"error: {complaint(error)}")
        return 2
    except ModuleNotFoundError as error:
        say(f"error: this command needs {error.name}, which is missing; install tunefarm with its dependencies")
        return 1
