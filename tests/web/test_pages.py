"""The web pages, in real Chromium."""

import signal
import zipfile

import numpy as np

import tunefarm
from tests.support.commands import run
from tests.support.farms import TOKEN
from tests.support.programs import until
from tests.web.browsing import check_narrow, rows, sign_in, text_at
from tunefarm.core.dispatch import TableRow
from tunefarm.core.reports import RangeInfo, SizeTiming
from tunefarm.core.wording import duration
from tunefarm_agent.devices import find_cpu
from tunefarm_tracker.web.charts import speed_by_size
from tunefarm_tracker.web.sessions import TICKET_S, BrowserSessions

SECTIONS = ("/", "/jobs", "/cache", "/model", "/roofline")
HOSTILE = "<img src=x onerror=alert(1)><b>größe</b>"


def tab_to(page, text):
    for _ in range(40):
        page.keyboard.press("Tab")
        if text in page.evaluate("document.activeElement.textContent"):
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
            return
    raise AssertionError(f"Tab never reaches {text}")


def contrast(page, selector):
    def luminance(element, quality):
        colour = page.eval_on_selector(element, f"one => getComputedStyle(one).{quality}")
        parts = np.array(colour.partition("(")[2].rstrip(")").split(",")[:3], float) / 255
        return ((parts + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    return luminance(selector, "color") / luminance("body", "backgroundColor")


def test_signing_in_needs_a_readers_token_and_ends_with_it(rig, page):
    page.goto(f"{rig.tracker.http}/cache?q=bmm")
    for token, refusal in (("wrong", "token"), (rig.token("agent"), "agent")):
        page.get_by_label("A reader's token").fill(token)
        page.keyboard.press("Enter")
        assert refusal in page.get_by_role("alert").filter(has_text=refusal).inner_text()
    page.get_by_label("A reader's token").fill(token := rig.token("reader", "guest"))
    page.keyboard.press("Enter")
    page.wait_for_url("**/cache?q=bmm")
    assert token not in str(page.context.cookies())
    assert page.request.post(f"{rig.tracker.http}/jobs").status == 405
    run("token", "revoke", "guest", "--tracker", rig.address, env={"TUNEFARM_TOKEN": TOKEN})
    assert page.reload().status == 401
    links = [rig.admin.open_dashboard(0)[0] for _ in range(2)]
    assert all(page.goto(link).ok for link in (*links, *links))
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/login")
    assert [page.goto(url).status for url in (rig.tracker.http, *links)] == [401] * 3
    assert "signing out" in page.get_by_role("alert").inner_text()
    assert page.goto(rig.admin.open_dashboard(0)[0]).ok


def test_signing_in_leads_to_no_other_site_and_a_link_expires(rig, page):
    for onward in ("//elsewhere", "https://elsewhere", "/\\elsewhere"):
        answer = page.request.post(f"{rig.tracker.http}/login", form={"token": TOKEN, "next": onward}, max_redirects=0)
        assert answer.headers["location"] == "/"
    sessions = BrowserSessions(rig.tracker.access, lambda: rig.now)
    ticket = sessions.ticket_for(rig.admin.create_token("reader", "")[0])
    assert sessions.holder("ticket", ticket) and not sessions.holder("session", ticket)
    rig.now += TICKET_S
    assert not sessions.holder("ticket", ticket)


def test_an_embedded_farm_serves_empty_pages_that_say_what_to_do(daemon, page):
    dashboard = daemon("dashboard")
    page.goto(dashboard.stdout.readline())
    for name in ("Jobs", "Cache", "Model", "Roofline", "Fleet"):
        page.get_by_role("link", name=name, exact=True).click()
        page.locator("[aria-current]", has_text=name).wait_for()
        assert page.inner_text(".empty pre").startswith("tunefarm tune ")
    dashboard.send_signal(signal.SIGINT)
    assert dashboard.wait(60) == 0
    page.get_by_text("does not answer").wait_for()


def test_a_job_is_followed_live_and_its_kernel_found_and_downloaded_by_keyboard(rig, page, tmp_path):
    job = rig.farm.submit(workload := tunefarm.matmul(48, 80, 40), target="cpu", trials=20)
    sign_in(page, rig)
    assert "No trial has finished yet" in text_at(page, rig, f"/jobs/{job.id}")
    page.evaluate("window.neverReloaded = true")
    rig.add_agent()
    page.locator(".lead .badge.done").wait_for()
    assert page.evaluate("window.neverReloaded") and page.locator("tbody tr").count() == 20
    assert page.locator("polyline.curve").count() == 1
    rig.farm.tune(tunefarm.softmax(480, 16), trials=1)

    text_at(page, rig, "/cache")
    page.get_by_role("searchbox").focus()
    page.keyboard.type("48 FLOAT32\n")
    page.get_by_text("1 of 2 tuned").wait_for()
    tab_to(page, "matmul 48 80 40")
    page.keyboard.press("Enter")
    page.get_by_text("How it works").wait_for()
    tab_to(page, "Download")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    zipfile.ZipFile(download.value.path()).extractall(tmp_path / "out")
    assert (tunefarm.load(tmp_path / "out")[workload](np.ones((48, 40), "f"), np.ones((40, 80), "f")) == 40).all()

    entry = page.url.removeprefix(rig.tracker.http)
    until(lambda: "Learned from" in text_at(page, rig, "/model"))
    assert "Its own roof" in text_at(page, rig, "/roofline") and page.locator("circle.kernel").count() == 2
    for path in (*SECTIONS, f"/jobs/{job.id}", entry):
        text_at(page, rig, path)
        check_narrow(page)
    for text in ("h1", "dt", "header nav a"):
        page.emulate_media(color_scheme="dark")
        assert contrast(page, text) > 4.5
        page.emulate_media(color_scheme="light")
        assert contrast(page, text) < 1 / 4.5


def test_names_messages_and_source_stay_text(rig, page):
    rig.add_puppet(HOSTILE)
    rig.add_agent(device=find_cpu().taking_custom()).joined.wait(60)
    source = f"#if way\n#error {HOSTILE}\n#endif\nvoid f(float *out) {{ *out = 1; }}"
    out = {"name": "out", "dtype": "float32", "shape": [1], "role": "out"}
    workload = tunefarm.custom_kernel("f", source, parameters={"way": [0, 1]}, arguments=[out])
    job = rig.connect_as("kernel-author", "<b>x</b>").tune(workload, target=find_cpu().description.target.name).job
    sign_in(page, rig)
    shown = {
        "/": HOSTILE,
        "/jobs": "by <b>x</b>",
        f"/jobs/{job}": "#error <img src=x onerror=alert(1)><b>",
        f"/cache?q=%22>{HOSTILE}": "Nothing matches",
    }
    for path, text in shown.items():
        assert text in text_at(page, rig, path) and page.locator("main img, main b").count() == 0
    assert HOSTILE in text_at(page, rig, "/?from=999") and "by <b>x</b>" in text_at(page, rig, "/jobs?before=1")
    for path in ("/jobs/<b>", "/jobs/%00", "/cache/none", "/cache/none/export.zip", "/none"):
        assert page.goto(rig.tracker.http + path).status == 404 and page.locator("main b").count() == 0
    for path in (
        "/jobs?before=x",
        "/?from=99999999999999999999",
        "/cache?from=9",
        "/model?family=%00",
        "/cache?imported=schedules&state=%00&from=9",
        "/cache?imported=trials&from=9",
        "/roofline?target=%00",
    ):
        assert page.goto(rig.tracker.http + path).ok


def test_a_range_shows_its_speed_against_size_and_where_its_variants_change(page, rig, tmp_path):
    rig.add_agent().joined.wait(60)
    job = rig.farm.tune(tunefarm.attention(range(1, 5), 2, range(1, 41), 16), trials=4)
    sign_in(page, rig)
    assert "geometric mean" in text_at(page, rig, f"/jobs/{job.job}")
    by_size = rows(page, ".sizes")
    assert "mean over sizes" in text_at(page, rig, "/cache?q=attention+3+2+17+16") and "range holds" in rows(page)[0]
    page.click("tbody th a")
    whole = job.best.range
    assert page.locator("figure circle").count() == len(whole.timings) and rows(page, ".sizes") == by_size
    for row, one in zip(by_size, whole.timings, strict=True):
        assert row.startswith(f"{one.sizes[0]}, {one.sizes[1]} {one.variant} {duration(one.latency_us)}")
    assert page.locator("h3", has_text="Variant").count() == len(whole.variants)
    check_narrow(page)
    assert page.get_by_text(f"..40: variant {whole.table[-1].variant}").count() >= 1
    with page.expect_download() as download:
        page.click("text=Download source")
    assert download.value.suggested_filename.startswith("attention-1to4-2-1to40-16-")
    zipfile.ZipFile(download.value.path()).extractall(tmp_path / "out")
    assert tunefarm.attention(3, 2, 17, 16) in tunefarm.load(tmp_path / "out")


def test_a_chart_marks_each_change_of_variant():
    rates = {"latency_us": 1.0, "gflops": 5.0, "default_latency_us": None, "library_latency_us": None}
    table = (TableRow((9,), 0), TableRow((99,), 1))
    timings = tuple(SizeTiming(sizes=(rows,), variant=int(rows > 9), **rates) for rows in (1, 5, 99))
    whole = RangeInfo(workload="w", sizes=("num_rows",), lows=(1,), variants=({}, {}), table=table, timings=timings)
    ((_, chart),) = speed_by_size(whole)
    (marked,) = [points for points, style in chart.lines if style == "guide"]
    assert chart.x(9) < float(marked.partition(",")[0]) < chart.x(10)
