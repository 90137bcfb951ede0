"""Standard streams that are closed, full, or read by nobody."""

import json
import os
import subprocess

import pytest

from tests.support.commands import COMMAND
from tests.support.farms import TOKEN


@pytest.fixture
def shell(rig):
    def run(line, **pipes):
        done = subprocess.run(
            ["sh", "-c", f'exec "$@" {line}', "sh", *COMMAND],
            env=os.environ | {"TUNEFARM_TRACKER": rig.address, "TUNEFARM_TOKEN": TOKEN},
            text=True,
            timeout=300,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **pipes},
        )
        assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
        return done

    return run


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("jobs --json >&-", "it is closed"),
        ("jobs --json >/dev/full", "No space left on device"),
        ("--version >&- <&-", "it is closed"),
        ("tune --help >/dev/full", "No space left on device"),
    ],
)
def test_a_result_that_cannot_be_written_is_an_error(line, reason, shell):
    done = shell(line)
    assert done.returncode == 1 and f"error: cannot write the result to standard output ({reason})" in done.stderr


def test_a_reader_that_has_left_gets_no_message(shell):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        done = shell("jobs --json", stdout=pipe)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_message_that_cannot_be_written_changes_neither_the_json_nor_the_status(redirection, shell):
    done = shell(f"submit softmax 8 8 --json {redirection}")
    assert (done.returncode, json.loads(done.stdout)["state"]) == (0, "queued")
    done = shell(f"query softmax 8 --json {redirection}")
    assert (done.returncode, done.stdout) == (2, "")


def test_a_closed_standard_input_is_an_empty_one(shell):
    done = shell("query --from - <&-")
    assert done.returncode == 2 and "standard input lists no workload" in done.stderr


def test_a_token_whose_secret_is_lost_is_revoked(rig, shell):
    done = shell("token create --role reader --name lost >/dev/full")
    assert done.returncode == 1 and "is revoked" in done.stderr
    (token,) = [one for one in json.loads(shell("token list --json").stdout)["items"] if one["name"] == "lost"]
    assert token["revoked_unix_s"]
