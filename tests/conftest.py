import signal

import pytest

pytest_plugins = ["tests.support.commands", "tests.support.postgres", "tests.support.farms"]


def pytest_configure():
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # In the background it is ignored, as it would be by commands.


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
