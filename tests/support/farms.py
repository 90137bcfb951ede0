"""A real tracker and real agents on loopback, in threads of the test's process."""

import asyncio
import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tests.support.site import shortcuts
from tunefarm.client.admin import Admin
from tunefarm.core.host.home import make_state_folder
from tunefarm.core.target import Device
from tunefarm.kernels import confined
from tunefarm.wire import messages
from tunefarm.wire.address import Address
from tunefarm.wire.channel import Channel
from tunefarm_agent.agent import Agent
from tunefarm_agent.devices import claim, find_cpu
from tunefarm_api.v1 import fleet_pb2
from tunefarm_api.v1.fleet_pb2_grpc import FleetStub
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.server import Settings, serve
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location
from tunefarm_tracker.workers.pool import Workers

TOKEN = "a-token-for-tests"


class ThreadWorkers(Workers):
    """Never starts Ray, so tasks run in threads, where a test can plant faults in them."""

    starts = 0

    def launch(self):
        self.starts += 1

    async def start(self):
        self.launch()


class Rig:
    def __init__(self, database, listeners=None, **settings):
        """`database` is a path or a URL."""
        self.database, self.workers, self.now = database, ThreadWorkers(), 0.0
        self.listeners, self._settings = listeners or Listeners(), settings
        make_state_folder()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._cleanup = contextlib.ExitStack()
        self.start()
        self.farm = self._cleanup.enter_context(tunefarm.connect(self.address, token=TOKEN))
        self.admin = self._cleanup.enter_context(Admin(self.address, TOKEN))

    def start(self):
        """The tracker's clock stands still unless a test moves `now`."""
        settings = Settings(Location.named(str(self.database)), [TOKEN], self.listeners, **self._settings)
        self._serving = serve(settings, self.workers, lambda: self.now)
        self.tracker = self.run(self._serving.__aenter__())
        self.address = self.tracker.address
        self.listeners = replace(self.listeners, listen=Address.parse(self.address).place)

    def stop(self):
        self.run(self._serving.__aexit__(None, None, None))

    def restart(self):
        self.stop()
        self.start()
        until(self._answers)

    def token(self, role, name=""):
        return self.admin.create_token(role, name)[1]

    def connect_as(self, role, name=""):
        return self._cleanup.enter_context(tunefarm.connect(self.address, token=self.token(role, name)))

    def states(self):
        return {device.id: device.state for device in self.farm.devices()}

    def add_agent(self, address=None, token=TOKEN, device=None):
        agent = Agent(address or self.address, lambda: token, self._cleanup.enter_context(claim(device or find_cpu())))
        agent.ended = self._cleanup.enter_context(ThreadPoolExecutor(1)).submit(agent.run)
        self._cleanup.callback(agent.stop)
        return agent

    def add_puppet(self, name="puppet", **options):
        puppet = Puppet(self.address, name, **options)
        self._cleanup.callback(puppet.close)
        return puppet

    def close(self):
        self._cleanup.close()
        self.stop()
        self.workers.close()
        self.run(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _answers(self):
        with contextlib.suppress(tunefarm.UnreachableError):
            return self.farm.jobs() is not None

    def write(self, change, *arguments):
        async def step():
            return await self.tracker.context.database.write(change, *arguments)

        return self.run(step())

    def run(self, step):
        return asyncio.run_coroutine_threadsafe(step, self._loop).result(60)


class Puppet:
    """An agent whose every call the test makes. It runs nothing, and its times are made up."""

    def __init__(self, address, name, target=None, cores=4, token=TOKEN, driver="", **abilities):
        self.channel, self.device = (
            Channel(address, token),
            Device(
                name, name, target or made_up_target(), cores, 1 << 34, driver, **{"takes_ranges": True, **abilities}
            ),
        )
        self.session = self.call("Register", messages.write_registration(self.device)).session
        self.latency_us, self.seen = lambda candidate, lease: 100.0, []
        self.peak_probe_us = 500.0
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._serve)

    def call(self, method, request):
        return self.channel.call(FleetStub, method, request)

    def sync(self, report=None, wait_s=0.0, **more):
        return self.call(
            "Sync", fleet_pb2.SyncRequest(session=self.session, report=report, wait_s=wait_s, **more)
        ).lease

    def take(self):
        return until(lambda: (lease := self.sync(wait_s=1)).token and lease)

    def report(self, lease):
        def timed(latency_us):
            return fleet_pb2.Measurement(outcome="ok", samples_us=[latency_us] * 5)

        results = {one.id: timed(self.latency_us(one, lease)) for one in lease.candidates}
        extra = {"peak_probe": timed(self.peak_probe_us), "library": timed(150)} if lease.HasField("peak_probe") else {}
        return fleet_pb2.Report(lease_token=lease.token, results=results, **extra)

    def serve(self):
        self._thread.start()
        return self

    def close(self):
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self.channel.close()

    def _serve(self):
        report = None
        while not self._stop.is_set():
            with contextlib.suppress(tunefarm.TunefarmError):
                lease = self.sync(report, wait_s=0.1)
                self.seen += [] if lease.HasField("peak_probe") else [one.kernel.sha256 for one in lease.candidates]
                report = self.report(lease)
                continue
            self._stop.wait(0.1)


@pytest.fixture
def compiled_once(monkeypatch):
    """Every job compiles the same probes, and its finalists twice. Tests of the tracker need not wait for that."""
    monkeypatch.setattr(confined, "_run", shortcuts.sharing_programs(confined._run))


def _migrated(database):
    Database(Location.named(str(database))).close()
    return database


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    return _migrated(tmp_path_factory.mktemp("migrated") / "farm.db")


@pytest.fixture(scope="session")
def migrated_postgres(postgres):
    return _migrated(postgres.new_database())


@pytest.fixture
def empty_database(tmp_path, migrated_sqlite):
    return Path(shutil.copy(migrated_sqlite, tmp_path))


@pytest.fixture(params=["sqlite", "postgresql"])
def migrated_url(request):
    """This is as `store_url`, but the store has its tables already."""
    if request.param == "sqlite":
        return f"sqlite:///{request.getfixturevalue('empty_database')}"
    return request.getfixturevalue("postgres").new_database(request.getfixturevalue("migrated_postgres"))


@pytest.fixture
def rig(empty_database, compiled_once):
    with contextlib.closing(Rig(empty_database)) as rig:
        yield rig


@pytest.fixture
def named_rig(home, rig, monkeypatch):
    """Commands and `connect()` find this rig through the environment."""
    monkeypatch.setenv("TUNEFARM_TRACKER", rig.address)
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    return rig


@pytest.fixture
def rig_on_each_store(migrated_url, compiled_once):
    with contextlib.closing(Rig(migrated_url)) as rig:
        yield rig
