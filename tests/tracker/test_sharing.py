"""Schedules travel from one farm's cache to another's, which trusts none of them."""

import contextlib
import json

import pytest

import tunefarm
from tests.support.commands import run, run_json
from tests.support.farms import TOKEN, Rig
from tests.support.jobs import scale_job
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tests.tracker.test_devices import quarantine
from tunefarm.client.sharing import Sharing
from tunefarm.core.sharing import SharedSchedule
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.devices import find_cpu
from tunefarm_api.v1.fleet_pb2 import Measurement
from tunefarm_api.v1.jobs_pb2 import CancelJobsRequest
from tunefarm_api.v1.jobs_pb2_grpc import JobsStub
from tunefarm_tracker.workers import tasks

WORKLOAD = tunefarm.matmul(48, 80, 40)


def unusual(workload=WORKLOAD, target=None):
    """Returns a legal schedule that is not the default."""
    space = space_for(Problem(workload, target or made_up_target()))
    config = space.adapt({**space.default(), "tile_rows": 1})
    assert config != space.default()
    return config


def line_for(workload=WORKLOAD, target=None, **changes):
    space = space_for(Problem(workload, target := target or made_up_target()))
    shared = SharedSchedule(workload, target, space.template, space.version, (unusual(workload, target),))
    return json.dumps(json.loads(shared.to_line(0.001)) | changes)


def digest_of(config):
    return tasks.build(Problem(WORKLOAD, made_up_target()), config).binary.digest


def favouring(digest):
    return lambda candidate, _: 50 if candidate.kernel.sha256 == digest else 100


def take(rig, *lines, token=TOKEN):
    """Imports the lines, and returns how many were new and what became of each."""
    numbered = dict(enumerate(lines, 1))
    with Sharing(rig.address, token) as sharing:
        added, found = sharing.import_lines(numbered)
        return added, [one.state for one in sharing.await_verdicts(numbered, found, print)]


def exported(rig):
    with Sharing(rig.address, TOKEN) as sharing:
        return sharing.export_lines()


@pytest.fixture
def other(tmp_path):
    with contextlib.closing(Rig(tmp_path / "other.db")) as rig:
        yield rig


def test_a_schedule_is_timed_here_and_importing_it_again_adds_nothing(rig_on_each_store):
    rig = rig_on_each_store
    rig.add_puppet().serve().latency_us = favouring(digest_of(unusual()))
    assert take(rig, line_for(), line_for()) == (1, ["verified"] * 2)
    answer, jobs = rig.farm.query(WORKLOAD, exact=True), len(rig.farm.jobs())
    assert (answer.config, answer.latency_us, answer.verified, answer.origin) == (unusual(), 50, True, "measured")
    assert take(rig, line_for(), *exported(rig)) == (0, ["verified"] * 2)
    assert len(rig.farm.jobs()) == jobs == 1


def test_a_slower_schedule_leaves_the_entry_as_it_was(rig):
    slow = digest_of(unusual())
    rig.add_puppet().serve().latency_us = lambda candidate, _: 900 if candidate.kernel.sha256 == slow else 100
    before = rig.farm.tune(WORKLOAD, trials=1).best
    assert take(rig, line_for()) == (1, ["verified"])
    assert rig.farm.query(WORKLOAD).config == before.config != unusual()


def failing(puppet, outcome):
    """Makes a device fail the imported schedule, once."""
    report, wrong, left = puppet.report, digest_of(unusual()), [outcome]

    def spoilt(lease):
        found = report(lease)
        for one in (one for one in lease.candidates if one.kernel.sha256 == wrong and left):
            found.results[one.id].CopyFrom(Measurement(outcome=left.pop(), message="made up"))
        return found

    puppet.report = spoilt
    return puppet


def test_a_wrong_result_keeps_a_schedule_out_until_that_device_is_quarantined(rig_on_each_store):
    failing((rig := rig_on_each_store).add_puppet("bad"), "wrong_result").serve()
    assert take(rig, line_for()) == (1, ["failed"])
    assert take(rig, line_for()) == (0, ["failed"])
    assert rig.farm.cache() == exported(rig) == []
    quarantine(rig, "bad")
    rig.add_puppet("sound").serve()
    assert take(rig, line_for()) == (0, ["verified"])


def test_a_schedule_that_timed_out_is_tried_by_the_next_import(rig):
    failing(rig.add_puppet(), "run_timeout").serve()
    assert [take(rig, line_for()) for _ in range(2)] == [(1, ["failed"]), (0, ["verified"])]


def test_a_verified_line_brings_back_an_entry_that_has_gone(rig):
    rig.add_puppet("bad").serve()
    rig.farm.tune(WORKLOAD, trials=1)
    assert take(rig, *(lines := exported(rig))) == (0, ["verified"])
    quarantine(rig, "bad")
    rig.add_puppet("sound").serve()
    until(rig.farm.cache)
    rig.admin.remove_entry(WORKLOAD)
    assert take(rig, *lines) == (0, ["verified"])
    assert rig.farm.query(WORKLOAD, exact=True).verified


def test_cancelling_all_ends_an_import_and_the_next_takes_it_up(rig):
    lines, puppet = [line_for(tunefarm.matmul(48, 80, 40 + more)) for more in range(6)], rig.add_puppet()
    with Sharing(rig.address, TOKEN) as sharing:
        sharing.import_lines(dict(enumerate(lines)))
        assert len(sharing.call(JobsStub, "CancelJobs", CancelJobsRequest()).ids) == 4
        assert {one.state for one in sharing._send(dict(enumerate(lines)), check_only=True)[1]} == {"failed"}
    assert len(rig.farm.jobs()) == 4
    puppet.serve()
    assert take(rig, *lines) == (0, ["verified"] * 6)


def test_a_tracker_stops_while_it_verifies_and_the_import_waits_for_the_next_ones_devices(rig):
    rig.add_puppet()
    with Sharing(rig.address, TOKEN) as sharing:
        _, found = sharing.import_lines(lines := {1: line_for()})
    rig.restart()
    with Sharing(rig.address, TOKEN) as sharing:
        send, asked = sharing._send, []

        def joining_late(*arguments, **options):
            if asked:
                rig.add_puppet(f"late-{len(asked)}").serve()
            asked.append(answer := send(*arguments, **options))
            return answer

        sharing._send = joining_late
        assert [one.state for one in sharing.await_verdicts(lines, found, print)] == ["verified"]
    assert asked[0][1][0].state == "waiting"


def test_with_no_device_it_is_not_exact_and_is_verified_once_one_joins_even_after_a_restart(rig):
    assert take(rig, line_for()) == (1, ["waiting"])
    rig.restart()
    assert rig.farm.cache() == exported(rig) == rig.farm.jobs() == []
    rig.add_puppet().serve().latency_us = favouring(digest_of(unusual()))
    assert until(rig.farm.cache)[0].config == unusual()


def test_a_schedule_for_another_target_guides_the_search(rig):
    assert take(rig, line_for(target=made_up_target(model="2"))) == (1, ["waiting"])
    rig.add_puppet().serve()
    job = rig.farm.tune(WORKLOAD, trials=3).job
    assert unusual() in [trial.config for trial in rig.farm.job(job).trials()]


def test_a_schedule_of_another_version_is_left_out(rig):
    assert take(rig, line_for(version=99, config={"old": 1})) == (0, ["outdated"])


def with_property(**changes):
    properties = {name: value for name, value in (made_up_target().properties | changes).items() if value is not None}
    return {"target": {"backend": "cpu", "properties": properties}}


@pytest.mark.parametrize(
    "changes",
    [
        {"config": {"tile_rows": "1); system(0"}},
        {"config": None},
        {"format": 2},
        {"workload": {"operator": "matmul"}},
        {"version": "1"},
        {"target": {"backend": "tpu", "properties": {}}},
        {"target": {"backend": "cuda", "properties": {}}},
        with_property(isa=None),
        with_property(isa="sse9"),
        with_property(l1_bytes=0),
        with_property(l2_bytes="big"),
    ],
    ids=str,
)
def test_a_bad_line_is_named_and_nothing_is_stored(rig, monkeypatch, changes):
    monkeypatch.setattr("tunefarm.client.sharing.MAX_LINES_AT_ONCE", 1)
    good = line_for()
    with pytest.raises(tunefarm.InputError, match=r"^line 2: "):
        take(rig, good, json.dumps(json.loads(good) | changes))
    assert take(rig, good) == (1, ["waiting"])


def test_only_an_admin_imports(rig):
    with pytest.raises(tunefarm.AccessDeniedError):
        take(rig, line_for(), token=rig.token("submitter"))


def test_a_file_carries_a_size_a_range_and_a_users_kernel_between_real_devices(rig, other, tmp_path, monkeypatch):
    ranged, file = tunefarm.matmul(range(1, 9), 16, 16), tmp_path / "schedules.jsonl"
    own = tunefarm.read_job(scale_job(tmp_path))
    for one in (rig, other):
        one.add_agent(device=find_cpu().taking_custom()).joined.wait(60)
    for workload in (WORKLOAD, ranged, own):
        rig.farm.tune(workload, trials=2)
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    assert run_json("cache", "export", "-o", file, "--tracker", rig.address) == {"schedules": 3}
    lines = file.read_text().splitlines()
    assert lines == sorted(lines) == run("cache", "export", "--tracker", rig.address).stdout.splitlines()

    file.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(lines).encode())
    report = run_json("cache", "import", file, "--tracker", other.address)
    assert (report["added"], report["states"]) == (3, {"verified": 2, "guiding": 1})
    assert other.farm.query(WORKLOAD, exact=True).verified
    assert other.farm.query(ranged.at([5])).match == "range"
    assert len(other.farm.cache()) == 2
    assert "3 schedules, 0 new" in run("cache", "import", file, "--tracker", other.address).stdout

    file.write_text(f"{lines[0]}\n\n{lines[1][:-9]}\n")
    assert f"{file}, line 3: " in run("cache", "import", file, "--tracker", other.address, status=2).stderr


def test_an_embedded_farm_verifies_what_it_imports():
    assert run_json("cache", "import", "-", input=line_for(target=cpu_target()))["states"] == {"verified": 1}
    assert run_json("query", "matmul", 48, 80, 40)["match"] == "exact"
