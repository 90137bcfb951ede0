"""Joins many small writes of one kind, so that they share their statements."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from sqlalchemy import Connection

from tunefarm_tracker.store.database import Database, settle

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """An item joins the batch that waits for the writer, if there is one. So it is never behind a later write."""

    def __init__(self, database: Database, write: Callable[[Connection, Sequence[Item]], Sequence[Result]]) -> None:
        self._database, self._write, self._lock = database, write, threading.Lock()
        self._open: tuple[list[Item], list[asyncio.Future[Result]]] | None = None

    def add(self, item: Item, linger_s: float = 0.0) -> asyncio.Future[Result]:
        """Answers after the commit, as `Database.write` does. A new batch takes more items for at least `linger_s`."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        with self._lock:
            if self._open is None:
                items, futures = self._open = [], []
                write = self._database.write(self._run, items, time.monotonic() + linger_s)
                write.add_done_callback(lambda done: self._answer(done, futures))
            self._open[0].append(item)
            self._open[1].append(future)
        return future

    def _run(self, connection: Connection, items: list[Item], open_until: float) -> Sequence[Result]:
        if (left_s := open_until - time.monotonic()) > 0:
            time.sleep(left_s)
        with self._lock:
            if self._open and self._open[0] is items:
                self._open = None
        return self._write(connection, items)

    def _answer(self, write: asyncio.Future[Sequence[Result]], futures: list[asyncio.Future[Result]]) -> None:
        with self._lock:
            if self._open and self._open[1] is futures:  # The store was away, so it never ran.
                self._open = None
        for place, future in enumerate(futures):
            settle(future, write.exception() or write.result()[place])
