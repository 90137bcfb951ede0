"""Runs the real command, and finds the processes that it started."""

import contextlib
import json
import subprocess
import sys

import psutil
import pytest

COMMAND = [sys.executable, "-m", "tunefarm"]


def start(*words, **options):
    return subprocess.Popen(
        [*COMMAND, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def run(*words, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*words, **options):
    return json.loads(run(*words, "--json", **options).stdout)


def read_until(stream, text):
    line = ""
    for line in stream:
        if text in line:
            return line
    raise AssertionError(f"the output ended with {line!r}, and without {text!r}")


def farm_process(home):
    return psutil.Process(json.loads((home / "tunefarm.db.lock").read_text())["pid"])


def family_of(process):
    return [process, *process.children(recursive=True)]


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.fixture
def daemon():
    with contextlib.ExitStack() as cleanup:

        def daemon(*words, **options):
            process = cleanup.enter_context(start(*words, **options))
            cleanup.callback(process.terminate)
            return process

        yield daemon
