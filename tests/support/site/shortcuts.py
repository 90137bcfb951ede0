"""Saves the time that tests would spend on timing kernels, and on compiling what another test has compiled."""

import hashlib
import os
import pickle
import sys
import tempfile
import time
from importlib.machinery import PathFinder
from pathlib import Path

COMPILES = "TUNEFARM_TEST_COMPILES"
"""It names a folder that lasts for one run of the tests, and that all their processes share."""


def _shared(key, build, succeeded):
    if COMPILES not in os.environ:
        return build()
    path = Path(os.environ[COMPILES], hashlib.sha256(ascii(key).encode()).hexdigest())
    if path.exists():
        return pickle.loads(path.read_bytes())
    if succeeded(result := build()):
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pickle.dump(result, file)
        Path(file.name).replace(path)
    return result


def sharing_programs(run):
    """Wraps `confined._run`. A compiler that keeps its PTX for the stand-in driver must do so for each test."""

    def run_once(command, files, limit_s):
        key = (*command, *files.items(), os.environ.get("CUDA_STAND_IN_FOLDER"))
        return _shared(key, lambda: run(command, files, limit_s), lambda result: files and isinstance(result, bytes))

    return run_once


def sharing_cubins(compile):
    def compile_once(nvrtc, text, sm, flags=(), name=""):
        key = (nvrtc.version, text, sm, *flags, name)
        return _shared(key, lambda: compile(nvrtc, text, sm, flags, name), lambda result: result.cubin)

    return compile_once


def _share_programs(confined):
    confined._run = sharing_programs(confined._run)


def _share_cubins(nvrtc):
    nvrtc.Nvrtc.compile = sharing_cubins(nvrtc.Nvrtc.compile)


def _time_briefly(timing):
    """The timer's clock only says when to stop. Kernels are timed by another, so their times stay true."""
    timing.Timer.__init__.__defaults__ = (lambda: 5 * time.perf_counter(),)


_SHORTCUTS = {
    "tunefarm.kernels.confined": _share_programs,
    "tunefarm.kernels.cuda.nvrtc": _share_cubins,
    "tunefarm_agent.timing": _time_briefly,
}


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        def run_and_patch(module):
            run(module)
            _SHORTCUTS[name](module)

        if spec := name in _SHORTCUTS and PathFinder.find_spec(name, path):
            run, spec.loader.exec_module = spec.loader.exec_module, run_and_patch
        return spec or None


def take_on_import():
    """Imports nothing itself, so a process loads the modules that it would for a user, in the same order."""
    sys.meta_path.insert(0, _Finder)
