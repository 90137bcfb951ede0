"""What the pages say of devices, and of the tracker itself, in real Chromium."""

import asyncio
import contextlib
import queue
import threading

from tests.support.farms import TOKEN, Rig
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tests.web.browsing import check_narrow, figure, rows, sign_in, text_at
from tunefarm.cli.commands.devices import _print
from tunefarm.core.target import Device
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.fleet.embedded_host import EmbeddedHost
from tunefarm_tracker.server import Settings
from tunefarm_tracker.standby import serve_in_turn
from tunefarm_tracker.store.location import Location


def test_a_drained_device_that_has_stopped_is_offline_too(rig, page, capsys):
    puppets = {name: rig.add_puppet(name) for name in ("here", "gone")}
    for name in puppets:
        rig.admin.manage_device(name, "drain")
    puppets["gone"].sync(leaving=True)
    sign_in(page, rig)
    assert page.locator("[data-label=State]").all_inner_texts() == ["drained", "offline drained"]
    assert figure(page, "Online") == "1 of 2, and 0 taking work"
    assert [(one.state, one.offline) for one in rig.farm.devices()] == [("drained", True), ("drained", False)]
    _print(rig.farm.devices(), as_json=False)
    assert ["offline, drained" in line for line in capsys.readouterr().out.splitlines()] == [False, True, False]
    check_narrow(page)


def test_an_embedded_farms_device_is_idle_while_no_agent_runs(tmp_path, compiled_once, page):
    host = EmbeddedHost({Device("own", "own", made_up_target(), 4, 1 << 34): lambda: None})
    with contextlib.closing(Rig(tmp_path / "farm.db", Listeners(http="127.0.0.1:0"), embedded_host=host)) as rig:
        sign_in(page, rig)
        assert "idle" in rows(page)[0] and page.inner_text(".empty pre").startswith("tunefarm tune")
        for name in ("own", "stranger"):
            rig.add_puppet(name).sync(leaving=True)
        assert "tunefarm agent" not in text_at(page, rig, "/")
        assert page.locator("[data-label=State]").all_inner_texts() == ["idle", "offline"]
        assert rig.states() == {"own": "idle", "stranger": "offline"}


def test_a_page_warns_while_the_tracker_hangs(rig, page):
    page.clock.install()
    sign_in(page, rig)
    warning, release = page.get_by_role("status"), threading.Event()

    async def hang():
        asyncio.get_running_loop().call_later(0.01, release.wait, 120)

    rig.run(hang())
    try:
        until(lambda: page.clock.run_for(4000) or warning.is_visible())
        assert "does not answer. This page is as it was at" in warning.inner_text()
    finally:
        release.set()
    warning.wait_for(state="hidden")


def test_the_standby_is_shown_by_the_tracker_that_serves_and_says_so_itself(postgres, compiled_once, page):
    url, announced = postgres.new_database(), queue.Queue()
    settings = Settings(Location.named(url), [TOKEN], Listeners(http="127.0.0.1:0"), standby=True)

    async def stand_by():
        return asyncio.create_task(serve_in_turn(settings, None, lambda *where: announced.put(where)))

    async def stop(task):
        task.cancel()
        await asyncio.wait([task])

    with contextlib.closing(Rig(url, Listeners(http="127.0.0.1:0"))) as rig:
        sign_in(page, rig)
        assert "No standby is waiting" in page.inner_text("main")
        standby = rig.run(stand_by())
        try:
            address, pages = announced.get(timeout=60)
            assert f"The standby at {address} takes over" in text_at(page, rig, "/")
            assert page.goto(f"{pages}/jobs").status == 503 and page.inner_text("h1") == "Standing by"
            assert page.request.get(f"{pages}/static/style.css").ok
        finally:
            rig.run(stop(standby))
        until(lambda: "takes over" not in text_at(page, rig, "/"))
        for path in ("/cache?imported=schedules", "/cache?imported=trials"):
            assert "has been imported" in text_at(page, rig, path)
