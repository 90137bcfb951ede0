"""The words and options that name a workload, which several commands take."""

import functools
import inspect
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from tunefarm.core.errors import InputError
from tunefarm.core.operators.catalogue import OPERATOR_WORDS, OPERATORS
from tunefarm.formats.workload_words import read_operator, refuse_unknown_options, split_line, workload_options

if TYPE_CHECKING:
    from tunefarm.core.network import Network
    from tunefarm.core.workload import Workload

# With this, a size such as -1 reaches the workload's parser, which has the better message for it.
TAKES_WORKLOAD = {"ignore_unknown_options": True}
_WORDS = f"{OPERATOR_WORDS}, model.onnx, job.toml, t1.json, or recording KERNEL. A batch size or length may be LO..HI."
_FROM = "A list with one workload a line, or - for standard input. The other options are its lines' defaults."
MODEL_OPTIONS, JOB_FILE_OPTIONS = ("dim", "dtype", "threads"), ("size", "threads")
MODEL_SUFFIX, JOB_FILE_SUFFIXES = ".onnx", (".toml", ".json")


@dataclass(frozen=True)
class ListFile:
    """What `--from` names, with the workload options that were given beside it."""

    name: str
    options: dict[str, Any]


def _complete(incomplete: str) -> list[str]:
    files = [path.name for path in Path().iterdir() if path.suffix in (MODEL_SUFFIX, *JOB_FILE_SUFFIXES)]
    return [word for word in (*OPERATORS, *files) if word.startswith(incomplete)]


_Words = Argument(metavar="WORKLOAD", help=_WORDS, show_default=False, autocompletion=_complete)


def _one(words: Annotated[list[str], _Words]) -> None:
    """Only its parameters are used."""


def _one_or_list(
    words: Annotated[list[str] | None, _Words] = None,
    from_: Annotated[str | None, Option("--from", metavar="FILE", help=_FROM)] = None,
) -> None:
    """Only its parameters are used."""


def takes_workload(command: Callable[..., None]) -> Callable[..., None]:
    """The command's first parameter is given what the words and options name."""
    return _with_workload_options(command, _one, lambda options, words: read_words(words, options))


def takes_words(command: Callable[..., object]) -> Callable[..., Any]:
    """It is given the words and the workload options themselves."""
    return _with_workload_options(command, _one, lambda options, words: (words, options))


def takes_workloads(command: Callable[..., None]) -> Callable[..., None]:
    """It is given a workload, or with `--from` a `ListFile`."""
    return _with_workload_options(command, _one_or_list, _read_or_list)


def _read_or_list(options: dict[str, Any], words: list[str], from_: str | None) -> "Workload | Network | ListFile":
    if from_ is None and not words:
        raise InputError("missing argument 'WORKLOAD'; give one, such as matmul 128 768 768, or a list with --from")
    if from_ is not None and words:
        raise InputError(f"give either a workload or --from, not both; put {shlex.join(words)[:80]} in the list")
    return read_words(words, options) if from_ is None else ListFile(from_, options)


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    return [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(function).parameters.values()]


def _with_workload_options(
    command: Callable[..., object], naming: Callable[..., None], read: Callable[..., object]
) -> Callable[..., Any]:
    """`read` makes the command's first argument, from the workload options given and from `naming`'s parameters."""
    first, shared = _parameters(naming), _parameters(workload_options)
    parameters = [*first, *_parameters(command)[1:], *shared]

    @functools.wraps(command)
    def run(**given: Any) -> object:
        options = {one.name: value for one in shared if (value := given.pop(one.name)) is not one.default}
        refuse_unknown_options(given["words"] or (), (flag_of(one.name) for one in parameters[1:]), "see --help")
        return command(read(options, *(given.pop(one.name) for one in first)), **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def flag_of(name: str) -> str:
    return f"--{name.rstrip('_').replace('_', '-').replace('as-json', 'json')}"


def read_line(line: str) -> "Workload | Network":
    """Reads a workload's words and options from one string, as a shell and a command would."""
    found: list[Workload | Network] = []
    app = Typer(add_completion=False)
    app.command(context_settings=TAKES_WORKLOAD, add_help_option=False)(takes_workload(lambda one: found.append(one)))
    app(split_line(line), standalone_mode=False)
    return found[0]


def single(asked: "Workload | Network", command: str) -> "Workload":
    from tunefarm.core.network import Network

    if isinstance(asked, Network):
        raise InputError(f"{command} takes one workload; `tunefarm query` lists a model's")
    return asked


def read_words(words: list[str], options: dict[str, Any]) -> "Workload | Network":
    from tunefarm.core.operators.reading import only_options
    from tunefarm.core.sizes import named_sizes, named_texts

    name = words[0].lower() if len(words) == 1 else ""
    if re.fullmatch("[0-9a-f]{12}", name):
        raise InputError(f"{name} is a job's id, and this takes a workload; `tunefarm jobs` shows each job's")
    if name.endswith((".txt", ".tsv")):
        raise InputError(f"{words[0]} is no workload; `tune`, `submit`, `query` and `export` take a list with --from")
    if name.endswith((".csv", ".csv.gz")):
        from tunefarm.formats.recordings.reading import names_of

        kernel, device = names_of(Path(words[0]))
        named = shlex.join(["recording", kernel, "--target", f"recording:{device}"])
        raise InputError(
            f"a recording's file is for `import`, `replay` and `agent`; as a workload, write {named}. "
            "A list of workloads goes after --from"
        )
    if name.endswith(MODEL_SUFFIX):
        from tunefarm.formats.onnx.file import read_onnx

        given = only_options("a model", options, MODEL_OPTIONS)
        dims = {key: text.split(",") for key, text in named_texts(given.pop("dim", [])).items()}
        network = read_onnx(words[0], dims, **given)
        if not network.workloads:
            left = "; ".join(f"{one.operator}: {one.reason}" for one in network.left_out[:6])
            raise InputError(f"{words[0]} has no operator that tunefarm has a kernel for ({left})")
        return network
    if name.endswith(JOB_FILE_SUFFIXES):
        from tunefarm.formats.jobs.files import read_job

        given = only_options("a job file", options, JOB_FILE_OPTIONS)
        return read_job(words[0], named_sizes(given.pop("size", [])), **given)
    return read_operator(words, options)
