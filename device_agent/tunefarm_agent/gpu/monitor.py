"""Notices when a GPU is throttled or shared, and decides whether to time it all the same."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Callable
from enum import StrEnum

from tunefarm.core.errors import InputError
from tunefarm_agent.gpu.nvml import POWER_CAP, SLOWDOWNS, THERMAL_LIMIT, Nvml
from tunefarm_agent.timing import Sampler

_PAUSES_S = (0.01, 0.03, 0.1, 0.3, 1.0)
_RECENT_SAMPLES = 64
_IDLE_PERCENT = 2
_SETTLE_S = 2.5  # NVML averages utilisation over periods of up to a second, so our own work can show for two.
_SUSPECT_SLOWDOWN = 1.15
_TRUST_S, _LONG_TRUST_S = 10.0, 60.0
_OVERRIDE = "to time it as it is, set TUNEFARM_IF_BUSY=time on its host"


class BusyError(Exception):
    """The GPU is throttled or shared. No kernel is at fault, and the trial should be run again later."""


class IfBusy(StrEnum):
    """What to do with a GPU that stays throttled or shared."""

    WAIT = "wait"
    AUTO = "auto"
    TIME = "time"

    @classmethod
    def chosen(cls, flag: str | None = None) -> "IfBusy":
        word = flag or os.environ.get("TUNEFARM_IF_BUSY") or cls.AUTO
        if word.lower() not in tuple(cls):
            raise InputError(f"{'--if-busy' if flag else 'TUNEFARM_IF_BUSY'} is {word[:40]!r}; use wait, auto or time")
        return cls(word.lower())


# The lasting slowdowns at which a GPU is timed, and the utilisation by others beside which it is.
_ACCEPTED = {
    IfBusy.WAIT: (POWER_CAP, _IDLE_PERCENT),
    IfBusy.AUTO: (POWER_CAP | THERMAL_LIMIT, 10),
    IfBusy.TIME: (sum(SLOWDOWNS), 100),
}


class BaselineTracker:
    """Tracks the baseline's time. Another process on the GPU slows it, even one that NVML does not list."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._fastest_us = clock, math.inf
        self._cleared_us = self._cleared_until = 0.0

    def has_slowed(self, baseline_us: float | None) -> bool:
        usual_us = self._cleared_us if self._clock() < self._cleared_until else self._fastest_us
        return (baseline_us or 0) > _SUSPECT_SLOWDOWN * usual_us

    def note(self, baseline_us: float | None) -> None:
        """Records a time that no tenant slowed. A slow one stays cleared for a while, since a card's clock swings."""
        if baseline_us and self.has_slowed(baseline_us):
            self._cleared_us, self._cleared_until = baseline_us, self._clock() + _LONG_TRUST_S
        self._fastest_us = min(self._fastest_us, baseline_us or math.inf)


class Monitor:
    def __init__(
        self,
        nvml: Nvml,
        if_busy: IfBusy = IfBusy.AUTO,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._nvml, self._if_busy, self._clock, self._sleep = nvml, if_busy, clock, sleep
        self._accepted_slowdowns, self._accepted_percent = _ACCEPTED[if_busy]
        self._throttled: deque[bool] = deque(maxlen=_RECENT_SAMPLES)
        self._lasting = self._in_samples = 0
        """These are the slowdowns at which the GPU is being timed, and those that the latest samples met."""
        self._processes, self._others_percent, self._others = 0, 0, ""
        self._cleared_at: float | None = None
        self._sampled_at = -math.inf

    def unthrottled(self, kernel: Sampler) -> Sampler:
        """Takes a throttled sample again, after ever longer pauses, until the slowdown proves to be lasting."""

        def sample(repeats: int) -> float:
            while True:
                latency_us, reasons = kernel(repeats), self._nvml.slowdowns()
                self._sampled_at = self._clock()
                self._throttled.append(bool(new := reasons & ~self._lasting))
                if new and sum(self._throttled) > len(_PAUSES_S):
                    self._accept(new)
                elif new:
                    if new != POWER_CAP:  # A rest would lift the cap, for a speed that cannot be kept up.
                        self._sleep(_PAUSES_S[sum(self._throttled) - 1])
                    continue
                self._in_samples |= reasons
                return latency_us

        return sample

    def survey(self) -> None:
        """Looks for a tenant that would slow even a workload's first baseline. `require_exclusive` then refuses it.

        A look must wait for our own work to fade, so workloads that come in a row share one for a while.
        """
        if self._clock() > self._sampled_at + _SETTLE_S or not self._cleared_within(_LONG_TRUST_S):
            with contextlib.suppress(BusyError):
                self._look(suspect=False)

    def require_exclusive(self, suspect: bool = False) -> None:
        """Raises if another process is running kernels, and not if it only holds a context. Call it while idle.

        A look takes seconds. Unless times are `suspect`, one is taken only now and then, if another process is known.
        """
        processes = self._nvml.processes()
        alone = processes <= 1 and not self._others and self._cleared_at is not None
        if suspect or not (alone or (processes == self._processes and self._cleared_within(_TRUST_S))):
            self._look(suspect)

    def take_conditions(self) -> str:
        """Says what slowed the samples since the last call. The power cap is no news: some cards always work at it."""
        reasons, self._in_samples = self._in_samples & ~POWER_CAP, 0
        causes = [*(text for bit, text in SLOWDOWNS.items() if reasons & bit), *filter(None, [self._others])]
        return f"timed while the GPU was slowed by {' and '.join(causes)}" if causes else ""

    def _accept(self, reasons: int) -> None:
        self._throttled.clear()
        if refused := reasons & ~self._accepted_slowdowns:
            cause = next(text for bit, text in SLOWDOWNS.items() if refused & bit)
            raise BusyError(f"the GPU is slowed by {cause}; {_OVERRIDE}")
        self._lasting |= reasons

    def _cleared_within(self, seconds: float) -> bool:
        return self._cleared_at is not None and self._clock() < self._cleared_at + seconds

    def _look(self, suspect: bool) -> None:
        self._cleared_at, self._processes, percent = None, self._nvml.processes(), self._settled_percent()
        if percent is None:  # An idle tenant cannot then be told from a working one, but by our own times.
            shared = self._processes > 1
            if shared and (self._if_busy is IfBusy.WAIT or (suspect and self._if_busy is IfBusy.AUTO)):
                raise BusyError(f"another process is using the GPU; {_OVERRIDE}")
            self._others = "any work of another process that is on it" if shared else ""
        elif percent > self._accepted_percent:
            raise BusyError(f"another process is using the GPU ({percent}% busy); {_OVERRIDE}")
        else:
            self._others_percent = percent if percent > _IDLE_PERCENT else 0
            self._others = f"other work ({percent}% busy)" if self._others_percent else ""
        self._cleared_at = self._clock()

    def _settled_percent(self) -> int | None:
        """Waits for our own work to fade from the utilisation, which is soon over if it falls to what it was before."""
        give_up, least = self._clock() + _SETTLE_S, 100
        while (percent := self._nvml.busy_percent()) is not None:
            if percent <= self._others_percent + _IDLE_PERCENT:
                return min(percent, self._others_percent)
            least = min(least, percent)
            if self._clock() > give_up:
                return least
            self._sleep(0.05)
        return None
