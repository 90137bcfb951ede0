"""Other programs that tests need, and waiting for things to happen."""

import shutil
import time

import pytest


def need(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def until(condition, seconds=120):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.03)
    return value
