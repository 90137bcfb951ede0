"""Commands on many workloads, which never leave some of their jobs behind."""

import json
import os
import signal

import pytest

import tunefarm
from tests.support.commands import run, run_json, running
from tests.support.programs import until
from tunefarm.client.window import MAX_OPEN
from tunefarm.core.reports import ENDED_STATES
from tunefarm_tracker.store.tables import jobs

SMALL = ["softmax 4 16", "softmax 8 16", "softmax 12 16"]
MANY = "".join(f"softmax {rows} 16\n" for rows in range(1, jobs.MAX_UNFINISHED + 2))
pytestmark = pytest.mark.usefixtures("named_rig")


def unfinished(rig):
    return [info.job for info in rig.farm.jobs() if info.state not in ENDED_STATES]


def test_a_list_longer_than_the_limit_on_jobs_is_tuned_queried_and_exported(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_UNFINISHED", 2)
    rig.add_puppet().serve()
    (path := tmp_path / "list.txt").write_text("\n".join(SMALL))
    tuned = run_json("tune", "--from", path, "--trials", 1)["items"]
    assert [(one["workload"], one["state"], one["outcomes"]) for one in tuned] == [
        (line, "done", {"ok": 1}) for line in SMALL
    ]
    assert run_json("query", "--from", path, "--exact") == {"items": [one["best"] for one in tuned], "missing": []}
    assert run("tune", "--from", path).stdout.count("answered from the cache") == len(SMALL)

    longer = "\n".join([*SMALL, "", "softmax 5 5"])
    missed = run("query", "--from", "-", "--exact", "--json", input=longer, status=3)
    assert [one["workload"] for one in json.loads(missed.stdout)["missing"]] == ["softmax 5 5"]
    assert "no schedule for 1 of 4 workloads (line 5)" in missed.stderr
    run("export", "--from", "-", "-o", tmp_path / "out", input=longer, status=3)
    assert not (tmp_path / "out").exists()
    run("export", "--from", path, "-o", tmp_path / "out")
    assert [
        one["schedule"]["workload"] for one in json.loads((tmp_path / "out/manifest.json").read_text())["kernels"]
    ] == SMALL


def test_a_workload_that_is_refused_is_reported_beside_the_rest(rig):
    rig.add_puppet(cores=2).serve()
    done = run("tune", "--from", "-", "--trials", 1, "--json", input=f"softmax 4 16 --threads 4\n{SMALL[0]}", status=1)
    assert [one["state"] for one in json.loads(done.stdout)["items"]] == ["failed", "done"]
    assert "no result for 1 of 2 workloads (line 1)" in done.stderr


@pytest.mark.parametrize(
    ("command", "bad", "cause"),
    [("submit", "softmax 4", "takes 2 sizes"), ("tune", "softmax 4 4 --target v1000", "did you mean v100")],
)
def test_a_bad_last_line_starts_no_job(command, bad, cause, rig):
    done = run(command, "--from", "-", "--json", input="\n".join([*SMALL, bad]), status=2)
    assert "standard input, line 4: " in done.stderr and cause in done.stderr
    assert (done.stdout, rig.farm.jobs()) == ("", [])


def test_more_jobs_than_the_limit_are_refused_whole(rig):
    assert "none of these 1,001 was submitted" in run("submit", "--from", "-", input=MANY, status=1).stderr
    assert rig.farm.jobs() == []


def test_an_interrupted_list_leaves_no_job_and_reports_every_workload(rig, tmp_path):
    (path := tmp_path / "list.txt").write_text(MANY)
    with running("tune", "--from", path, "--json") as command:
        until(lambda: len(unfinished(rig)) == MAX_OPEN)
        command.send_signal(signal.SIGINT)
        report = json.loads(command.communicate(timeout=120)[0])
    assert (command.returncode, unfinished(rig)) == (130, [])
    assert [one["state"] for one in report["items"]] == ["cancelled"] * MANY.count("\n")


def test_a_model_that_fails_part_way_leaves_no_job(rig):
    def progress(_):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        rig.farm.tune_network(tunefarm.Network({tunefarm.softmax(rows, 8): 1 for rows in (1, 2, 3)}), progress=progress)
    assert [info.state for info in rig.farm.jobs()] == ["cancelled"] * 3


def test_cancel_all_stops_ones_own_jobs_and_an_admins_may_stop_everyones(rig):
    ada = {"env": os.environ | {"TUNEFARM_TOKEN": rig.token("submitter", "ada")}}
    others = rig.connect_as("submitter", "bob").submit(tunefarm.softmax(3, 3))
    own = [one["job"] for one in run_json("submit", "--from", "-", input="\n".join(SMALL), **ada)["items"]]
    assert "only an admin" in run("cancel", "--all", "--everyone", status=4, **ada).stderr
    assert "either a job's id" in run("cancel", own[0], "--all", status=2, **ada).stderr
    assert run_json("cancel", "--all", **ada) == {"cancelled": own}
    assert unfinished(rig) == [others.id]
    assert run("cancel", "--all", "--everyone").stdout == "cancelled 1 job\n"
    assert unfinished(rig) == []
