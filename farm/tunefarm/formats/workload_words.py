"""The options that name a workload, for the commands and for the tracker. Importing this loads no numpy."""

import functools
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from tunefarm.core.dtypes import STORAGE, WEIGHTS
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.operators.contraction.steps import STEP_WORDS

if TYPE_CHECKING:
    from tunefarm.core.workload import Workload

_DTYPES = f"One of {', '.join(STORAGE)}. Sums are float32. Default: float32."
_FILES = (".onnx", ".toml", ".json", ".csv", ".csv.gz", ".txt", ".tsv")


def workload_options(
    dtype: Annotated[str | None, Option(help=_DTYPES, autocompletion=lambda: list(STORAGE))] = None,
    out_dtype: Annotated[str | None, Option(help="A product's output type, if it is not the operands'.")] = None,
    epilogue: Annotated[str | None, Option(help=f"A product's steps, each {STEP_WORDS}.")] = None,
    constant: Annotated[str | None, Option(metavar="a|b", help="That operand is a weight, packed once.")] = None,
    weights: Annotated[
        str | None, Option(help=f"b is a constant kept as {', '.join(WEIGHTS)}.", autocompletion=lambda: list(WEIGHTS))
    ] = None,
    group: Annotated[int | None, Option(help="Integer weights: steps that share a scale. Default: 128.")] = None,
    threads: Annotated[int | None, Option(help="Threads on a CPU. Default: 1.")] = None,
    eps: Annotated[float | None, Option(help="Norms: added to the variance. Default: 1e-5.")] = None,
    residual: Annotated[bool, Option("--residual", help="Norms: add a second matrix first.")] = False,
    mask: Annotated[bool, Option("--mask", help="attention: add a mask to the scores.")] = False,
    mask_per_head: Annotated[bool, Option("--mask-per-head", help="attention: each head has its own mask.")] = False,
    mask_dtype: Annotated[str | None, Option(help="attention: the mask's type, if it is not the operands'.")] = None,
    causal: Annotated[bool, Option("--causal", help="attention: a query sees no later key.")] = False,
    causal_lower_right: Annotated[
        bool, Option("--causal-lower-right", help="attention: causal, with the last query at the last key.")
    ] = False,
    kv_heads: Annotated[int | None, Option(help="attention: heads of keys and values. Default: H.")] = None,
    keys: Annotated[str | None, Option(metavar="N|LO..HI", help="attention: how many keys. Default: S.")] = None,
    scale: Annotated[float | None, Option(help="attention: the scores' factor. Default: 1 / sqrt(D).")] = None,
    layout: Annotated[
        str | None, Option(help="attention: bhsd, the default, or bshd. Convolutions: nchw, the default, or nhwc.")
    ] = None,
    stride: Annotated[str | None, Option(metavar="N[,N]", help="Convolutions: the filter's step. Default: 1.")] = None,
    padding: Annotated[
        str | None, Option(metavar="N[,N]|same", help="Convolutions: zeros at both ends. Default: 0.")
    ] = None,
    dilation: Annotated[
        str | None, Option(metavar="N[,N]", help="Convolutions: the step between taps. Default: 1.")
    ] = None,
    groups: Annotated[
        int | None, Option(help="Convolutions: groups of channels, or C for depthwise. Default: 1.")
    ] = None,
    dim: Annotated[
        list[str] | None,
        Option(metavar="NAME=SIZE[,SIZE]", help="A model's symbolic size, or its range LO..HI. It may repeat."),
    ] = None,
    size: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Replaces a size in a job file.")] = None,
) -> None:
    """Only its parameters are used."""


def split_line(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise InputError(f"cannot read {line[:80]!r} ({error}); quote it as for a shell") from None


def refuse_unknown_options(words: Iterable[str], flags: Iterable[str], advice: str) -> None:
    """The parser leaves them among the words, so that a size such as -1 gets the workload's own message."""
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha():
            raise InputError(f"no such option: {word}; {suggestion(word, flags) or advice}")


def read_operator(words: Sequence[str], options: Mapping[str, Any]) -> "Workload":
    from tunefarm.core.operators.reading import workload_from_words
    from tunefarm.core.sizes import read_size_or_range

    if "keys" in options:
        options = {**options, "keys": read_size_or_range("keys", options["keys"])}
    return workload_from_words(words, **options)


def read_remote_line(line: str) -> "Workload":
    """Reads words and options that came from another host, so it opens no file whatever they say."""
    try:
        context = _command().make_context("", split_line(line))
    except typer.TyperException as error:
        raise InputError(f"cannot read the workload's options: {error.format_message()}") from None
    flags = (flag for one in _command().params for flag in one.opts)
    refuse_unknown_options(context.args, flags, "a workload has only the options that say what to compute")
    if context.args and context.args[0].lower().endswith(_FILES):
        raise InputError(f"{context.args[0][:80]!r} is a file, which only the command reads; give an operator's words")
    given = {name: value for name, value in context.params.items() if value is not False and value not in (None, ())}
    return read_operator(context.args, given)


@functools.cache
def _command() -> Any:
    app = typer.Typer(add_completion=False)
    settings = {"ignore_unknown_options": True, "allow_extra_args": True}
    app.command(context_settings=settings, add_help_option=False)(workload_options)
    return typer.main.get_command(app)
