"""Whether a device may take work, and what a check with a known kernel changes about that. It does no I/O."""

from dataclasses import dataclass, replace

from tunefarm.core.backends import Backend
from tunefarm.core.trial import Measurement, Outcome

MAX_STRIKES = 3
_UNFINISHED = (Outcome.RUN_TIMEOUT, Outcome.LOST)  # An overloaded host gives these too.


@dataclass(frozen=True)
class DeviceHealth:
    token: str = ""
    """This is the id of the token that registered the device."""
    drained: bool = False
    quarantine: str = ""
    """This says why the device is quarantined, and is empty if it is not."""
    baseline_us: float | None = None
    baseline_for: str = ""
    """This names the driver and the binary that the baseline holds for."""
    strikes: int = 0
    """This counts the checks in a row that were far from the baseline: above 0 if slower, below if faster."""
    sound_unix_s: float = 0.0
    """The device last passed a check at this stamp of the store's."""

    @property
    def takes_work(self) -> bool:
        return not (self.drained or self.quarantine or self.strikes > 0)

    @property
    def note(self) -> str:
        return self.quarantine or ("it ran slowly, and is being checked again" if self.strikes > 0 else "")


def after_check(
    before: DeviceHealth, result: Measurement, setting: str, backend: Backend, stamp: float, contention: float = 1.0
) -> DeviceHealth:
    """Applies a check. `setting` names the driver and binary. The fastest sample counts, as noise only adds time.

    `contention` is the slowdown that other work on the device's host accounts for.
    """
    if not result.samples_us:
        why = f"a known-good kernel gave {result.outcome}: {result.message[:200]}"
        return _struck(before, why) if result.outcome in _UNFINISHED else replace(before, quarantine=why)
    latency_us, tolerance = min(result.samples_us), backend.drift_tolerance
    passed = replace(before, strikes=0, sound_unix_s=stamp)
    if result.message:  # It says that it is hot or shared, so its time shows no drift.
        return passed
    afresh = replace(passed, baseline_us=latency_us, baseline_for=setting)
    if before.baseline_us is None or before.baseline_for != setting:
        return afresh
    ratio = latency_us / before.baseline_us
    if ratio > tolerance * contention:
        return _struck(before, f"a known kernel took {ratio:.2f} times as long as it used to")
    if ratio < 1 / tolerance:  # The baseline was taken on a bad day.
        return afresh if 1 - before.strikes >= MAX_STRIKES else replace(passed, strikes=min(0, before.strikes) - 1)
    return passed


def _struck(before: DeviceHealth, why: str) -> DeviceHealth:
    strikes = max(0, before.strikes) + 1
    quarantine = f"{why}, {strikes} times in a row" if strikes >= MAX_STRIKES else before.quarantine
    return replace(before, strikes=strikes, quarantine=quarantine)
