"""Waits for an embedded farm to go."""

import time

from tunefarm.core.host.home import database_in
from tunefarm.core.host.ownership import find_owner


def await_exit(state):
    while find_owner(database_in(state)):
        time.sleep(0.1)
    time.sleep(3)  # For Ray's processes to end.
