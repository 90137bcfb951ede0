"""A job's progress on standard error: a live bar on a terminal, and a line now and then in a pipe."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tunefarm.cli.display import say
from tunefarm.core.host.logs import printable
from tunefarm.core.reports import ENDED_STATES, JobInfo
from tunefarm.core.wording import duration

INTERRUPTED = 130
"""This is the exit status of a command that was interrupted as it followed its jobs."""
_LINE_EVERY_S = 2.0


def status_line(info: JobInfo) -> str:
    done = sum(info.outcomes.values())
    parts = [f"{done}/{info.trials} trials" if info.trials else f"{done} trials"]
    if failed := done - info.outcomes.get("ok", 0):
        parts.append(f"{failed} failed")
    if info.best:
        speed = f", {info.best.gflops:.4g} GFLOP/s" if info.best.gflops else ""
        parts.append(f"fastest trial {duration(info.best.latency_us)}{speed}")
    return " · ".join(filter(None, [*(parts if done or not info.message else []), info.message]))


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[JobInfo], None]]:
    if not sys.stderr.isatty():
        yield _Lines().show
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=None)

        def show(info: JobInfo) -> None:
            spent = [
                sum(info.outcomes.values()) / (info.trials or float("inf")),
                info.spent_s / (info.seconds or float("inf")),
            ]
            text = printable(f"job {info.job} · {status_line(info)}")
            bar.update(
                task,
                description=text,
                completed=min(0.99, max(spent)),
                total=1 if info.trials or info.seconds else None,
            )

        yield show


class _Lines:
    def __init__(self) -> None:
        self._line, self._message, self._shown = "", "", 0.0

    def show(self, info: JobInfo) -> None:
        line, due = status_line(info), time.monotonic() - self._shown > _LINE_EVERY_S
        if info.state not in ENDED_STATES and line != self._line and (due or info.message != self._message):
            self._line, self._message, self._shown = line, info.message, time.monotonic()
            say(f"job {info.job}: {line}")
