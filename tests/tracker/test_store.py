import asyncio
import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import tunefarm
from tests.support.farms import TOKEN, Rig, ThreadWorkers
from tunefarm_tracker.server import Settings, serve
from tunefarm_tracker.store import artifacts, schema
from tunefarm_tracker.store.database import Database

SAVED = sorted(Path(__file__).with_name("databases").glob("*.sql"))


def test_the_migrations_build_the_schema_that_the_code_uses(tmp_path):
    Database(tmp_path / "a.db").close()
    with sqlalchemy.create_engine(f"sqlite:///{tmp_path}/a.db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    scripts = ScriptDirectory(str(Path(schema.__file__).with_name("migrations")))
    assert scripts.get_heads() == [schema.REVISION]
    assert {script.revision for script in scripts.walk_revisions()} == {path.stem for path in SAVED}


@pytest.mark.parametrize("saved", SAVED, ids=lambda path: path.stem)
def test_a_database_saved_at_each_revision_opens_whole(saved, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript(saved.read_text())
    with contextlib.closing(Rig(tmp_path / "old.db")) as rig:
        (job,), (entry,), (device,) = rig.farm.jobs(), rig.farm.cache(), rig.farm.devices()
        assert (job.state, job.outcomes, job.best) == ("done", {"ok": 2}, entry)
        assert [trial.device for trial in rig.farm.job(job.job).trials()] == [device.id] * 2
        rig.farm.export(tunefarm.matmul(4, 8, 2), tmp_path / "export")
        assert list(tunefarm.load(tmp_path / "export")) == [tunefarm.matmul(4, 8, 2)]


def test_files_that_are_not_ours_to_change_are_refused_and_left_alone(tmp_path):
    Database(tmp_path / "newer.db").close()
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
            Database(tmp_path / f"{name}.db")
        assert (tmp_path / f"{name}.db").read_bytes() == before


def test_a_failed_write_is_undone_and_does_not_fail_its_group(tmp_path):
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

    with contextlib.closing(Database(tmp_path / "a.db")) as database:
        assert asyncio.run(write(database)) == [b"a", None, b"b"]


def test_a_second_tracker_on_one_port_or_one_database_fails_and_says_why(rig, tmp_path):
    async def start(database, listen):
        async with serve(Settings(database, [TOKEN], listen), ThreadWorkers()):
            pass

    for database, listen, message in [
        (tmp_path / "other.db", rig.address, "address already in use"),
        (rig.database, "127.0.0.1:0", "in use by another tracker"),
        (tmp_path / "other.db", "0.0.0.0:0", "pass --insecure"),
    ]:
        with pytest.raises(tunefarm.TunefarmError, match=message):
            asyncio.run(start(database, listen))
    assert rig.farm.jobs() == []
