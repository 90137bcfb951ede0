"""Compiles a user's CUDA source in a process of its own, which can be limited and killed, as NVRTC cannot."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from tunefarm.core.errors import TunefarmError
from tunefarm.core.host.libraries import nvidia_headers
from tunefarm.kernels.cuda.nvrtc import find_nvrtc

_WIDTHS = {8: "char", 16: "short", 32: "int", 64: "long"}
_INTEGERS = "".join(
    f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n" for bits, kind in _WIDTHS.items()
)
# NVRTC has no C library's headers. What a kernel uses of them is built in, or is given here.
_STAND_INS = {
    **dict.fromkeys(("stdio.h", "stdlib.h", "stddef.h", "string.h", "assert.h", "cuda.h", "cuda_runtime.h"), ""),
    **dict.fromkeys(("cstdio", "cstdlib", "cstddef", "cassert", "device_launch_parameters.h"), ""),
    **dict.fromkeys(("cstdint", "inttypes.h"), "#include <stdint.h>"),
    "cmath": "#include <math.h>",
    "stdint.h": f"{_INTEGERS}typedef long intptr_t; typedef unsigned long uintptr_t;",
    "math.h": "#define M_PI 3.14159265358979323846\n#define M_E 2.7182818284590452354\n"
    "#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)",
    "float.h": "#define FLT_MAX 3.402823466e38f\n#define FLT_MIN 1.175494351e-38f\n"
    "#define FLT_EPSILON 1.192092896e-7f\n#define DBL_MAX 1.7976931348623157e308",
    "limits.h": "#define INT_MAX 2147483647\n#define INT_MIN (-INT_MAX - 1)\n#define UINT_MAX 4294967295u",
}


def main(source: str, output: str, sm: str, name: str, *flags: str) -> None:
    """Writes what was compiled as JSON, with the cubin in hexadecimal."""
    nvrtc, folder = find_nvrtc(int(sm)), Path("headers")
    folder.mkdir()
    for header, text in _STAND_INS.items():
        (folder / header).write_text(f"#pragma once\n{text}\n")
    options = [f"-I{one}" for one in (folder, *nvidia_headers(nvrtc.version[0]))]
    options += ["-default-device", *(flag for flag in flags if not flag.startswith("-O"))]  # It always optimises.
    compiled = nvrtc.compile(Path(source).read_text(encoding="utf-8"), int(sm), options, name)
    Path(output).write_text(json.dumps({**asdict(compiled), "cubin": compiled.cubin.hex()}))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except TunefarmError as error:
        sys.exit(f"error: {error}")
