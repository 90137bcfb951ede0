"""Fails a test that is stuck, with every thread's stack, and lets the others go on."""

import faulthandler
import signal
import sys

import pytest

_LIMIT_S = 420  # Several times the longest test. It judges no speed.
_AGAIN_S = 130  # Clearing up may be stuck too.


def _give_up(*_):
    faulthandler.dump_traceback(sys.__stderr__)
    pytest.fail(f"still running after {_LIMIT_S} s")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, _LIMIT_S, _AGAIN_S)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call
