"""The manual's commands, programs and links."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tests.support.commands import run
from tests.support.farms import TOKEN
from tunefarm.cli.main import app
from tunefarm.cli.workloads import TAKES_WORKLOAD
from tunefarm_agent.devices import find_cpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The other pages need a GPU, a second host or BERT. tests/gpu, test_operating.py and tests/pytorch follow those.
RUN = (
    "README.md",
    "docs/tuning.md",
    "docs/ranges.md",
    "docs/own-kernels.md",
    "docs/python.md",
    "docs/troubleshooting.md",
)
TOP = typer.main.get_command(app)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(text):
    return [
        shlex.split(line, comments=True) for line in re.findall(r"(?:^| )tunefarm ([a-z].*?)(?: > .*)?$", text, re.M)
    ]


def written(page):
    return commands("".join(blocks(page, "(?:sh|text)")).replace("-n tunefarm", ""))


def test_every_command_in_the_manual_and_the_help_parses():
    examples = [words for one in (TOP, *TOP.commands.values()) for words in commands(one.epilog)]
    lines = [*examples, *(words for page in PAGES for words in written(page))]
    assert len(lines) > 50
    for words in lines:
        command, rest = TOP, words
        while rest and rest[0] in getattr(command, "commands", ()):
            command, rest = command.commands[rest[0]], rest[1:]
        assert command is not TOP, words
        strict = dict.fromkeys(TAKES_WORKLOAD, False)
        command.make_context(command.name, list(rest), **strict)


@pytest.mark.parametrize("page", RUN)
def test_a_pages_commands_and_programs_run_as_written(page, rig, tmp_path):
    rig.add_agent(device=find_cpu().taking_custom()).joined.wait(60)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    options = {"cwd": tmp_path, "env": os.environ | {"TUNEFARM_TRACKER": rig.address, "TUNEFARM_TOKEN": TOKEN}}
    lines, programs = [one for one in written(ROOT / page) if one != ["dashboard"]], blocks(ROOT / page, "python")
    assert lines or programs
    for words in lines:
        assert run(*words, **options).stdout
    for program in programs:
        subprocess.run([sys.executable, "-c", program], check=True, **options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (path, anchor)
