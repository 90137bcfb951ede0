"""Runs the real command, and finds the processes that it started."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.fork_server import ForkServer

COMMAND = [sys.executable, "-m", "tunefarm"]
_DAEMONS = {"agent", "tracker"}  # They set gRPC's environment before they import it.
_fork_server = None


@pytest.fixture(scope="session", autouse=True)
def fork_server(temporary_folder, shortcuts_taken):
    global _fork_server
    with contextlib.closing(ForkServer()) as _fork_server:
        yield
    _fork_server = None


@contextlib.contextmanager
def running(*words, env=None, **options):
    """A command that ends with the block. Its unread log shows if the test fails, with its stacks if it was stuck."""
    environment = {**(env or os.environ), "PYTHONFAULTHANDLER": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, words)], env=environment, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(120)
            finally:
                process.send_signal(signal.SIGABRT)
                if not process.stderr.closed:
                    print(*words, process.communicate(timeout=60)[1], file=sys.stderr)


def run(*words, status=0, **options):
    words = list(map(str, words))
    done = _fork_server and _DAEMONS.isdisjoint(words[:1]) and _fork_server.run(words, **options)
    done = done or subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*words, **options):
    return json.loads(run(*words, "--json", **options).stdout)


def read_until(stream, text):
    line = ""
    for line in stream:
        print(line, end="", file=sys.stderr)
        if text in line:
            return line
    raise AssertionError(f"the output ended with {line!r}, and without {text!r}")


def free_port():
    """Between Ray's ports and those that the system hands out, so that nothing takes it while its server is down."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20_000 + secrets.randbelow(12_000))) as probe,
        ):
            return probe.getsockname()[1]


def farm_process(home):
    return psutil.Process(json.loads((home / "tunefarm.db.lock").read_text())["pid"])


def process_tree(process):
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
        yield lambda *words, **options: cleanup.enter_context(running(*words, **options))
