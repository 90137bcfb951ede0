"""Compiles a user's CUDA source in a process of its own, which can be limited and killed, as NVRTC cannot."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from tunefarm.core.errors import TunefarmError
from tunefarm.core.host.libraries import nvidia_headers
from tunefarm.kernels.cuda.nvrtc import find_nvrtc
from tunefarm.kernels.custom.nvrtc_headers import PRELUDE, stand_ins


def main(source: str, output: str, sm: str, name: str, *flags: str) -> None:
    """Writes what was compiled as JSON, with the cubin in hexadecimal."""
    nvrtc, folder, text = find_nvrtc(int(sm)), Path("headers"), Path(source).read_text(encoding="utf-8")
    for header, content in stand_ins(text).items():
        (folder / header).parent.mkdir(parents=True, exist_ok=True)
        (folder / header).write_text(content)
    options = [f"-I{one}" for one in (folder, *nvidia_headers(nvrtc.version[0]))]
    # Warnings would only push an error out of the message, and NVRTC always optimises.
    options += [
        "-default-device",
        "-w",
        f"--pre-include={PRELUDE}",
        *(flag for flag in flags if not flag.startswith(("-O", "-w"))),
    ]
    compiled = nvrtc.compile(text, int(sm), options, name)
    Path(output).write_text(json.dumps({**asdict(compiled), "cubin": compiled.cubin.hex()}))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except TunefarmError as error:
        sys.exit(f"error: {error}")
