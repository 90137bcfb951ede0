"""NVRTC through ctypes, which lets versions 12 and 13 live side by side. It needs no GPU, driver or toolkit."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.host.libraries import nvidia_libraries

_COMPILATION_FAILED = 6
_INSTALL = "install tunefarm's cuda extra, or run: pip install 'nvidia-cuda-nvrtc-cu12>=12.4'"


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    """Empty if the source did not compile."""
    ptx: str
    log: str
    symbol: str = ""
    """The mangled name of the kernel that was asked for."""


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        sms = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", sms)
        self.version, self.sms = (major.value, minor.value), frozenset(sms)

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"

    def compile(self, text: str, sm: int, flags: Sequence[str] = (), name: str = "") -> Compiled:
        options = [f"--gpu-architecture=sm_{sm}", "--ptxas-options=-v", *flags]
        options += [] if any(flag.lstrip("-").startswith("std=") for flag in flags) else ["--std=c++17"]
        if self.version >= (12, 9):  # Its cache would start the driver, and a hit would leave out ptxas's report.
            options.append("--no-cache")
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
        try:
            if name:
                self._call("nvrtcAddNameExpression", program, name.encode())
            words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
            status = self._library.nvrtcCompileProgram(program, len(options), words)
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status == _COMPILATION_FAILED:
                return Compiled(b"", "", log)
            if status:
                raise TunefarmError(f"{self} failed with status {status} ({log.strip()[:200]}); {_INSTALL}")
            symbol, ptx = ctypes.c_char_p(), self._fetch(program, "PTX").rstrip(b"\0").decode(errors="replace")
            if name:
                self._call("nvrtcGetLoweredName", program, name.encode(), ctypes.byref(symbol))
            return Compiled(self._fetch(program, "CUBIN"), ptx, log, (symbol.value or b"").decode())
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise TunefarmError(f"{name} failed with status {status}; {_INSTALL}")


@functools.cache
def find_nvrtc(sm: int) -> Nvrtc:
    """Version 12 comes first, since its cubins run on older drivers than 13's do."""
    found = []
    for nvrtc in map(Nvrtc, nvidia_libraries("nvrtc")):
        if sm in nvrtc.sms:
            return nvrtc
        found.append(nvrtc)
    if not found:
        raise InputError(f"compiling for a GPU needs NVRTC on the tracker's host; {_INSTALL} (or use --target cpu)")
    if sm < min(found[0].sms):
        raise InputError(f"{found[0]} cannot build for sm_{sm}: Volta needs CUDA 12; {_INSTALL}")
    raise InputError(f"{found[-1]} is too old for sm_{sm}; install a newer one, as with: pip install nvidia-cuda-nvrtc")
