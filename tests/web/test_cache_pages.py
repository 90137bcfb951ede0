"""The cache, its imports, the roofline and the model, in real Chromium. Times are made up."""

import json
from dataclasses import replace

import pytest

import tunefarm
from tests.support.entries import store_entries
from tests.support.farms import TOKEN
from tests.support.kernels import made_up_target
from tests.support.recordings import made_up
from tests.web.browsing import check_narrow, figure, rows, sign_in, text_at
from tunefarm.client.models import Models
from tunefarm.client.sharing import Sharing
from tunefarm.core.gpus import catalogued
from tunefarm.core.reports import ModelReport, Quality
from tunefarm.core.sharing import SharedSchedule
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import TEMPLATES, peak_probe, space_for
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.tables import models

TARGET = made_up_target()
SQUARE = tunefarm.matmul(64, 64, 64)


def store(rig, workload, **figures):
    rig.write(store_entries, [workload], TARGET)
    update = schema.entries.update().where(schema.entries.c.problem == (key := Problem(workload, TARGET).key))
    rig.write(lambda connection: connection.execute(update.values(figures=figures)).close())
    return key


def test_an_entry_is_found_by_another_spelling_and_its_row_goes_with_it(rig, page):
    rig.write(store_entries, [SQUARE, tunefarm.matmul(128, 64, 64), tunefarm.bmm(2, 64, 64, 64)], TARGET)
    rig.add_puppet()
    page.clock.install()
    sign_in(page, rig)
    text_at(page, rig, "/cache")
    page.get_by_role("searchbox").fill("bmm 1 64 64 64")
    page.keyboard.press("Enter")
    page.get_by_text("1 of 3 tuned").wait_for()
    assert rows(page)[0].startswith("matmul 64 64 64 this workload")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == f"matmul-64-64-64-{TARGET.name}.zip"
    links = [one.get_attribute("href") for one in page.locator("tbody a").all()]
    page.get_by_role("searchbox").fill("half typed")
    rig.admin.remove_entry(SQUARE)
    page.clock.run_for(5000)
    page.get_by_text("Nothing matches").wait_for()
    assert page.get_by_role("searchbox").input_value() == "half typed"
    for link in links:
        assert page.goto(rig.tracker.http + link).status == 404
        assert page.inner_text(".empty pre") == f"tunefarm tune matmul 64 64 64 --target {TARGET.name}"


def test_each_kernel_is_drawn_under_its_own_roof_and_a_beaten_one_is_flagged(rig, page):
    # At 10.7 FLOP/byte, 25 GB/s would allow more than the peak. At 0.49, 10 GB/s allows 4.92 GFLOP/s.
    thin, beaten = tunefarm.matmul(1, 128, 128), tunefarm.matmul(32, 32, 32)
    store(rig, SQUARE, latency_us=SQUARE.flops / 50e3, peak_gflops=100, memory_floor_us=SQUARE.moved_bytes / 25e3)
    store(rig, thin, latency_us=thin.moved_bytes / 9.5e3, peak_gflops=100, memory_floor_us=thin.moved_bytes / 10e3)
    key = store(rig, beaten, latency_us=beaten.flops / 75e3, peak_gflops=50, memory_floor_us=beaten.moved_bytes / 20e3)
    store(rig, tunefarm.softmax(8, 8), latency_us=1.0)
    sign_in(page, rig)
    assert "Not drawn: 1 kernel" in text_at(page, rig, "/roofline")
    assert "not known it beat the arithmetic probe" in rows(page)[0]
    assert rows(page)[1].endswith("4.92 GFLOP/s memory, at 10 GB/s 95%")
    assert rows(page)[2].endswith("100 GFLOP/s arithmetic 50%")
    labels = set(page.locator(".caption:visible").all_text_contents())
    assert labels >= {"arithmetic: 100 GFLOP/s", "memory: 25 GB/s", "#2 matmul 1 128 128", "#3 matmul 64 64 64"}
    stems = [one.get_attribute("points").replace(",", " ").split() for one in page.locator("polyline.stem").all()]
    above, near, halfway = (float(dot) - float(roof) for _, dot, _, roof in stems)
    assert above < 0 and near / halfway == pytest.approx(0.074, abs=0.005)  # It is log 0.95 over log 0.5.
    page.locator("circle.kernel").nth(1).hover()
    assert page.locator("polyline.whole-roof:visible").count() == 1
    check_narrow(page)
    text = text_at(page, rig, f"/cache/{key}")
    assert "arithmetic bound is wrong" in text and "--remeasure" in text and "%" not in text and "near this" not in text
    check_narrow(page)


@pytest.mark.parametrize(
    ("probes", "peak"), [([1], 1), ([9, 1], 1), ([9, 8], 1 / 8)], ids=["sound", "retaken", "stuck"]
)
def test_a_probe_that_the_winner_beats_is_timed_once_more(rig, probes, peak):
    puppet, times = rig.add_puppet(), iter(probes)
    plain, sound_us = puppet.report, 50 * peak_probe(Problem(SQUARE, TARGET))[1] / SQUARE.flops

    def report(lease):
        puppet.peak_probe_us = sound_us * next(times) if lease.final_round else 1
        return plain(lease)

    puppet.report = report
    puppet.serve()
    best = rig.farm.tune(SQUARE, trials=1).best
    assert best.peak_gflops == pytest.approx(2 * peak * best.gflops) and next(times, None) is None
    roofline = rig.farm.explain(SQUARE).roofline
    assert (roofline.beaten, roofline.share) == (((), pytest.approx(0.5)) if peak == 1 else (("arithmetic",), None))


def test_the_model_page_says_how_the_model_compares_with_none_and_on_how_many_trials(rig, page):
    def add(family, ours, promote, source="trained"):
        scores = {"held_out": ours, "analytic": ours and replace(ours, pairs_in_order=0.7), "incumbent": None}
        report = ModelReport(batch=None, features={"multiply_share": 0.9, "order=nkm": 0.1}, **scores)
        template, origin = TemplateId(family, TEMPLATES[family]), {"source": source, "trials": 24, "last_trial": 0}
        rig.write(lambda connection: models.add(connection, template, family.encode(), report, promote, **origin))
        return text_at(page, rig, f"/model?family={family}")

    sign_in(page, rig)
    text = add("cpu.contraction", Quality(3, 1.0, 1.0), True)
    assert "only 3 held-out trials, which is too few to trust" in text and "Guessing gives 50%" in text
    assert rows(page) == ["This model on 3 trials 100% 100%", "No model on 3 trials 70% 100%"]
    assert "share of its time that goes to multiplying" in text and "cache blocks: whether it is nkm" in text
    check_narrow(page)
    assert "It ranks worse than no model, judged on 200" in add("cpu.rows", Quality(200, 0.6, 0.9), False)
    assert figure(page, "Model 2").startswith("Not in use") and page.locator(".verdict.notice").count() == 1
    assert "It ranks better than no model" in add("cpu.rotary", Quality(200, 0.9, 0.9), True)
    assert figure(page, "Model 3").startswith("In use") and page.locator("main .notice").count() == 0
    assert "Learned from" not in (text := add("cpu.attention", None, True, "imported")) and "Too few trials" in text
    assert "No model yet for cuda.rows" in text_at(page, rig, "/model?family=cuda.rows")


def test_a_templates_model_is_shown_however_many_are_newer(rig, page):
    def add(connection):
        report = ModelReport(batch=None, features={}, held_out=None, analytic=None, incumbent=None)
        for family in ("cpu.rows", *(f"custom.{number}" for number in range(450))):
            template = TemplateId(family, TEMPLATES.get(family, 1))
            models.add(connection, template, b"model", report, True, source="imported", trials=0, last_trial=0)

    rig.write(add)
    sign_in(page, rig)
    text_at(page, rig, "/model?family=cpu.rows")
    assert figure(page, "Model 1").startswith("In use")


def test_imports_are_listed_with_what_became_of_them(rig, page, tmp_path):
    def line(target):
        space = space_for(Problem(SQUARE, target))
        return SharedSchedule(SQUARE, target, space.template, space.version, (space.default(),)).to_line(1)

    rig.add_puppet().serve()
    with Sharing(rig.address, rig.token("admin", "<b>x</b>")) as sharing:
        lines = {1: line(TARGET), 2: line(catalogued("v100"))}
        sharing.await_verdicts(lines, sharing.import_lines(lines)[1], print)
    sign_in(page, rig)
    text_at(page, rig, "/cache")
    page.get_by_role("link", name="Imported schedules").click()
    page.get_by_role("link", name="1 waiting").click()
    page.wait_for_url("**state=waiting")
    (row,) = rows(page)
    assert json.loads(lines[2])["about"].replace(" on ", " ") in row and "guides searches meanwhile" in row
    text_at(page, rig, "/cache?imported=schedules&state=verified")
    check_narrow(page)
    job, entry = (one.get_attribute("href") for one in page.locator("tbody a").all())
    assert "has no search, and so no trials" in text_at(page, rig, job)
    assert "Tuned on another farm, imported by <b>x</b>, and verified" in text_at(page, rig, entry)
    assert "verifies an imported schedule" in text_at(page, rig, "/jobs")

    whole = made_up(tmp_path)
    recording = replace(whole, rows=whole.rows[:10])
    with Models(rig.address, TOKEN) as client:
        client.import_trials([recording])
    text_at(page, rig, "/cache?imported=trials")
    (row,) = rows(page)
    best_ms = min(one.result.latency_us for one in recording.rows) / 1000
    assert row.startswith("recording stencil") and row.endswith(f" 10 {best_ms:.3f} ms imported recording.stencil")
    check_narrow(page)
