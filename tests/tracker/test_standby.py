"""A standby's takeover, the fencing of the tracker that it replaces, and callers that name both."""

import asyncio
import contextlib
import json
import os
import signal
import sqlite3
import ssl
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import psycopg
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tunefarm
from tests.support.commands import read_until, run
from tests.support.farms import TOKEN, Puppet, Rig
from tests.support.postgres import PASSWORD, Postgres, find_programs
from tests.support.programs import until
from tests.support.proxy import Proxy
from tunefarm.cli.checks import host
from tunefarm.cli.checks.link import check_tracker
from tunefarm.cli.checks.results import attempt
from tunefarm.client.admin import Admin
from tunefarm.core.host.home import database_in
from tunefarm.core.host.ownership import find_owner
from tunefarm.core.keys import digest_bytes
from tunefarm.wire.channel import Channel, StoreDownError
from tunefarm_api.v1 import admin_pb2, models_pb2
from tunefarm_api.v1.admin_pb2_grpc import AdminStub
from tunefarm_api.v1.models_pb2_grpc import ModelsStub
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.store import lock
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location
from tunefarm_tracker.store.tables import artifacts

WORKLOAD = tunefarm.matmul(48, 80, 40)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


def behind_proxy(postgres, url):
    proxy = Proxy(postgres.port)
    return proxy, url.replace(f"127.0.0.1:{postgres.port}", proxy.address)


def get(url, context=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    try:
        with opener.open(url, timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def serves(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as raw:
        reply = health_pb2_grpc.HealthStub(raw).Check(health_pb2.HealthCheckRequest(), timeout=60)
    return {reply.SERVING: True, reply.NOT_SERVING: False}[reply.status]


def call(method, *arguments):
    async def wait():
        return await method(*arguments)

    return asyncio.run(wait())


def test_a_transaction_in_flight_dies_with_the_lock_and_its_tracker_never_writes_again(postgres, closing, monkeypatch):
    monkeypatch.setattr(lock, "TAKEOVER_S", 0.3)
    monkeypatch.setattr(lock, "HEARTBEAT_S", 600)  # As if frozen: it hears nothing of the takeover,
    monkeypatch.setattr(lock, "LEASE_S", 600)  # and believes that it still serves.
    location, begun, thawed = Location.named(postgres.new_database()), threading.Event(), threading.Event()
    old = closing(Database(location))

    def write_and_freeze(connection):
        artifacts.save(connection, b"in flight")
        begun.set()
        thawed.wait(120)

    with ThreadPoolExecutor(1) as thread:
        in_flight = thread.submit(call, old.write, write_and_freeze)
        assert begun.wait(120)
        until(closing(lock.Watch(location)).is_free)
        with contextlib.closing(Database(location)) as new:
            call(new.write, artifacts.save, b"new")
        thawed.set()
        assert isinstance(in_flight.exception(120), StoreDownError)
    with pytest.raises(StoreDownError, match="another tracker has taken it"):
        call(old.write, artifacts.save, b"later")  # The lock is free again, but what it remembers is out of date.
    assert old.deposed
    third = closing(Database(location))
    found = [call(third.read, artifacts.load, digest_bytes(one)) for one in (b"in flight", b"new", b"later")]
    assert found == [None, b"new", None]


def test_a_standby_leaves_alone_a_long_write_and_a_restore(postgres, closing, monkeypatch):
    location = Location.named(url := postgres.new_database())
    watch = closing(lock.Watch(location))

    def heartbeat():
        with psycopg.connect(url) as connection:
            return connection.execute("SELECT last_value FROM tracker_heartbeat").fetchone()

    def write_slowly(connection):
        for _ in range(3):
            before = heartbeat()
            until(lambda before=before: heartbeat() != before)
            assert not watch.is_free()
        return artifacts.save(connection, b"slow")

    monkeypatch.setattr(lock, "TAKEOVER_S", 0)
    with contextlib.closing(Database(location)) as database:
        assert call(database.write, write_slowly) == digest_bytes(b"slow")
    until(watch.is_free)
    with (engine := location.engine()).connect() as connection:
        location.claim(connection)
        assert not any(watch.is_free() for _ in range(20))
        connection.exec_driver_sql("SELECT 1")
    engine.dispose()


def test_a_tracker_that_is_cut_off_stops_answering_and_goes_on_if_none_took_over(postgres, closing, monkeypatch):
    proxy, url = behind_proxy(postgres, postgres.new_database())
    rig = closing(Rig(url, Listeners(http="127.0.0.1:0")))
    closing(proxy)
    with monkeypatch.context() as patch:
        patch.setattr(lock, "LEASE_S", 0.1)
        patch.setattr(lock, "_HANG_UP_S", 1)
        until(lambda: rig.tracker.context.database.doubt)
        proxy.partition()
        with pytest.raises(StoreDownError):
            call(rig.tracker.context.database.write, artifacts.save, b"unheard")
        assert (get(f"{rig.tracker.http}/healthz")[0], serves(rig.address)) == (503, False)
        with pytest.raises(tunefarm.UnreachableError, match="store cannot be"):
            rig.farm.devices()
    proxy.heal()
    until(lambda: serves(rig.address))
    assert rig.token("reader")


@pytest.mark.skipif(not find_programs(), reason="PostgreSQL is not installed")
def test_a_read_only_server_is_an_outage_and_the_new_primary_is_found(closing, compiled_once):
    primary = closing(Postgres())
    url, replica = primary.new_database(), closing(Postgres(primary))
    hosts = f"127.0.0.1:{replica.port},127.0.0.1:{primary.port}"
    rig = closing(Rig(url.replace(f"127.0.0.1:{primary.port}", hosts), Listeners(http="127.0.0.1:0")))
    job = rig.farm.submit(WORKLOAD, trials=2)
    primary.set_read_only(True)
    until(lambda: get(f"{rig.tracker.http}/healthz")[0] == 503)
    with pytest.raises(tunefarm.UnreachableError, match="store cannot be") as refusal:
        Puppet(rig.address, "early")  # An agent waits out this error, and exits on any other.
    assert PASSWORD not in str(refusal.value)
    assert "read-only" in attempt("store", host.store, url).detail

    def has_replayed():
        with psycopg.connect(url.replace(str(primary.port), str(replica.port))) as connection:
            return connection.execute("SELECT to_regclass('jobs')").fetchone()[0] and (
                connection.execute("SELECT id FROM jobs").fetchone()
            )

    until(has_replayed)
    replica.promote()
    until(lambda: get(f"{rig.tracker.http}/healthz")[0] == 200)
    rig.add_puppet().serve()
    assert job.wait().outcomes == {"ok": 2}


@pytest.mark.parametrize(
    ("url", "hosts", "ports"),
    [
        ("postgresql://me:a,b@one:5433,two/farm?sslmode=require", "one,two", "5433,5432"),
        ("postgres://me:a,b@[::1]:1,two:2/farm", "::1,two", "1,2"),
        ("postgresql://me:a,b@/farm?host=one:1&host=two:2", "one,two", "1,2"),
    ],
)
def test_a_url_may_name_several_servers(url, hosts, ports):
    location = Location.named(url)
    _, found = location.engine().dialect.create_connect_args(location.server)
    assert (found["host"], found["port"], found["password"], found["dbname"]) == (hosts, ports, "a,b", "farm")
    assert "two" in str(location)
    assert "a,b" not in str(location)


def test_a_standby_says_so_takes_over_and_deposes_a_tracker_that_thaws(postgres, daemon, home, closing, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    words = "tracker", "--db", postgres.new_database(), "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--json"
    first = json.loads((old := daemon(*words)).stdout.readline())
    second = json.loads((new := daemon(*words, "--standby")).stdout.readline())  # It shares the state folder.
    assert get(f"{second['http']}/healthz") == (503, "this tracker is standing by\n")
    assert "tunefarm_standby 1" in get(f"{second['http']}/metrics")[1]
    assert (serves(first["address"]), serves(second["address"])) == (True, False)
    with pytest.raises(tunefarm.UnreachableError, match="stands by; name both"):
        closing(tunefarm.connect(second["address"])).jobs()
    both = f"{second['address']}, {first['address']}"
    checks = {check.name: check for check in check_tracker(both, None, set())}
    assert (checks["tracker 1 role"].detail, checks["tracker 2 store"].status) == ("it stands by", "ok")
    assert "failed" not in {check.status for check in checks.values()}

    monkeypatch.setenv("TUNEFARM_TRACKER", both)
    farm = closing(tunefarm.connect())
    before = farm.submit(WORKLOAD, trials=1)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(before.wait)
        old.send_signal(signal.SIGSTOP)
        try:
            during = until(lambda: answered(farm.submit, WORKLOAD, trials=2))
            farm.job(before.id).cancel()
            assert waiting.result(120).state == "cancelled"
        finally:
            old.send_signal(signal.SIGCONT)
    assert (old.wait(120), get(f"{second['http']}/healthz")[0]) == (1, 200)
    assert "another tracker has taken over" in read_until(old.stderr, "--standby")
    assert [job.job for job in farm.jobs()] == [during.id, before.id]
    until(lambda: (owner := find_owner(database_in(home))) and owner.address == second["address"])
    new.terminate()
    assert new.wait(120) == 0


def answered(function, *arguments, **options):
    with contextlib.suppress(tunefarm.UnreachableError):
        return function(*arguments, **options)


def test_each_tracker_has_its_own_pin_and_tokens_are_shared(postgres, daemon, tmp_path, closing):
    words = "tracker", "--db", postgres.new_database(), "--listen", "127.0.0.1:0", "--tls", "--standby", "--json"
    old = daemon(*words, env={**os.environ, "TUNEFARM_TOKEN": TOKEN})
    first = json.loads(old.stdout.readline())
    new = daemon(*words, "--http", "127.0.0.1:0", env={**os.environ, "TUNEFARM_HOME": str(tmp_path / "second")})
    second = json.loads(new.stdout.readline())
    assert get(f"{second['http']}/healthz", ssl.create_default_context(cafile=tmp_path / "second/tls.crt"))[0] == 503
    both = f"{first['address']},{second['address']}"
    with Admin(both, TOKEN) as admin:
        farm = closing(tunefarm.connect(both, token=admin.create_token("submitter", "ada")[1]))
    job = farm.submit(WORKLOAD, trials=1)
    old.kill()
    assert until(lambda: answered(job.info)).state == "queued"


def test_a_standby_needs_a_server_that_it_can_open(postgres):
    assert "--db postgresql://" in run("tracker", "--standby", status=2).stderr
    wrong = postgres.new_database().replace(PASSWORD, "wrong")
    assert "cannot open" in run("tracker", "--standby", "--db", wrong, status=1).stderr


def test_callers_pass_over_a_silent_address_and_never_leave_a_tracker_that_serves(rig, closing):
    port = int(rig.address.split(":")[1])
    silent, alias = closing(Proxy(port)), closing(Proxy(port))
    silent.partition()
    farm = closing(tunefarm.connect(f"{silent.address},{alias.address},{rig.address}", token=TOKEN))
    job = farm.submit(WORKLOAD, trials=1)
    assert job._refresh(2.5, 0).state == "queued"
    assert rig.add_agent(f"{silent.address},{rig.address}").joined.wait(120)


def test_a_call_that_would_add_twice_is_not_repeated_and_each_failure_is_named(rig, closing, monkeypatch):
    near, far = (closing(Proxy(int(rig.address.split(":")[1]))) for _ in range(2))
    channel, arrived = closing(Channel(f"{near.address},{far.address}", TOKEN)), []

    def lose_the_reply(files):
        arrived.append(files)
        near.cut(), far.cut()
        raise tunefarm.InputError("a reply")

    monkeypatch.setattr("tunefarm.model.bundle.ModelBundle.from_files", lose_the_reply)
    with pytest.raises(tunefarm.UnreachableError):
        channel.call(ModelsStub, "ImportModel", models_pb2.ImportModelRequest(), patience_s=20)
    assert len(arrived) == 1
    near.close(), far.close()
    with pytest.raises(tunefarm.UnreachableError, match=f"no tracker serves.*{near.address}.*{far.address}"):
        channel.call(ModelsStub, "ListModels", models_pb2.ListModelsRequest())
    channel.close()
    with pytest.raises(tunefarm.UnreachableError):
        channel.call(AdminStub, "GetStatus", admin_pb2.GetStatusRequest(), patience_s=600)
    with pytest.raises(tunefarm.InputError, match="'nowhere'"):
        Channel(f"{rig.address},nowhere", TOKEN)


def test_an_sqlite_that_is_too_old_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(tunefarm.TunefarmError, match=r"SQLite 3\.31\.1, and the store needs 3\.32"):
        Database(Location(tmp_path / "farm.db"))
    assert not (tmp_path / "farm.db").exists()
    assert attempt("store", host.store, None).status == "failed"
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    Database(Location(tmp_path / "farm.db")).close()
