"""The manual's commands parse, and its flags and links lead somewhere. test_examples.py runs the commands."""

import re
import shlex

import pytest
import typer

from tests.docs.pages import PAGES, RUN, SHOWN, fenced, shell_lines
from tunefarm.cli.main import app
from tunefarm.cli.workloads import TAKES_WORKLOAD

TOP = typer.main.get_command(app)
OTHER_PROGRAMS_FLAGS = {"--cacert", "--connect-to", "--retry", "--shape"}
"""curl's, and one of `make gpu-check`."""


def commands(text):
    return [
        shlex.split(line, comments=True) for line in re.findall(r"(?:^| )tunefarm ([a-z].*?)(?: > .*)?$", text, re.M)
    ]


def flags_of(command):
    own = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", PAGES[page].read_text())


def test_every_command_in_the_manual_and_the_help_parses():
    texts = [one.epilog for one in (TOP, *TOP.commands.values())]
    texts += [line.replace("-n tunefarm", "") for page in PAGES for line in shell_lines(page)]
    lines = [words for text in texts for words in commands(text)]
    assert len(lines) > 50
    for words in lines:
        command, rest = TOP, words
        while rest and rest[0] in getattr(command, "commands", ()):
            command, rest = command.commands[rest[0]], rest[1:]
        assert command is not TOP, words
        strict = dict.fromkeys(TAKES_WORKLOAD, False)
        command.make_context(command.name, list(rest), **strict)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in ("benchmarks.md", "own-kernels.md")])
def test_every_flag_in_the_text_exists(page):
    """The two that are left out give the flags of the benchmarks and of compilers."""
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", " ".join(re.findall(r"`(.*?)`", prose(page), re.S))))
    assert named <= flags_of(TOP) | OTHER_PROGRAMS_FLAGS | {"--help"}


@pytest.mark.parametrize("page", PAGES)
def test_no_command_lies_in_a_block_of_a_kind_that_is_not_run(page):
    for marked, code in fenced(page):
        assert marked in RUN or marked in SHOWN, f"mark a block as one of {RUN + SHOWN}, and not as {marked!r}"
        assert marked in (*RUN, "log") or not commands(code), code


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = PAGES[page].parent / (path or page)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (path, anchor)
