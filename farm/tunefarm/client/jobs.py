"""A job, as its client follows it."""

import time
from collections.abc import Callable
from dataclasses import replace

from tunefarm.client.session import Session
from tunefarm.core.errors import UnreachableError
from tunefarm.core.reports import ENDED_STATES, JobFailedError, JobInfo, TrialInfo
from tunefarm.wire import messages
from tunefarm.wire.channel import FAILOVER_S
from tunefarm_api.v1 import jobs_pb2
from tunefarm_api.v1.jobs_pb2_grpc import JobsStub

Progress = Callable[[JobInfo], object]

_PROGRESS_S = 0.25
_LONG_POLL_S = 10.0
_PATIENCE_S = 60.0  # Enough for a tracker to restart.


class Job:
    """A job on the farm. `id` is None if the cache had the answer."""

    def __init__(self, session: Session, info: JobInfo) -> None:
        self.id, self._session, self._info = info.job, session, info
        self._unreachable_s = 0.0

    def info(self) -> JobInfo:
        return self._refresh(0, FAILOVER_S)

    def wait(self, timeout: float | None = None, progress: Progress | None = None) -> JobInfo:
        """Waits for the job to end. Raises `JobFailedError`, or `TimeoutError` while the job goes on."""
        give_up = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self._info.state not in ENDED_STATES:
            if progress:
                progress(self._info)
            left_s = give_up - (asked := time.monotonic())
            try:
                self._refresh(max(1e-3, min(left_s, _PROGRESS_S if progress else _LONG_POLL_S)), 0)
                self._unreachable_s = 0.0
            except UnreachableError as error:
                self._unreachable_s += time.monotonic() - asked + _PROGRESS_S
                if self._unreachable_s > _PATIENCE_S:
                    raise UnreachableError(f"{error}; then `tunefarm watch {self.id}` goes on") from None
                self._info = replace(self._info, message="the tracker does not answer; trying again for a minute")
                time.sleep(_PROGRESS_S)
            if left_s <= 0 and self._info.state not in ENDED_STATES:
                raise TimeoutError(f"job {self.id} is still {self._info.state}")
        if self._info.state == "failed":
            raise JobFailedError(self._info)
        return self._info

    def cancel(self) -> JobInfo:
        if self.id:
            self._info = messages.read_job(
                self._session.call(JobsStub, "CancelJob", jobs_pb2.CancelJobRequest(id=self.id))
            )
        return self._info

    def trials(self) -> list[TrialInfo]:
        pages = self._session.pages(JobsStub, "ListTrials", jobs_pb2.ListTrialsRequest(job=self.id or ""))
        return list(map(messages.read_trial, pages)) if self.id else []

    def _refresh(self, wait_s: float, failover_s: float) -> JobInfo:
        if self._info.state not in ENDED_STATES:
            request = jobs_pb2.GetJobRequest(id=self.id or "", wait_s=wait_s)
            self._info = messages.read_job(self._session.call(JobsStub, "GetJob", request, wait_s, failover_s))
        return self._info

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self._info.workload}>"
