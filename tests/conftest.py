import gc
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.site import shortcuts
from tunefarm.kernels.cuda.nvrtc import Nvrtc

pytest_plugins = [f"tests.support.{name}" for name in ("commands", "deadline", "farms", "nvrtc", "postgres", "quick")]


def pytest_configure():
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Idle threads would spin on the cores of other tests.
    # Page faults are dear in a virtual machine, so malloc keeps what it has and asks for huge pages.
    os.environ.setdefault("GLIBC_TUNABLES", f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={16 << 20}")
    # Without bytecode, each of a thousand processes would compile every module that has changed.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # In the background it is ignored, as it would be by commands.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and transformers bring a million objects, which the garbage collector would visit again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def temporary_folder(tmp_path_factory):
    """Agents' ids and the cores' locks live there, so each of pytest's workers is a host of its own."""
    tmp_path_factory.getbasetemp()
    folder = Path(tempfile.mkdtemp(prefix="t-", dir="/tmp"))  # Short, for Ray's sockets.
    folder.chmod(0o711)  # PostgreSQL may run as another user.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(folder))
        patch.setattr(tempfile, "tempdir", str(folder))
        yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def shortcuts_taken(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    (compiles := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiles").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(shortcuts.COMPILES, str(compiles))
        patch.setenv("PYTHONPATH", str(Path(shortcuts.__file__).parent), prepend=os.pathsep)
        patch.setattr(Nvrtc, "compile", shortcuts.sharing_cubins(Nvrtc.compile))
        yield


@pytest.fixture
def no_shortcuts(monkeypatch):
    """The processes that the test starts compile and time as a user's do."""
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail any test that skips, unless it needs a GPU.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip here: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, request):
    """No test sees the user's state folder, tracker or token, and only those that need a GPU see one."""
    monkeypatch.setenv("TUNEFARM_HOME", str(tmp_path / "home"))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in (
        "TUNEFARM_TRACKER",
        "TUNEFARM_TOKEN",
        "TUNEFARM_DB",
        "TUNEFARM_TLS_CA",
        "TUNEFARM_TLS_CERT",
        "TUNEFARM_TLS_KEY",
    ):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"
