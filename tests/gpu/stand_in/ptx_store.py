"""Keeps the PTX of every cubin that NVRTC builds, since the stand-in driver is given cubins and can run only PTX."""

import ctypes
import hashlib
import os
import struct
import tempfile
from pathlib import Path


def _path(cubin):
    """`cubin` is bytes or an address. Its ELF header says where it ends."""
    header = ctypes.string_at(cubin, 64)
    if header[:4] != b"\x7fELF":
        return None
    program_at, sections_at = struct.unpack_from("<QQ", header, 32)
    digest = hashlib.sha256(ctypes.string_at(cubin, max(program_at, sections_at))).hexdigest()
    return Path(os.environ["CUDA_STAND_IN_FOLDER"], f"{digest}.ptx")


def keeping(compile):
    def compile_and_keep(self, *arguments):
        compiled = compile(self, *arguments)
        if compiled.cubin:
            with tempfile.NamedTemporaryFile("w", dir=os.environ["CUDA_STAND_IN_FOLDER"], delete=False) as file:
                file.write(compiled.ptx)
            Path(file.name).replace(_path(compiled.cubin))
        return compiled

    return compile_and_keep


def ptx_of(address):
    path = _path(address)
    return path.read_text() if path and path.exists() else None
