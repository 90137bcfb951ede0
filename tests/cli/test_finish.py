import os
import subprocess
import sys

import pytest
import typer

from tests.support.commands import COMMAND, run
from tunefarm.cli.main import app


def commands_of(group):
    for command in group.commands.values():
        if not hasattr(command, "commands") or command.invoke_without_command:
            yield command
        if hasattr(command, "commands"):
            yield from commands_of(command)


def test_every_command_takes_json_and_has_an_example():
    top = typer.main.get_command(app)
    assert [one.name for one in commands_of(top) if not any("--json" in flag.opts for flag in one.params)] == []
    assert all(f" {one.name}" in one.epilog.partition("tunefarm")[2] for one in commands_of(top))
    assert "..." not in run("help").stdout.partition("Commands:")[2]


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "tune", "--help"], capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "  tunefarm tune bmm 16 384 384 64\n" in done.stdout
    assert "typer" in loaded and not loaded & {"numpy", "grpc", "rich", "sqlalchemy", "ray", "xgboost", "pydantic"}
    assert "[OPTIONS] WORKLOAD...\n" in done.stdout and "list[" not in done.stdout


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("explian", "explain"),
        ("token craete", "create"),
        ("jobs --jsno", "--json"),
        ("tune matmul 4 4 4 --trails 3", "--trials"),
        ("query matmull 4 4 4", "matmul"),
        ("query matmul 4 4 4 --epilogue gleu", "gelu"),
        ("query matmul 4 4 4 --target v1000", "v100"),
    ],
)
def test_a_typo_gets_a_suggestion(words, meant):
    message = run(*words.split(), status=2).stderr.lower()
    assert f"; did you mean {meant}?" in message


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ex", "explain export"), ("tune b", "bmm bert.onnx"), ("query --ex", "--exact"), ("query --target v", "v100")],
)
def test_the_shell_completes_commands_workloads_and_flags(typed, offered, tmp_path):
    (tmp_path / "bert.onnx").touch()
    asked = {
        "_TUNEFARM_COMPLETE": "complete_bash",
        "COMP_WORDS": f"tunefarm {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert set(run(env=os.environ | asked, cwd=tmp_path).stdout.split()) == set(offered.split())


def test_a_pipe_gets_no_escape_codes():
    for words in (["--help"], ["tune", "matmul", 8, 8, 8, "--trials", 1], ["jobs"]):
        done = run(*words, env=os.environ | {"TERM": "xterm-256color", "FORCE_COLOR": "1"})
        assert done.stdout and "\x1b" not in done.stdout + done.stderr
