"""The lease loop: join a tracker, then trade results for work until told to stop."""

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from tunefarm.core.errors import AccessDeniedError, TunefarmError, UnreachableError
from tunefarm.core.host.logs import about
from tunefarm.wire.channel import CALL_TIMEOUT_S, Channel, SessionOverError
from tunefarm.wire.messages import write_registration, write_target
from tunefarm_agent.devices import LocalDevice
from tunefarm_agent.replay import ReplayRunner
from tunefarm_agent.sandbox import AbandonedError, Sandbox
from tunefarm_agent.trials import TrialRunner
from tunefarm_api.v1 import fleet_pb2
from tunefarm_api.v1.fleet_pb2_grpc import FleetStub

log = logging.getLogger(__name__)
Reply = TypeVar("Reply")

_POLL_S = 5.0
_RETRY_S = 0.5
_BUILD_TIMEOUT_S = 90.0
_LEAVE_TIMEOUT_S = 2.0


class Agent:
    def __init__(self, address: str, find_token: Callable[[], str | None], device: LocalDevice) -> None:
        """`find_token` is asked until it has one, since a tracker that starts later may be the one to make it."""
        self._channel, self._find_token, self.device = Channel(address, find_token()), find_token, device
        self.joined = threading.Event()
        self._stopping, self._lease_unwanted = threading.Event(), threading.Event()
        self._session, self._lease_token, self._heartbeat_s = "", "", _RETRY_S
        self._failing_step, self._worked, self._leased = "", time.monotonic(), -math.inf
        self.busy_s, self._slowed = 0.0, False
        self.outcomes: Counter[str] = Counter()

    @property
    def in_fleet(self) -> bool:
        return bool(self._session) and not self._failing_step

    @property
    def idle_s(self) -> float:
        """The seconds since the agent last had work for a job."""
        return max(0.0, time.monotonic() - self._worked)

    def run(self) -> None:
        """Works until `stop` is called. It outlasts a tracker's outage, and raises errors that waiting cannot fix."""
        ended = threading.Event()
        heartbeat = threading.Thread(target=self._send_heartbeats, args=(ended,), name="heartbeat", daemon=True)
        heartbeat.start()
        try:
            with about(device=self.device.description.id), contextlib.closing(self._sandbox()) as sandbox:
                while not self._stopping.is_set():
                    with contextlib.suppress(SessionOverError, AbandonedError):
                        self._serve(self._join(sandbox), sandbox)
                    self._stopping.wait(_RETRY_S)
        finally:
            ended.set()
            heartbeat.join()
            self._channel.close()

    def _sandbox(self) -> Sandbox:
        return Sandbox(self.device.description.target.kind, self.device.ordinal or 0, self.device.if_busy)

    def stop(self) -> None:
        """Stops the agent, from any thread. Finished trials are reported, and the rest of the lease goes back."""
        self._stopping.set()
        self._channel.close()

    def _join(self, sandbox: Sandbox) -> TrialRunner | ReplayRunner:
        device, replayed = self.device.description, self.device.replayed
        self._lease_unwanted.clear()
        runner = ReplayRunner(replayed, self._abandon) if replayed else self._tested_runner(sandbox)
        registration = write_registration(device)
        registration.choices = replayed.recording.problem.choices if replayed else b""
        reply = self._retry("registering", lambda: self._channel.call(FleetStub, "Register", registration))
        self._session, self._heartbeat_s = reply.session, reply.heartbeat_s
        log.info("joined %s as %s (%s)", self._channel.address.place, device.id, device.target.name)
        self.joined.set()
        return runner

    def _tested_runner(self, sandbox: Sandbox) -> TrialRunner:
        request = fleet_pb2.GetSelfTestRequest(target_json=write_target(self.device.description.target))
        self_test = self._retry(
            "connecting", lambda: self._channel.call(FleetStub, "GetSelfTest", request, timeout_s=_BUILD_TIMEOUT_S)
        )
        runner = TrialRunner(sandbox, self.device, self_test, self._abandon, self._fetch)
        runner.check_device()
        if self.device.exclusive:
            sandbox.close()
        return runner

    def _fetch(self, digest: str) -> bytes:
        request = fleet_pb2.GetChunkRequest(session=self._session, sha256=digest)
        return bytes(self._channel.call(FleetStub, "GetChunk", request, timeout_s=_BUILD_TIMEOUT_S).content)

    def _abandon(self) -> bool:
        return self._stopping.is_set() or self._lease_unwanted.is_set()

    def _serve(self, runner: TrialRunner | ReplayRunner, sandbox: Sandbox) -> None:
        request, job = fleet_pb2.SyncRequest(session=self._session, wait_s=_POLL_S), ""
        try:
            while True:
                reply = self._retry(
                    "asking for work",
                    lambda: self._channel.call(FleetStub, "Sync", request, timeout_s=_POLL_S + CALL_TIMEOUT_S),
                )
                if reply.recorded:
                    with about(job=job, trials=list(reply.recorded)):
                        log.debug("the tracker has recorded the results")
                request.report.CopyFrom(fleet_pb2.Report(lease_token=reply.lease.token))
                if reply.work_coming:
                    self._worked = time.monotonic() + _POLL_S
                if reply.lease.token:
                    with about(job=(job := reply.lease.job)):
                        self._work(runner, reply.lease, request.report)
                if self._should_let_go(reply):
                    sandbox.close()
        finally:
            self._session = self._lease_token = ""
            request.leaving = True
            last_channel = Channel(str(self._channel.address), self._channel.token)  # Ours may have been closed.
            with contextlib.closing(last_channel), contextlib.suppress(TunefarmError):
                last_channel.call(FleetStub, "Sync", request, timeout_s=_LEAVE_TIMEOUT_S)

    def _should_let_go(self, reply: fleet_pb2.SyncResponse) -> bool:
        """An idle agent keeps no context on a GPU. One that admits a single process is free before a job has ended."""
        if reply.lease.token:
            return self.device.exclusive and (reply.lease.final_round or not reply.lease.job)
        return self.device.ordinal is not None and (self.device.exclusive or not reply.work_coming)

    def _work(self, runner: TrialRunner | ReplayRunner, lease: fleet_pb2.Lease, report: fleet_pb2.Report) -> None:
        self._lease_unwanted.clear()
        self._lease_token, self._leased = lease.token, time.monotonic()
        self._worked = math.inf if lease.job else self._worked
        runner.run(lease, report)
        self._lease_token, self._worked = "", min(self._worked, time.monotonic())
        self.busy_s += time.monotonic() - self._leased
        if lease.job and not lease.final_round:
            self.outcomes.update(result.outcome for result in report.results.values())
        if report.failure or report.busy:
            log.warning("handing work back: %s", report.failure or report.busy)
        for conditions in (result.message for result in report.results.values() if result.samples_us):
            if conditions and not self._slowed:
                log.warning("%s; pass --if-busy wait to wait instead", conditions)
            self._slowed = bool(conditions)

    def _retry(self, step: str, call: Callable[[], Reply]) -> Reply:
        while not self._stopping.is_set():
            try:
                reply = call()
            except UnreachableError as error:
                if step != self._failing_step and not self._stopping.is_set():
                    log.warning("%s: %s. Retrying until it answers.", step, error)
                self._failing_step = step
                self._stopping.wait(_RETRY_S)
            except AccessDeniedError as error:
                if self._channel.token or not (token := self._find_token()):
                    raise AccessDeniedError(f"{step}: {error}") from None
                self._channel.token = token
            else:
                self._failing_step = ""
                return reply
        raise AbandonedError

    def _until_heartbeat_s(self) -> float:
        """A short lease needs none, since the call that took it has just shown that the agent lives."""
        return max(0.0, self._leased + self._heartbeat_s - time.monotonic())

    def _send_heartbeats(self, ended: threading.Event) -> None:
        while not ended.wait(self._until_heartbeat_s() or self._heartbeat_s):
            if self._until_heartbeat_s():
                continue
            if not (token := self._lease_token):
                continue  # An agent with no lease is waiting in Sync, which shows as well that it lives.
            request = fleet_pb2.HeartbeatRequest(session=self._session)
            try:
                reply = self._channel.call(FleetStub, "Heartbeat", request, timeout_s=2 * self._heartbeat_s)
            except SessionOverError:
                reply = fleet_pb2.HeartbeatResponse()
            except TunefarmError:
                continue
            if reply.wanted_lease != token == self._lease_token:
                self._lease_unwanted.set()
