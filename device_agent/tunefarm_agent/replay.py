"""A device that answers from a recording. It runs no code."""

import json
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from tunefarm.core.errors import InputError
from tunefarm.core.recording import Recording
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.wire.messages import write_measurement
from tunefarm_api.v1.fleet_pb2 import Lease, Report

_FINAL_SAMPLES = 25
_POLL_S = 0.25


@dataclass(frozen=True)
class Replayed:
    recording: Recording
    delay_s: float = 0.0
    noise: float = 0.0
    """The noise is log-normal, and this is its sigma."""

    def __post_init__(self) -> None:
        if not 0 <= self.delay_s <= 3600:
            raise InputError(f"--replay-delay is {self.delay_s}; give a number of seconds from 0 to 3600")
        if not 0 <= self.noise <= 1:
            raise InputError(f"--replay-noise is {self.noise}; give a share from 0 to 1, such as 0.05 for 5%")


class ReplayRunner:
    def __init__(self, replayed: Replayed, abandon: Callable[[], bool]) -> None:
        self._replayed, self._abandon, self._rng = replayed, abandon, random.Random()

    def run(self, lease: Lease, report: Report) -> None:
        """Answers a lease from the recording. Each trial takes the delay, and so does a whole final round."""
        for number, candidate in enumerate(lease.candidates):
            if not (lease.final_round and number) and not self._wait(min(self._replayed.delay_s, lease.run_limit_s)):
                return
            report.results[candidate.id].CopyFrom(write_measurement(self._answer(candidate.kernel.binary, lease)))

    def _wait(self, seconds: float) -> bool:
        until = time.monotonic() + seconds
        while not self._abandon():
            if (left_s := until - time.monotonic()) <= 0:
                return True
            time.sleep(min(left_s, _POLL_S))
        return False

    def _answer(self, config_json: bytes, lease: Lease) -> Measurement:
        row = self._replayed.recording.find(json.loads(config_json))
        if row is None:
            return Measurement(Outcome.INVALID, message="the recording has no such row")
        if self._replayed.delay_s > lease.run_limit_s:
            message = f"the replay's delay passed the limit of {lease.run_limit_s:.3g} s; raise it with --run-timeout"
            return Measurement(Outcome.RUN_TIMEOUT, message=message)
        if not (latency_us := row.result.latency_us):
            return row.result
        draws = (self._rng.gauss(0, self._replayed.noise) for _ in range(_FINAL_SAMPLES if lease.final_round else 1))
        return Measurement(Outcome.OK, tuple(latency_us * math.exp(draw) for draw in draws))
