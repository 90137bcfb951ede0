"""A GPU's state as NVML reports it: what slows it, who uses it, its heat and its clocks."""

import contextlib
import ctypes

POWER_CAP, THERMAL_LIMIT = 0x4, 0x20
"""At these two the driver lowers the clock in small steps. The other slowdowns halve it, or worse."""
SLOWDOWNS = {
    0x8: "a hardware slowdown",
    0x40: "overheating",
    0x80: "the power brake",
    THERMAL_LIMIT: "its thermal limit",
    POWER_CAP: "its power cap",
}
_CLOCKS = {"sm": 1, "memory": 2}
_PROCESS_LISTS = ("nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetMPSComputeRunningProcesses_v3")
_INSUFFICIENT_SIZE = 7
_NO_FUNCTION = 13


class Nvml:
    """A reading is 0 where NVML is missing or refuses, unless its method says otherwise."""

    def __init__(self, bus_id: bytes, uuid: str = "") -> None:
        """A MIG instance shares its bus id with the whole card, so it is known by its UUID."""
        self._library, self._card, self._instance = None, ctypes.c_void_p(), ctypes.c_void_p()
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL("libnvidia-ml.so.1")
            if library.nvmlInit_v2() or library.nvmlDeviceGetHandleByPciBusId_v2(bus_id, ctypes.byref(self._card)):
                return
            self._library, as_instance = library, f"MIG-{uuid.removeprefix('GPU-')}".encode()
            if not uuid or self._call("nvmlDeviceGetHandleByUUID", as_instance, ctypes.byref(self._instance)):
                self._instance = self._card

    def slowdowns(self) -> int:
        reasons = ctypes.c_uint64()
        if self._call("nvmlDeviceGetCurrentClocksEventReasons", self._card, ctypes.byref(reasons)):
            self._call("nvmlDeviceGetCurrentClocksThrottleReasons", self._card, ctypes.byref(reasons))  # Its old name.
        return reasons.value & sum(SLOWDOWNS)

    def processes(self) -> int:
        """Counts those with a context here, this one too. MPS's clients share its server's, and have their own list."""
        counts = [0]
        for name in _PROCESS_LISTS:
            count = ctypes.c_uint()  # Asked with no room, it says how many there are.
            if self._call(name, self._instance, ctypes.byref(count), None) == _INSUFFICIENT_SIZE:
                counts.append(count.value)
        return max(counts)

    def busy_percent(self) -> int | None:
        """Returns None if it is not known, as under MIG."""
        rates = (ctypes.c_uint * 2)()
        return None if self._call("nvmlDeviceGetUtilizationRates", self._card, rates) else int(rates[0])

    def temperature_celsius(self) -> int:
        return self._reading("nvmlDeviceGetTemperature", 0)

    def clocks_mhz(self) -> dict[str, int]:
        return {name: mhz for name, kind in _CLOCKS.items() if (mhz := self._reading("nvmlDeviceGetClockInfo", kind))}

    def driver_version(self) -> str:
        text = ctypes.create_string_buffer(80)
        self._call("nvmlSystemGetDriverVersion", text, len(text))
        return text.value.decode(errors="replace")

    def _reading(self, name: str, which: int) -> int:
        value = ctypes.c_uint()
        self._call(name, self._card, which, ctypes.byref(value))
        return value.value

    def _call(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, name, None)
        return int(function(*arguments)) if function else _NO_FUNCTION
