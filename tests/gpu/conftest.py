import os
import subprocess
from pathlib import Path

import pytest

from tests.gpu.stand_in.ptx_store import keeping
from tests.support.programs import need
from tunefarm.kernels.cuda.nvrtc import Nvrtc

STAND_IN = Path(__file__).with_name("stand_in")


def build_library(folder, name, version, *options):
    command = [need("gcc"), "-O2", "-shared", "-fPIC", *options, STAND_IN / f"{name}.c"]
    subprocess.run([*command, "-o", folder / f"{name}.so.{version}"], check=True)


@pytest.fixture(scope="session")
def stand_in_libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_in")
    for name, version in (("libcuda", 1), ("libnvidia-ml", 1), ("libcublas", 12)):
        build_library(folder, name, version)
    return folder


@pytest.fixture
def stand_in(stand_in_libraries, tmp_path, monkeypatch, home):
    """Processes that the test starts see a V100 and a T4. The test's own process never loads the stand-in."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("CUDA_STAND_IN_GPUS", "v100,t4")
    monkeypatch.setenv("CUDA_STAND_IN_FOLDER", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_libraries), prepend=os.pathsep)
    for folder in (STAND_IN / "site", STAND_IN.parents[2]):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(Nvrtc, "compile", keeping(Nvrtc.compile))
    return tmp_path
