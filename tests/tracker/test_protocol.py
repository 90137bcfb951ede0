"""The promises of the .proto files, over real gRPC."""

import math

import pytest

import tunefarm
from tests.support.commands import run
from tests.support.farms import TOKEN
from tests.support.programs import until
from tunefarm.wire.channel import Channel, SessionOverError
from tunefarm.wire.messages import write_workload
from tunefarm_api.v1 import cache_pb2, cache_pb2_grpc, common_pb2, fleet_pb2, fleet_pb2_grpc, jobs_pb2, jobs_pb2_grpc

WORKLOAD = tunefarm.matmul(48, 80, 40)


@pytest.fixture
def rig(rig_on_each_store):
    return rig_on_each_store


def test_a_repeated_request_makes_one_job_and_lists_have_pages(rig):
    def call(method, request):
        return Channel(rig.address, TOKEN).call(jobs_pb2_grpc.JobsStub, method, request)

    requests = [jobs_pb2.SubmitJobRequest(request_id=name, workload_json=write_workload(WORKLOAD)) for name in "abca"]
    ids = [call("SubmitJob", request).id for request in requests]
    assert ids[3] == ids[0]
    first = call("ListJobs", jobs_pb2.ListJobsRequest(page=common_pb2.Page(size=2)))
    rest = call("ListJobs", jobs_pb2.ListJobsRequest(page=common_pb2.Page(size=2, token=first.next_page_token)))
    assert [job.id for job in (*first.items, *rest.items)] == ids[2::-1]
    assert rest.next_page_token == ""


@pytest.mark.parametrize("text", ["", "[]", "[" * 5000, '{"operator": "fft"}', '{"operator": "einsum", "sizes": 3}'])
def test_a_malformed_workload_is_bad_input(rig, text):
    with pytest.raises(tunefarm.InputError):
        Channel(rig.address, TOKEN).call(cache_pb2_grpc.CacheStub, "Query", cache_pb2.QueryRequest(workload_json=text))


def test_a_target_that_nothing_can_be_built_for_is_refused(rig):
    request = fleet_pb2.GetSelfTestRequest(target_json='{"backend": "cpu", "properties": {"isa": "avx2"}}')
    with pytest.raises(tunefarm.InputError, match="l1_bytes"):
        Channel(rig.address, TOKEN).call(fleet_pb2_grpc.FleetStub, "GetSelfTest", request)


def test_impossible_latencies_are_refused_on_arrival(rig):
    puppet, job = rig.add_puppet(), rig.farm.submit(WORKLOAD, trials=1)
    lease = puppet.take()
    for latency_us in (0, -1, math.nan, math.inf):
        puppet.latency_us = lambda *_, bad=latency_us: bad
        with pytest.raises(tunefarm.InputError, match="impossible"):
            puppet.sync(puppet.report(lease))
    assert job.trials() == []


def test_a_result_is_recorded_once_and_only_by_its_lease_holder(rig):
    holder, other, job = rig.add_puppet("holder"), rig.add_puppet("other"), rig.farm.submit(WORKLOAD, trials=1)
    lease = holder.take()
    other.sync(other.report(lease))
    assert job.trials() == []
    holder.sync(holder.report(lease))
    holder.latency_us = lambda *_: 1.0
    holder.sync(holder.report(lease))
    assert [(trial.device, trial.latency_us) for trial in job.trials()] == [("holder", 100)]


def test_the_work_of_an_agent_that_never_finishes_moves_on(rig):
    stuck, job = rig.add_puppet("stuck"), rig.farm.submit(WORKLOAD, trials=1)
    lease = stuck.take()
    with pytest.raises(SessionOverError):
        while True:
            rig.now += 0.5
            stuck.call("Heartbeat", fleet_pb2.HeartbeatRequest(session=stuck.session))
            if rig.now > 600:
                rig.now -= 0.5
    with pytest.raises(SessionOverError):
        stuck.sync(stuck.report(lease))
    rig.add_puppet("sound").serve()
    assert job.wait().outcomes == {"ok": 1}
    assert [trial.device for trial in job.trials()] == ["sound"]
    assert {device.id: device.state for device in rig.farm.devices()}["stuck"] == "unhealthy"


def test_a_trial_that_no_agent_finishes_is_lost_and_a_later_job_tries_it_again(rig):
    puppet, job = rig.add_puppet(), rig.farm.submit(WORKLOAD, trials=1)
    lease = puppet.take()
    for _ in range(3):
        lease = puppet.sync(fleet_pb2.Report(lease_token=lease.token, failure="the device ran out of memory"))
    with pytest.raises(tunefarm.JobFailedError, match=r"lost: no result after 3 attempts.*out of memory"):
        job.wait()
    puppet.serve()
    assert rig.farm.tune(WORKLOAD, trials=1).best.config == job.trials()[0].config


def test_leases_that_are_handed_back_cost_no_attempt(rig):
    job = rig.farm.submit(WORKLOAD, trials=1)
    for _ in range(5):
        puppet = rig.add_puppet()
        puppet.sync(fleet_pb2.Report(lease_token=puppet.take().token), leaving=True)
    rig.add_puppet().serve()
    assert job.wait().outcomes == {"ok": 1}


def test_host_names_are_opaque_text(rig, monkeypatch):
    names = ["rack:1:v100", "größe", "<b>x</b>", "[red]x", "'; drop table devices; --", "a\x1b[2Jb"]
    for name in names:
        rig.add_puppet(name)
    until(lambda: {(device.id, device.host) for device in rig.farm.devices()} == {(name, name) for name in names})
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    table = run("devices", "--tracker", rig.address).stdout
    assert all(name in table for name in names[:-1])
    assert "\x1b" not in table
