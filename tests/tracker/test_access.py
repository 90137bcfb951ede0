import contextlib
import logging
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import tunefarm
import tunefarm_api.v1
from tests.support.api import send
from tests.support.farms import TOKEN, Rig
from tests.support.programs import until
from tunefarm.wire import channel, versions
from tunefarm.wire.channel import SessionOverError
from tunefarm_api.v1 import fleet_pb2
from tunefarm_tracker.access.guard import Calls
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.jobs import turns
from tunefarm_tracker.web.app import make_app
from tunefarm_tracker.web.sessions import BrowserSessions

WORKLOAD = tunefarm.matmul(48, 80, 40)
READ = {"GetJob", "ListJobs", "ListTrials", "Query", "ListEntries", "ListDevices", "ListModels", "ExportModel"}
READ |= {
    "ServerReflectionInfo",
    "GetStatus",
    "Explain",
    "ListRelatives",
    "ExportSchedules",
    "OpenDashboard",
    "/metrics",
    "/",
    "/jobs",
    "/jobs/{job}",
    "/model",
}
READ |= {"/cache", "/cache/{key}", "/cache/{key}/export.zip", "/roofline"}
READ |= {f"/api/v1/{path}" for path in ("query", "jobs", "jobs/{job}", "devices", "export", "export/{file}", "cache")}
READ |= {"/api/v1/cache/export", "/api/v1/openapi.json"}
OPEN = {"Check", "/healthz", "/static/style.css", "/static/live.js", "/static/icon.svg"}
SUBMIT = {"SubmitJob", "SubmitJobs", "CancelJob", "CancelJobs", "POST /api/v1/jobs", "POST /api/v1/jobs/{job}/cancel"}
MAY = {
    None: OPEN,
    "wrong": OPEN,
    "revoked": OPEN,
    "reader": OPEN | READ,
    "submitter": OPEN | READ | SUBMIT,
    "kernel-author": OPEN | READ | SUBMIT | {"PutChunk"},
    "agent": OPEN | {"GetSelfTest", "Register", "Sync", "Heartbeat", "GetChunk", "GetStatus"},
}


def every_call(rig, token):
    """Each RPC in the .proto files, the standard services and each HTTP route, with whether it was let in."""
    metadata, let_in = [("authorization", f"Bearer {token}")] if token else [], {}
    modules = (one.name for one in pkgutil.iter_modules(tunefarm_api.v1.__path__) if one.name.endswith("_pb2"))
    services = [
        one for name in modules for one in import_module(f"tunefarm_api.v1.{name}").DESCRIPTOR.services_by_name.values()
    ]
    with grpc.insecure_channel(rig.address, [("grpc.enable_http_proxy", 0)]) as raw:
        calls = {
            method.name: lambda path=f"/{service.full_name}/{method.name}": raw.unary_unary(path)(b"", 30, metadata)
            for service in services
            for method in service.methods
        }
        calls["Check"] = lambda: health_pb2_grpc.HealthStub(raw).Check(health_pb2.HealthCheckRequest(), 30, metadata)
        listing = [reflection_pb2.ServerReflectionRequest(list_services="")]
        reflect = reflection_pb2_grpc.ServerReflectionStub(raw).ServerReflectionInfo
        calls["ServerReflectionInfo"] = lambda: list(reflect(iter(listing), 30, metadata))
        for name, call in calls.items():
            try:
                let_in[name] = call() is not None
            except grpc.RpcError as error:
                assert error.code() not in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNIMPLEMENTED), name
                let_in[name] = error.code() not in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
    access = rig.tracker.access
    for route in make_app(rig.tracker.context, rig.tracker.jobs, Calls(access), BrowserSessions(access)).routes:
        for method in () if route.path in ("/login", "/logout") else route.methods - {"HEAD"}:
            status = send(rig, method, route.path, token).status
            assert status in (200, 400, 401, 403, 404), route.path
            let_in[f"{method} {route.path}".removeprefix("GET ")] = status not in (401, 403)
    return let_in


def test_every_rpc_and_route_against_every_role(tmp_path):
    with contextlib.closing(Rig(tmp_path / "farm.db", Listeners(http="127.0.0.1:0"))) as rig:
        tokens = {None: None, "wrong": TOKEN[:-1], "revoked": rig.token("admin", "gone")}
        rig.admin.revoke_token("gone")
        everything = every_call(rig, rig.token("admin"))
        assert all(everything.values()) and len(everything) > 25
        for role, allowed in MAY.items():
            found = every_call(rig, tokens[role] if role in tokens else rig.token(role))
            assert {name for name, let_in in found.items() if let_in} == allowed, role


def test_tokens_are_stored_hashed_never_logged_and_outlast_a_restart(rig, caplog):
    caplog.set_level(logging.DEBUG, "tunefarm_tracker")
    kept, revoked = rig.token("reader", "kept"), rig.token("reader", "revoked")
    rig.admin.revoke_token("revoked")
    rig.restart()
    with (
        tunefarm.connect(rig.address, token=kept) as farm,
        pytest.raises(tunefarm.AccessDeniedError, match="role reader"),
    ):
        assert farm.jobs() == []
        farm.submit(WORKLOAD)
    with tunefarm.connect(rig.address, token=revoked) as farm, pytest.raises(tunefarm.AccessDeniedError):
        farm.jobs()
    stored = b"".join(path.read_bytes() for path in rig.database.parent.glob("farm.db*"))
    assert "revoked" in caplog.text
    assert not any(token in caplog.text or token.encode() in stored for token in (kept, revoked))


def test_revoking_ends_a_waiting_call_and_gives_the_lease_back_with_no_blame(rig):
    token, job = rig.token("agent", "hosts"), rig.farm.submit(WORKLOAD, trials=1)
    holder, waiter = (rig.add_puppet(name, token=token) for name in ("holder", "waiter"))
    lease = holder.take()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(waiter.sync, wait_s=5)
        until(lambda: any(rig.tracker.context.fleet._idle.values()))
        rig.admin.revoke_token("hosts")
        assert isinstance(waiting.exception(), tunefarm.AccessDeniedError | SessionOverError)
    with pytest.raises(tunefarm.AccessDeniedError):
        holder.sync(holder.report(lease))
    assert set(rig.states().values()) == {"offline"}
    rig.add_puppet("other").serve()
    job.wait()
    assert [trial.device for trial in job.trials()] == ["other"]


def test_an_agent_can_use_neither_the_session_nor_the_name_of_another(rig):
    job = rig.farm.submit(WORKLOAD, trials=1)
    holder, thief = (rig.add_puppet(name, token=rig.token("agent")) for name in ("holder", "thief"))
    report = holder.report(holder.take())
    with pytest.raises(SessionOverError):
        thief.call("Sync", fleet_pb2.SyncRequest(session=holder.session, report=report))
    with pytest.raises(tunefarm.TunefarmError, match="under another token"):
        rig.add_puppet("holder", token=thief.channel.token)
    assert (thief.sync(report).token, job.trials(), rig.states()["holder"]) == ("", [], "busy")
    rig.restart()
    with pytest.raises(tunefarm.AccessDeniedError, match="under another token"):
        rig.add_puppet("holder", token=thief.channel.token)
    rig.admin.revoke_token(min(rig.admin.tokens(), key=lambda token: token.created_unix_s).id)
    assert rig.add_puppet("holder", token=thief.channel.token).session


def test_a_given_token_is_used_on_the_trackers_own_host_too(home):
    home.mkdir()
    with (
        contextlib.closing(Rig(home / "tunefarm.db")) as rig,
        tunefarm.connect(token=rig.token("reader")) as farm,
        pytest.raises(tunefarm.AccessDeniedError, match="role reader"),
    ):
        farm.submit(WORKLOAD)


def test_a_long_job_gives_way_to_an_equal_one_that_outranks_it_or_has_long_waited(rig, monkeypatch):
    monkeypatch.setattr(turns, "SLICE_S", 3600)
    rig.add_puppet().serve()
    ada, bo = rig.connect_as("submitter", "ada"), rig.connect_as("submitter", "bo")
    endless = ada.submit(WORKLOAD, trials=10**6)
    until(endless.trials)
    assert ada.tune(WORKLOAD, trials=1, priority=1).outcomes == {"ok": 1}
    monkeypatch.setattr(turns, "SLICE_S", 0.5)
    assert rig.farm.tune(WORKLOAD, trials=1, priority=1).outcomes == {"ok": 1}
    assert bo.tune(WORKLOAD, trials=1).outcomes == {"ok": 1}
    before = len(endless.trials())
    until(lambda: len(endless.trials()) > before)


def test_a_job_is_cancelled_only_by_its_submitter_or_an_admin_and_only_an_admins_priority_passes_others(rig):
    ada, bo = rig.connect_as("submitter", "ada"), rig.connect_as("submitter", "bo")
    jobs = [farm.submit(WORKLOAD, trials=1, priority=7) for farm in (ada, ada, rig.farm)]
    assert [(job.info().submitter, job.info().priority) for job in jobs] == [("ada", 7), ("ada", 7), ("owner", 7)]
    assert [rig.tracker.jobs.running[job.id].spec.claim.precedence for job in jobs] == [0, 0, 7]
    with pytest.raises(tunefarm.AccessDeniedError, match="submitted by ada"):
        bo.job(jobs[0].id).cancel()
    assert rig.connect_as("submitter", "ada").job(jobs[0].id).cancel().state == "cancelled"
    assert rig.farm.job(jobs[1].id).cancel().state == "cancelled"


@pytest.mark.parametrize(
    ("speaks", "needs", "advice"),
    [(0, 1, "upgrade tunefarm on this host"), (9, 9, "upgrade the tracker"), (9, 1, None)],
)
def test_a_version_mismatch_says_which_side_to_upgrade(rig, monkeypatch, speaks, needs, advice):
    keys = [key for key, _ in versions.version_metadata()]
    monkeypatch.setattr(channel, "version_metadata", lambda: list(zip(keys, map(str, (speaks, needs)), strict=True)))
    with pytest.raises(tunefarm.TunefarmError, match=advice) if advice else contextlib.nullcontext():
        assert rig.farm.jobs() == []
    if advice:
        assert advice in str(rig.add_agent().ended.exception(60))
