"""Looks kernels up and tunes them in a thread of its own, so that no call of a model waits for the farm."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable

from tunefarm.core.errors import TunefarmError
from tunefarm.pytorch.state import STATE

log = logging.getLogger("tunefarm")


class Background:
    """Each task is run once until the next `refresh`. The thread never keeps the process from ending."""

    def __init__(self) -> None:
        self._lock, self._running = threading.Lock(), False
        self._waiting = deque[Callable[[], object]]()
        self._asked = set[Hashable]()

    def take_new(self, key: Hashable) -> bool:
        """Whether nothing has been asked for under this key before."""
        with self._lock:
            new = (key, STATE.refreshes) not in self._asked
            self._asked.add((key, STATE.refreshes))
        return new

    def add(self, task: Callable[[], object]) -> None:
        with self._lock:
            self._waiting.append(task)
            if not self._running:
                self._running = True
                threading.Thread(target=self._work, name="tunefarm", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                self._running = bool(self._waiting)
                if not self._running:
                    return
                task = self._waiting.popleft()
            try:
                task()
            except TunefarmError as error:
                log.warning("tunefarm got no kernels in the background, so PyTorch goes on serving: %s", error)
            except Exception:
                log.exception("tunefarm met a bug in the background; please report it")


def _reset_after_fork() -> None:
    """A forked child has no such thread, so its plans must ask again for what they lack."""
    vars(BACKGROUND).update(vars(Background()))
    STATE.arrivals += 1


BACKGROUND = Background()
os.register_at_fork(after_in_child=_reset_after_fork)
