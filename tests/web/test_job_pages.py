"""A job's pages, in real Chromium. Times are made up."""

import itertools

import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tests.web.browsing import check_narrow, figure, rows, sign_in, text_at
from tunefarm.cli.commands.tuning import _print_jobs
from tunefarm.core.target import Problem
from tunefarm_api.v1 import fleet_pb2
from tunefarm_tracker.store.queries import job_insights
from tunefarm_tracker.workers import tasks

WORKLOAD = tunefarm.matmul(48, 80, 40)
PROBLEM = Problem(WORKLOAD, made_up_target())


def drifting(puppet, final_us=50, ratio=0.8):
    """The device slows from trial to trial, so the default, which is timed first, has the least raw time."""
    default, plain = tasks.build(PROBLEM, tasks.space_of(PROBLEM).default()).binary.digest, puppet.report
    baselines_us = itertools.count(100, 50)

    def report(lease):
        answer = plain(lease)
        for one in lease.candidates:
            result, is_default = answer.results[one.id], one.kernel.sha256 == default
            if lease.final_round:
                result.samples_us[:] = [final_us * (1 if is_default else 0.9)] * 5
            else:
                result.yardstick_us = next(baselines_us)
                result.samples_us[:] = [result.yardstick_us * (1 if is_default else ratio)] * 5
        return answer

    puppet.report = report
    return puppet


def heights(page):
    """Returns where the curve ends and where each dot is, as percentages from the top of the chart."""
    end = float(page.get_attribute("polyline.curve", "points").rpartition(",")[2])
    return end, [float(one.get_attribute("cy").rstrip("%")) for one in page.locator("figure circle").all()]


def test_a_finished_jobs_curve_table_and_best_time_are_on_the_final_rounds_scale(rig, page):
    drifting(rig.add_puppet()).serve()
    job = rig.farm.tune(WORKLOAD, trials=3).job
    sign_in(page, rig)
    assert "See its kernel in the cache" in text_at(page, rig, f"/jobs/{job}")
    assert figure(page, "Best time") == "45.00 µs final round"
    assert figure(page, "Speedup over default") == "1.11× from 50.00 µs"
    assert page.locator("circle.trial").all_text_contents() == ["50.00 µs", "40.00 µs", "40.00 µs"]
    assert page.locator(".caption").all_text_contents() == ["default 50.00 µs", "final round 45.00 µs"]
    end, dots = heights(page)
    assert end == dots[-1] and 0 < dots[0] < end < dots[1] < 100
    assert "50.00 µs 100.0 µs uncorrected" in rows(page)[0] and sum("winner 40.00 µs" in row for row in rows(page)) == 1
    assert "The lead of the fastest trial did not hold there" in page.inner_text(".card .hint")
    assert "Not drawn" not in page.inner_text(".card .hint")
    check_narrow(page)
    assert "45.00 µs\nfinal round" in text_at(page, rig, "/jobs")
    assert "too high" not in text_at(page, rig, "/cache")


def test_trials_that_lie_off_the_chart_are_counted(rig, page):
    drifting(rig.add_puppet(), ratio=5).serve()
    job = rig.farm.tune(WORKLOAD, trials=3).job
    sign_in(page, rig)
    assert "Not drawn: 2 trials, far slower." in text_at(page, rig, f"/jobs/{job}")
    assert page.locator("circle.trial").all_text_contents() == ["50.00 µs"]


def test_a_time_from_a_disturbed_round_is_marked_wherever_the_cache_shows_it(rig, page):
    drifting(rig.add_puppet(), final_us=1000).serve()
    rig.farm.tune(WORKLOAD, trials=3)
    sign_in(page, rig)
    assert "may be too high" in text_at(page, rig, "/cache")
    page.click("tbody th a")
    assert "timed in a disturbed round" in figure(page, "Best time")


def test_failures_beyond_those_that_are_read_are_blamed_on_no_message(rig, page, monkeypatch):
    def report(lease):
        answer = plain(lease)
        for one in lease.candidates:
            if not lease.final_round and one.kernel.sha256 != default:
                answer.results[one.id].CopyFrom(fleet_pb2.Measurement(outcome="wrong_result", message="it is off"))
        return answer

    monkeypatch.setattr(job_insights, "_MAX_FAILURES", 1)
    default, puppet = tasks.build(PROBLEM, tasks.space_of(PROBLEM).default()).binary.digest, rig.add_puppet()
    plain, puppet.report = puppet.report, report
    puppet.serve()
    job = rig.farm.tune(WORKLOAD, trials=4).job
    sign_in(page, rig)
    text_at(page, rig, f"/jobs/{job}")
    assert [one.partition(" ")[0] for one in page.locator(".card h3").all_inner_texts()] == ["1", "2"]
    assert ["it is off" in one for one in page.locator("pre.message").all_inner_texts()] == [True, False]


def test_an_unfinished_job_shows_its_fastest_trial_and_claims_no_kernel_in_the_cache(rig, page, capsys):
    first = rig.add_puppet("first").serve()
    rig.farm.tune(WORKLOAD, trials=1)
    first.close()
    rig.admin.manage_device("first", "remove")
    puppet, job = drifting(rig.add_puppet()), rig.farm.submit(WORKLOAD, trials=50, remeasure=True)
    while len(job.trials()) < 2:
        puppet.sync(puppet.report(puppet.take()), leaving=bool(job.trials()))
    until(lambda: job.info().message.startswith("waiting for a device"))
    sign_in(page, rig)
    assert "It has put nothing in the cache yet" in text_at(page, rig, f"/jobs/{job.id}")
    assert job.info().state == "running" and page.inner_text(".lead .badge") == "waiting"
    dots = page.locator("circle.trial").all_text_contents()
    best = min(dots, key=lambda text: float(text.split()[0]))
    assert figure(page, "Best time") == f"{best} fastest trial" and heights(page)[0] == max(heights(page)[1])
    assert figure(page, "Speedup over default").startswith("1.25×") and "fastest" not in rows(page)[0]
    assert f"{best}\nfastest trial" in text_at(page, rig, "/jobs") and "waiting for a device" in rows(page)[0]
    assert "1 waiting for a device" in text_at(page, rig, "/")
    _print_jobs(rig.farm.jobs()[:1], as_json=False)
    assert "running" not in capsys.readouterr().out
    job.cancel()
    assert "its kernel" not in text_at(page, rig, f"/jobs/{job.id}").lower()
    assert page.inner_text(".in-cache a") == "another job's kernel"


@pytest.mark.parametrize(("trials", "cached"), [(1, "timed it at 70.00 µs"), (2, "is now another job's kernel")])
def test_an_older_job_keeps_its_curve_after_a_remeasure_and_says_what_became_of_its_kernel(rig, page, trials, cached):
    puppet = rig.add_puppet().serve()
    older = rig.farm.tune(WORKLOAD, trials=1).job
    drifting(puppet, final_us=70)
    newer = rig.farm.tune(WORKLOAD, trials=trials, remeasure=True).job
    sign_in(page, rig)
    text = text_at(page, rig, f"/jobs/{older}")
    assert f"set aside, since job {newer} measured its workload afresh" in text and cached in text
    assert page.locator("circle.trial").all_text_contents() == ["100.0 µs"]
    rig.admin.remove_entry(WORKLOAD)
    assert "has since left the cache" in text_at(page, rig, f"/jobs/{newer}")
    assert page.locator(".in-cache a").count() == 0
