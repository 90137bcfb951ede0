"""Finds NVIDIA's shared libraries, whether a package in this Python or a toolkit brought them."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def nvidia_headers(major: int) -> list[Path]:
    """Returns the folders that hold the headers of that CUDA version."""
    packages = ("cuda_runtime", "cuda_nvcc", "cuda_cccl") if major == 12 else (f"cu{major}",)
    folders = [Path(root, "nvidia", package, "include") for root in sys.path for package in packages]
    folders += [toolkit / "include" for toolkit in _toolkits()]
    folders += [folder / "cccl" for folder in folders if major > 12]  # CUB and libcu++ lie there from 13 on.
    return [folder for folder in folders if folder.is_dir()]


def _toolkits() -> list[Path]:
    return [Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda"), *sorted(Path("/usr/local").glob("cuda-*"))]


def nvidia_libraries(name: str, majors: tuple[int, ...] = (12, 13)) -> Iterator[ctypes.CDLL]:
    """Yields each version of `lib{name}` that loads, in the order of `majors`."""
    folders = [folder for root in sys.path for folder in sorted(Path(root, "nvidia").glob("*/lib"))]
    folders += [Path(toolkit, folder) for toolkit in _toolkits() for folder in ("lib64", "lib")]
    for major in majors:
        file = f"lib{name}.so.{major}"
        for path in (*(folder / file for folder in folders if (folder / file).exists()), Path(file)):
            with contextlib.suppress(OSError):
                # Its companions lie beside it, where the loader would not look.
                for companion in (f"lib{name}-builtins.so.{major}.*", f"lib{name}Lt.so.{major}"):
                    for found in path.parent.glob(companion) if path.is_absolute() else ():
                        ctypes.CDLL(str(found))
                yield ctypes.CDLL(str(path))
                break
