import contextlib
import json
import logging

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import tunefarm
from tests.support.farms import TOKEN, Rig
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tests.support.scraping import fetch, total
from tunefarm.core.host.logs import Formatter
from tunefarm_agent.metrics import serving_metrics
from tunefarm_tracker.access.listening import Listeners

WORKLOAD = tunefarm.matmul(48, 80, 40)


@pytest.fixture
def rig(empty_database):
    with contextlib.closing(Rig(empty_database, Listeners(http="127.0.0.1:0"))) as rig:
        yield rig


def scrape(rig):
    return fetch(f"{rig.tracker.http}/metrics", TOKEN)


def test_the_trackers_metrics_follow_its_work_and_take_no_name_from_outside(rig):
    before, puppet = scrape(rig), rig.add_puppet("secret-host", target=made_up_target(model="secret"))
    job = rig.connect_as("submitter", "secret-user").submit(WORKLOAD, trials=17)
    until(lambda: total(scrape(rig), "tunefarm_queued_trials", family="cpu") == 1)
    puppet.take()
    during = scrape(rig)
    assert total(during, "tunefarm_leases") == total(during, "tunefarm_devices", state="busy") == 1
    assert total(during, "tunefarm_jobs", state="running") == 1
    rig.now += 2
    puppet.serve()
    job.wait(), rig.farm.query(WORKLOAD), until(lambda: not rig.tracker.busy)
    after = scrape(rig)
    for name, labels, rise in [
        ("tunefarm_trials_total", {"outcome": "ok"}, 17),
        ("tunefarm_leases_ended_total", {"end": "returned"}, 1),
        ("tunefarm_device_busy_seconds_total", {}, pytest.approx(2)),
        ("tunefarm_cache_queries_total", {"match": "exact"}, 1),
        ("tunefarm_rpc_seconds_count", {"method": "Query"}, 1),
        ("tunefarm_jobs_ended_total", {"state": "done"}, 1),
        ("tunefarm_models_total", {}, 1),
    ]:
        assert total(after, name, **labels) - total(before, name, **labels) == rise, name
    assert total(after, "tunefarm_compile_seconds_count") >= total(before, "tunefarm_compile_seconds_count") + 17
    assert "secret" not in after and job.id not in after


def test_an_agents_metrics_count_its_trials(rig, caplog):
    caplog.set_level(logging.INFO, "tunefarm_agent")
    agent = rig.add_agent()
    with serving_metrics("127.0.0.1:0", False, [agent]):
        rig.farm.tune(WORKLOAD, trials=2)
        text = fetch(next(line.split()[-1] for line in caplog.messages if "serving metrics" in line))
    assert (total(text, "tunefarm_agent_trials_total", outcome="ok"), total(text, "tunefarm_agent_joined")) == (2, 1)
    assert total(text, "tunefarm_agent_busy_seconds_total") > 0
    with pytest.raises(tunefarm.InputError, match="--insecure"), serving_metrics("0.0.0.0:0", False, [agent]):
        pass


def test_health_follows_the_store_and_reflection_describes_the_services(rig):
    class Bearer(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, proceed, details, requests):
            return proceed(details._replace(metadata=[("authorization", f"Bearer {TOKEN}")]), requests)

    with grpc.insecure_channel(rig.address, [("grpc.enable_http_proxy", 0)]) as raw:
        reflected = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(raw, Bearer()))
        assert {"tunefarm_api.v1.Cache", "grpc.health.v1.Health"} < set(reflected.get_services())
        assert "Query" in DescriptorPool(reflected).FindServiceByName("tunefarm_api.v1.Cache").methods_by_name
        for trouble, status in (("", "SERVING"), ("full", "NOT_SERVING")):
            rig.tracker.context.database.trouble = trouble
            reply = health_pb2_grpc.HealthStub(raw).Check(health_pb2.HealthCheckRequest())
            assert reply.ServingStatus.Name(reply.status) == status


@pytest.mark.parametrize("as_json", [True, False])
def test_log_lines_carry_the_job_and_the_device_and_cannot_be_forged(rig, caplog, as_json):
    caplog.set_level(logging.DEBUG, "tunefarm_tracker")
    caplog.handler.setFormatter(Formatter(as_json))
    rig.add_puppet("a\nERROR forged").serve()
    job = rig.farm.tune(WORKLOAD, trials=1).job
    (line,) = [line for line in caplog.text.splitlines() if "recorded" in line]
    if as_json:
        assert json.loads(line).items() >= {"level": "debug", "job": job, "device": "a\nERROR forged"}.items()
    else:
        assert f'job="{job}" device="a\\nERROR forged"' in line
    assert not any(line.startswith("ERROR") for line in caplog.text.splitlines())
