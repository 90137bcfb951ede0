"""The quick tier, `pytest -m quick`: some of every part of the product, in under three minutes on two cores.

It has the tests of these folders and files, and any test that is marked `quick` itself. A new file in one of these
folders joins it, so a costly one belongs elsewhere. CI runs every test.
"""

from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
FOLDERS = {"client", "core", "deploy", "explaining", "model", "runtime", "wire"}
FILES = {
    "agent": {"agent", "timing"},
    "cli": {"list_reading", "lists"},
    "docs": {"manual"},
    "formats": {"checkpoints", "export", "job_files", "matmul_nbits", "recordings", "schedule_files", "t1"},
    "gpu": {"fragments", "interpreter", "monitor", "tensor_core"},
    "kernels": {"rotary_results", "space"},
    "onnx_models": {"reading"},
    "packaging": {"dependencies", "imports"},
    "pytorch": {"aliasing", "coverage", "effects", "quantized_kernels"},
    "released": {"released"},
    "search": {"finals", "search"},
    "tracker": {"access", "cache", "limits", "metrics", "scheduler"},
    "web": {"fleet_page", "matching"},
}
_PATHS = {TESTS / folder for folder in FOLDERS}
_PATHS |= {TESTS / folder / f"test_{name}.py" for folder, names in FILES.items() for name in names}


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: runs in the quick tier; see tests/support/quick.py")
    if missing := sorted(str(path) for path in _PATHS if not path.exists()):
        raise pytest.UsageError(f"the quick tier names {', '.join(missing)}, which is gone; correct {__file__}")


def pytest_itemcollected(item):
    if item.path in _PATHS or item.path.parent in _PATHS:
        item.add_marker("quick")
