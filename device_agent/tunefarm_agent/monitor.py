"""Notices when a GPU's times cannot be trusted: it is throttled, or another process is using it."""

import contextlib
import ctypes
import time
from collections.abc import Callable

from tunefarm_agent.timing import Sampler

POWER_CAP = 0x4
SLOWDOWNS = {
    0x8: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power brake",
    POWER_CAP: "its power cap",
}
_CLOCKS = {"sm": 1, "memory": 2}
_PAUSES_S = (0.01, 0.03, 0.1, 0.3, 1.0)
_IDLE_PERCENT = 2
_SETTLE_S = 2.5  # NVML averages utilisation over periods of up to a second, so our own work can show for two.
_SUSPECT_SLOWDOWN = 1.15
_TRUST_S = 10.0


class BusyError(Exception):
    """The GPU is throttled or shared. No kernel is at fault, and the trial should be run again later."""


class Nvml:
    """Reads a GPU's state through NVML. Every reading is 0 where NVML is missing or refuses."""

    def __init__(self, bus_id: bytes) -> None:
        self._library, self._handle = None, ctypes.c_void_p()
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL("libnvidia-ml.so.1")
            if not (
                library.nvmlInit_v2() or library.nvmlDeviceGetHandleByPciBusId_v2(bus_id, ctypes.byref(self._handle))
            ):
                self._library = library

    def slowdowns(self) -> int:
        reasons = ctypes.c_uint64()
        self._call("nvmlDeviceGetCurrentClocksThrottleReasons", ctypes.byref(reasons))
        return reasons.value & sum(SLOWDOWNS)

    def processes(self) -> int:
        count = ctypes.c_uint()  # Asked with no room, it says how many there are.
        self._call("nvmlDeviceGetComputeRunningProcesses_v3", ctypes.byref(count), None)
        return count.value

    def busy_percent(self) -> int:
        rates = (ctypes.c_uint * 2)()
        self._call("nvmlDeviceGetUtilizationRates", rates)
        return int(rates[0])

    def temperature_celsius(self) -> int:
        return self._reading("nvmlDeviceGetTemperature", 0)

    def clocks_mhz(self) -> dict[str, int]:
        return {name: mhz for name, kind in _CLOCKS.items() if (mhz := self._reading("nvmlDeviceGetClockInfo", kind))}

    def driver_version(self) -> str:
        text = ctypes.create_string_buffer(80)
        if function := getattr(self._library, "nvmlSystemGetDriverVersion", None):
            function(text, len(text))
        return text.value.decode(errors="replace")

    def _reading(self, name: str, which: int) -> int:
        value = ctypes.c_uint()
        self._call(name, which, ctypes.byref(value))
        return value.value

    def _call(self, name: str, *arguments: object) -> None:
        if function := getattr(self._library, name, None):
            function(self._handle, *arguments)


class BaselineTracker:
    """Tracks the baseline's usual time. Another process on the GPU slows it, even one that NVML does not list."""

    def __init__(self) -> None:
        self._usual_us: float | None = None

    def has_slowed(self, baseline_us: float | None) -> bool:
        return bool(baseline_us and self._usual_us and baseline_us > _SUSPECT_SLOWDOWN * self._usual_us)

    def note(self, baseline_us: float | None) -> None:
        """Records a time taken on an unshared GPU, so that a slowdown of the card's own is looked into only once."""
        if baseline_us and (self.has_slowed(baseline_us) or baseline_us < (self._usual_us or float("inf"))):
            self._usual_us = baseline_us


class Monitor:
    def __init__(
        self, nvml: Nvml, clock: Callable[[], float] = time.monotonic, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self._nvml, self._clock, self._sleep = nvml, clock, sleep
        self._tolerated, self._quiet = 0, (1, 0.0)

    def unthrottled(self, kernel: Sampler) -> Sampler:
        """Takes a throttled sample again, after ever longer pauses."""

        def sample(repeats: int) -> float:
            for pause_s in _PAUSES_S:
                latency_us = kernel(repeats)
                if not (reasons := self._nvml.slowdowns() & ~self._tolerated):
                    return latency_us
                if reasons != POWER_CAP:  # A rest would lift the cap, for a speed that cannot be kept up.
                    self._sleep(pause_s)
            if reasons != POWER_CAP:
                raise BusyError(
                    f"the GPU is slowed by {next(text for bit, text in SLOWDOWNS.items() if reasons & bit)}"
                )
            self._tolerated = POWER_CAP  # Some cards, such as a T4, always work at their cap.
            return latency_us

        return sample

    def require_exclusive(self, suspect: bool = False) -> None:
        """Raises if another process is running kernels, and not if it only holds a context. Call it while idle.

        The check takes seconds. Unless times are `suspect`, it runs only now and then, if NVML lists another process.
        """
        processes, give_up = self._nvml.processes(), self._clock() + _SETTLE_S
        trusted = processes <= 1 or (processes == self._quiet[0] and self._clock() < self._quiet[1])
        if trusted and not suspect:
            return
        while self._nvml.busy_percent() > _IDLE_PERCENT:
            if self._clock() > give_up:
                raise BusyError("another process is using the GPU")
            self._sleep(0.05)
        self._quiet = processes, self._clock() + _TRUST_S
