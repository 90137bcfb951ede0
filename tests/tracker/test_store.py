import asyncio
import contextlib
import functools
import math
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.exc import IntegrityError

import tunefarm
from tests.support.farms import TOKEN, Rig, ThreadWorkers
from tests.support.kernels import made_up_target
from tests.support.postgres import PASSWORD
from tests.support.programs import until
from tests.support.recordings import made_up
from tunefarm.client.models import Models
from tunefarm.core.budget import Budget
from tunefarm.core.host.home import make_state_folder
from tunefarm.core.recording import Recorded
from tunefarm.core.schedule import Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.wire.channel import SessionOverError
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.server import Settings, serve
from tunefarm_tracker.store import clock, schema
from tunefarm_tracker.store.backups import back_up, restore
from tunefarm_tracker.store.batching import Batcher
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.location import Location
from tunefarm_tracker.store.tables import artifacts, entry_history, imported_trials, jobs, trials

WORKLOAD = tunefarm.matmul(48, 80, 40)
SAVED = sorted(Path(__file__).with_name("databases").glob("*.sql"))
OTHER_ROWS = """
UPDATE clock SET unix_s = 1e11;
INSERT INTO tokens VALUES ('id', 'digest', 'ada', 'reader', 1, NULL);
INSERT INTO models VALUES (1, 'cpu.contraction', 1, 'digest', 'retired', 'trained', 2, 2, '{}', 1);
INSERT INTO staged_imports VALUES (1, 'import', x'00ff');
INSERT INTO imported_schedules (problem, digest, template, version, variants, state, message, submitter)
    SELECT problem, 'digest', template, version, '[{}]', 'guiding', '', 'ada' FROM entries;
INSERT INTO entry_history (problem, slot, device, verified_unix_s, entry)
    SELECT problem, slot, 'other', 1, figures FROM entries
    UNION ALL SELECT problem, slot, 'other', 2, NULL FROM entries;
"""


def open_store(url):
    return contextlib.closing(Database(Location.named(str(url))))


def test_the_migrations_build_the_schema_that_the_code_uses(store_url):
    with open_store(store_url), Location.named(store_url).engine().connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    scripts = ScriptDirectory(str(Path(schema.__file__).with_name("migrations")))
    assert scripts.get_heads() == [schema.REVISION]
    assert {script.revision for script in scripts.walk_revisions()} == {path.stem for path in SAVED}


@pytest.mark.parametrize("saved", SAVED, ids=lambda path: path.stem)
def test_a_database_saved_at_each_revision_opens_whole(saved, store_url, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript(saved.read_text())
    if store_url.startswith("postgresql"):
        make_state_folder()
        restore(tmp_path / "old.db", Location.named(store_url))
    with contextlib.closing(Rig(store_url if store_url.startswith("postgresql") else tmp_path / "old.db")) as rig:
        (job,), (entry,), (device,) = rig.farm.jobs(), rig.farm.cache(), rig.farm.devices()
        assert (job.state, job.outcomes, job.best) == ("done", {"ok": 2}, entry)
        assert [trial.device for trial in rig.farm.job(job.job).trials()] == [device.id] * 2
        rig.farm.export(tunefarm.matmul(4, 8, 2), tmp_path / "export")
        assert list(tunefarm.load(tmp_path / "export")) == [tunefarm.matmul(4, 8, 2)]


def test_files_that_are_not_ours_to_change_are_refused_and_left_alone(tmp_path):
    Database(Location(tmp_path / "newer.db")).close()
    for name, statement in (
        ("newer", "UPDATE alembic_version SET version_num = '9999'"),
        ("foreign", "CREATE TABLE t(x)"),
    ):
        with contextlib.closing(sqlite3.connect(tmp_path / f"{name}.db")) as connection, connection:
            connection.execute(statement)
    shutil.copy(__file__, tmp_path / "text.db")
    for name, message in (("newer", "upgrade tunefarm"), ("foreign", "another program's"), ("text", "not a database")):
        before = (tmp_path / f"{name}.db").read_bytes()
        with pytest.raises(tunefarm.TunefarmError, match=message):
            open_store(tmp_path / f"{name}.db")
        assert (tmp_path / f"{name}.db").read_bytes() == before


def test_a_failed_write_is_undone_and_does_not_fail_its_group(store_url):
    def save_then_fail(connection):
        raise KeyError(artifacts.save(connection, b"undone"))

    async def write(database):
        writes = [
            database.write(artifacts.save, b"a"),
            database.write(save_then_fail),
            database.write(artifacts.save, b"b"),
        ]
        first, error, last = await asyncio.gather(*writes, return_exceptions=True)
        return [await database.read(artifacts.load, digest) for digest in (first, error.args[0], last)]

    with open_store(store_url) as database:
        assert asyncio.run(write(database)) == [b"a", None, b"b"]


def test_results_in_one_batch_are_each_stored_once_and_only_for_the_lease_that_holds_them(store_url):
    problem, ok = Problem(WORKLOAD, made_up_target()), Measurement(Outcome.OK, (1.0,))

    def begin(connection):
        jobs.create(connection, {"request": jobs.JobSpec("job", WORKLOAD, "", Budget(), "ada")})
        jobs.settle_on(connection, "job", problem, None)

    async def write(database):
        await database.write(begin)
        adder = Batcher(database, functools.partial(trials.add, job="job", problem=problem))
        a, b, c = await asyncio.gather(*(adder.add((Schedule("t", 1, {"k": k}), None), 0.2) for k in range(3)))
        events = [
            trials.Leased("old", [a, b]),
            trials.Leased("new", [b]),
            *(trials.Results(token, token, {a: ok, b: ok, c: ok}) for token in ("old", "new", "old")),
        ]
        recorder = Batcher(database, trials.record)
        assert await asyncio.gather(*(recorder.add(one, 0.2) for one in events)) == [[], [], [a], [b], []]
        assert await recorder.add(events[2]) == []
        with pytest.raises(IntegrityError):
            await adder.add((Schedule("t", 1, {"k": 0}), None))
        assert await adder.add((Schedule("t", 1, {"k": 3}), None)) > c
        return [(one.config["k"], one.device) for _, one in await database.read(trials.page, "job", None, 9)]

    with open_store(store_url) as database:
        assert asyncio.run(write(database)) == [(0, "old"), (1, "new")]


def test_a_second_tracker_on_one_port_or_one_database_fails_and_says_why(rig_on_each_store, tmp_path, monkeypatch):
    async def start(database, listen):
        async with serve(Settings(Location.named(str(database)), [TOKEN], Listeners(listen)), ThreadWorkers()):
            pass

    rig = rig_on_each_store
    monkeypatch.setenv("TUNEFARM_HOME", str(tmp_path))
    for database, listen, message in [
        (tmp_path / "other.db", rig.address, "address already in use"),
        (rig.database, "127.0.0.1:0", "in use by another tracker"),
        (tmp_path / "other.db", "0.0.0.0:0", "pass --tls, or pass --insecure"),
    ]:
        with pytest.raises(tunefarm.TunefarmError, match=message) as refusal:
            asyncio.run(start(database, listen))
        assert PASSWORD not in str(refusal.value)
    assert rig.farm.jobs() == []


def fill(rig, folder):
    """Something of every kind."""
    rig.add_puppet("größe\0").serve().latency_us = lambda one, _: 100 + one.id / 3
    rig.farm.tune(WORKLOAD, trials=3)
    with Models(rig.address, TOKEN) as models:
        models.import_trials([made_up(folder)])
    until(lambda: not rig.tracker.busy)
    return rig.token("reader")


def contents(rig):
    with Models(rig.address, TOKEN) as models:
        bundles = [(one, models.bundle(one)) for one in models.all()]
    jobs, devices = rig.farm.jobs(), [(one.id, one.host) for one in rig.farm.devices()]
    guess = rig.farm.query(Recorded("stencil"))
    return (
        jobs,
        [rig.farm.job(one.job).trials() for one in jobs],
        rig.farm.cache(),
        devices,
        rig.admin.tokens(),
        bundles,
        guess,
    )


@pytest.mark.parametrize("onto", ["sqlite", "postgresql"])
def test_a_backup_of_a_running_farm_restores_whole_onto_either_store(
    rig_on_each_store, onto, request, tmp_path, monkeypatch
):
    rig, file = rig_on_each_store, tmp_path / "backup"
    reader, before = fill(rig, tmp_path), contents(rig)
    assert all(before)
    assert back_up(Location.named(rig.database), file)["entries"] == 1
    rig.farm.tune(WORKLOAD, trials=1)
    monkeypatch.setenv("TUNEFARM_HOME", str(tmp_path))
    url = request.getfixturevalue("postgres").new_database() if onto == "postgresql" else str(tmp_path / "new.db")
    restore(file, Location.named(url))
    with pytest.raises(tunefarm.InputError, match="not empty"):
        restore(file, Location.named(url))
    with contextlib.closing(Rig(url)) as new, tunefarm.connect(new.address, token=reader) as farm:
        assert contents(new) == before
        assert farm.export(WORKLOAD, tmp_path / "export")
        new.add_puppet().serve()
        assert new.farm.tune(WORKLOAD, trials=2).outcomes == {"ok": 2}
        with pytest.raises(tunefarm.TunefarmError, match="in use"):
            restore(file, Location.named(url))


def rows_in(url):
    engine = Location.named(url).engine()
    with engine.connect() as connection:
        found = {table.name: connection.execute(table.select()).all() for table in schema.metadata.sorted_tables}
    engine.dispose()
    return {name: sorted(map(tuple, rows), key=repr) for name, rows in found.items()}


def test_every_row_of_every_table_passes_through_a_restore_and_a_backup(store_url, tmp_path):
    with contextlib.closing(sqlite3.connect(first := tmp_path / "first.db")) as connection:
        connection.executescript(SAVED[-1].read_text())
        connection.executescript(OTHER_ROWS)
    before = rows_in(str(first))
    assert [name for name, rows in before.items() if not rows] == []
    make_state_folder()
    restore(first, Location.named(store_url))
    assert back_up(Location.named(store_url), tmp_path / "second.db") == {name: len(before[name]) for name in before}
    assert rows_in(store_url) == rows_in(str(tmp_path / "second.db")) == before

    async def go_on(database):
        await database.write(imported_trials.stage, "later", [b"rows"])
        row = await database.read(lambda one: one.execute(schema.entries.select()).one())
        await database.write(entry_history.withdraw, row, row.device, math.inf)
        return await database.write(clock.stamp)

    with open_store(store_url) as database:
        assert asyncio.run(go_on(database)) > 1e11


def test_a_backup_overwrites_nothing_and_a_damaged_one_restores_nothing(rig, store_url, tmp_path):
    rig.admin.create_token("reader")
    back_up(Location.named(str(rig.database)), file := tmp_path / "backup")
    with pytest.raises(tunefarm.InputError, match="exists"):
        back_up(Location.named(str(rig.database)), file)
    new = Location.named(store_url.replace("farm.db", "new.db"))
    for content in (file.read_bytes()[:9000], b"", b"some text" * 100):
        (tmp_path / "damaged").write_bytes(content)
        with pytest.raises(tunefarm.TunefarmError, match=r"damaged"):
            restore(tmp_path / "damaged", new)
    assert restore(file, new)["tokens"] == 1


def test_pruning_deletes_only_what_nothing_refers_to(rig_on_each_store, tmp_path):
    rig = rig_on_each_store
    fill(rig, tmp_path)
    rig.farm.tune(other := tunefarm.matmul(9, 9, 9), trials=1)
    assert not any(rig.admin.prune())
    rig.admin.remove_entry(other)
    until(lambda: not rig.tracker.busy)
    before, foreseen = contents(rig), rig.admin.prune(dry_run=True)
    assert (foreseen.artifacts, rig.admin.prune(), any(rig.admin.prune())) == (2, foreseen, False)
    assert contents(rig) == before
    assert rig.farm.export(WORKLOAD, tmp_path / "export")


def test_a_job_outlasts_its_database_and_no_result_is_acknowledged_meanwhile(postgres, tmp_path, monkeypatch):
    with contextlib.closing(Rig(url := postgres.new_database())) as rig:
        puppet, job = rig.add_puppet(), rig.farm.submit(WORKLOAD, trials=3)
        lease = puppet.take()
        postgres.stop()
        try:
            with pytest.raises(SessionOverError):
                puppet.sync(puppet.report(lease))
            with pytest.raises(tunefarm.UnreachableError, match="the tracker's store cannot be") as refusal:
                rig.farm.submit(WORKLOAD, trials=1)
        finally:
            postgres.start()
        assert PASSWORD not in str(refusal.value)
        until(lambda: not rig.tracker.context.database.trouble)
        rig.add_puppet().serve()
        assert job.wait().outcomes == {"ok": 3}
        with pytest.raises(tunefarm.TunefarmError, match="in use by another tracker"):
            open_store(url)


WHILE_FULL = """
import asyncio, resource, sys
from tunefarm_tracker.store.database import Database, Location, StoreDownError, _try_writing

async def main():
    database = Database(Location.named(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    for _ in range(8):
        (failure,) = await asyncio.gather(database.write(_try_writing), return_exceptions=True)
        assert isinstance(failure, StoreDownError)
        print(await database.read(lambda one: one.exec_driver_sql("SELECT count(*) FROM artifacts").scalar()))

asyncio.run(main())
"""


def test_a_full_store_can_still_be_read(tmp_path):
    done = subprocess.run([sys.executable, "-c", WHILE_FULL, tmp_path / "farm.db"], capture_output=True, text=True)
    assert done.stdout.split() == ["0"] * 8, done.stderr
