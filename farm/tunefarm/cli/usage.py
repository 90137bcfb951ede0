"""Help text and usage errors, in the same style as the product's other messages."""

import re
from collections.abc import Sequence
from typing import Any

import typer

HELP_FLAGS = ["-h", "--help"]


def help_for(app: typer.Typer, words: Sequence[str]) -> str | None:
    """Returns the help that these words ask for, if any. Parsing them would load pydantic, and double the wait."""
    if not words or words[-1] not in HELP_FLAGS or (len(words) > 1 and words[-2].startswith("-")):
        return None
    command: Any = typer.main.get_command(app)
    context = typer.Context(command, info_name="tunefarm", **command.context_settings)
    for word in words[:-1]:
        if not hasattr(command, "commands"):
            break
        if (command := command.commands.get(word)) is None:
            return None
        context = typer.Context(command, context, word, **command.context_settings)
    usage, _, rest = command.get_help(context).partition("\n")
    arguments, heading, options = rest.partition("\nOptions:")
    arguments = re.sub(r" <\S+>(?=  |\n)", lambda kind: " " * len(kind[0]), arguments)
    return f"{re.sub('[{}]', '', usage).replace('[WORKLOAD]', 'WORKLOAD')}\n{arguments}{heading}{options}"


def complaint(error: typer.TyperException) -> str:
    text = error.format_message().rstrip(".")
    text = text[:1].lower() + text[1:]
    if typo := re.fullmatch(r"(.*?)(?:\. Did you mean '| \(Possible options: )([\w-]+).*", text):
        return f"{typo[1]}; did you mean {getattr(error, 'possibilities', [typo[2]])[0]}?"
    return f"{text}; see --help"
