"""Runs any number of jobs, with few of them open at a time, and leaves none behind if it is cut short."""

import contextlib
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tunefarm.client.jobs import Job, Progress
from tunefarm.core.errors import AccessDeniedError, TunefarmError, UnreachableError
from tunefarm.core.reports import ENDED_STATES, JobFailedError, JobInfo

Key = TypeVar("Key")
Start = Callable[[], Job]
"""Submits a job. Calling it again gives the same job."""

MAX_OPEN = 64
SEARCHING_AT_ONCE = 16
"""A tracker lets at least this many of a submitter's jobs search at once. The rest spend their seconds later."""
_POLL_S = 0.25
_MAX_POLLED = 16


@dataclass(eq=False)
class _Open(Generic[Key]):
    key: Key
    job: Job
    info: JobInfo


class JobWindow(Generic[Key]):
    def __init__(self, ended: Callable[[Key, JobInfo], None], refused: Callable[[Key, TunefarmError], None]) -> None:
        self._ended, self._refused = ended, refused
        self._open = deque[_Open[Key]]()
        self._next: tuple[Key, Start] | None = None
        self._unanswered = False
        """Whether the tracker may have taken the next job without our knowing."""
        self._full, self._turn = False, 0
        self.outcomes = Counter[str]()
        """These count the trials of the jobs that have ended."""
        self.spent_s = 0.0
        self.cancelled = False
        """Once any of the jobs is cancelled, no more are started. So `cancel --all` stops all of the work."""

    def run(self, starts: Iterable[tuple[Key, Start]], progress: Progress, max_open: int = MAX_OPEN) -> None:
        """`progress` is given the oldest open job, with the trials and the time of all."""
        waiting = iter(starts)
        try:
            while self._fill(waiting, max_open):
                self._poll(progress)
        except BaseException:
            self._cancel()
            raise

    def _fill(self, waiting: Iterator[tuple[Key, Start]], max_open: int) -> bool:
        """Starts jobs while there is room, and says whether any is open."""
        while len(self._open) < max_open and not self._full and (self._unanswered or not self.cancelled):
            if not (upcoming := self._next or next(waiting, None)):
                break
            self._next, self._unanswered = upcoming, True
            key, start = upcoming
            try:
                job = start()
            except UnreachableError:
                if self._open:  # Waiting for them gives up on a tracker that stays away.
                    break
                self._unanswered = False
                raise
            except TunefarmError as error:
                self._unanswered = False
                if type(error) is TunefarmError and self._open:  # It may be the submitter's limit: wait for room.
                    self._full = True
                    break
                self._next = None
                self._refused(key, error)
            else:
                self._open.append(own := _Open(key, job, job._info))
                self._next, self._unanswered = None, False
                self._note(own)
        return bool(self._open)

    def _poll(self, progress: Progress) -> None:
        """Waits for the oldest job, and asks after some of the others, in turn."""
        (first, *others), started = self._open, time.monotonic()
        with contextlib.suppress(TimeoutError, JobFailedError):
            first.job.wait(_POLL_S)
        self._turn = self._turn if self._turn < len(others) else 0
        polled, self._turn = [first, *others[self._turn : self._turn + _MAX_POLLED]], self._turn + _MAX_POLLED
        with contextlib.suppress(UnreachableError):
            for own in polled:
                own.info = own.job.info()
                self._note(own)
        if not first.info.message.startswith(("waiting", "starting")):
            self.spent_s += time.monotonic() - started
        outcomes = sum((Counter(own.info.outcomes) for own in self._open), self.outcomes)
        oldest = self._open[0] if self._open else first
        progress(replace(oldest.info, outcomes=outcomes, best=None, spent_s=self.spent_s))

    def _note(self, own: _Open[Key]) -> None:
        if own.info.state in ENDED_STATES:
            self._open.remove(own)
            self._full = False
            self.outcomes.update(own.info.outcomes)
            self.cancelled |= own.info.state == "cancelled"
            self._ended(own.key, own.info)

    def _cancel(self) -> None:
        try:
            if self._next and self._unanswered:
                with contextlib.suppress(TunefarmError):
                    job = self._next[1]()
                    self._open.append(_Open(self._next[0], job, job._info))
            for own in list(reversed(self._open)):  # The newest first, or each would start as an older one ends.
                own.info = own.job.cancel()
                self._note(own)
        except (UnreachableError, AccessDeniedError):
            pass
        finally:
            if self._open:
                left = f"{len(self._open)} of its jobs could not be cancelled; `tunefarm cancel --all` stops them"
                warnings.warn(left, stacklevel=1)
