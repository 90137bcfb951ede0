import contextlib

import pytest
from playwright.sync_api import sync_playwright

from tests.support.farms import Rig
from tests.support.programs import need
from tunefarm_tracker.access.listening import Listeners

# Chromium would otherwise call its maker's servers.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=OFFLINE)


@pytest.fixture
def rig(tmp_path, compiled_once):
    with contextlib.closing(Rig(tmp_path / "farm.db", Listeners(http="127.0.0.1:0"))) as rig:
        yield rig


@pytest.fixture
def page(browser):
    """A test fails if a script throws, or if a page breaks its own policy or asks another host for anything."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        context.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
    assert faults == []
