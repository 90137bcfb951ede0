"""A real PostgreSQL server on loopback, in a folder of its own."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.support.commands import free_port

PASSWORD = "a-password-for-tests"
# It refuses to run as root. Popen's `user` would make a true fork, which is not safe beside a gRPC server.
_AS_POSTGRES = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]


def find_programs():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")), *filter(None, [shutil.which("pg_ctl")])]
    return Path(found[-1]).resolve().parent if found else None


class Postgres:
    def __init__(self, primary=None):
        """With `primary`, it is that server's streaming replica."""
        self._programs, self.port, self._numbers = find_programs(), free_port(), itertools.count()
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._user = _AS_POSTGRES if os.geteuid() == 0 else []
        (self._folder / "password").write_text(PASSWORD)
        for path in (self._folder, self._folder / "password") if self._user else ():
            shutil.chown(path, "postgres")
        if primary:
            self._run("pg_basebackup", "--no-sync", "--checkpoint=fast", "-R", "-d", primary._url("postgres"))
        else:
            options = "--no-sync", "--username=farm", "--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8"
            self._run("initdb", *options)
        self.start()

    def start(self):
        options = f"-c listen_addresses=127.0.0.1 -c port={self.port} -c unix_socket_directories=''"
        options += " -c fsync=off"  # No test cuts the power, and on a busy disk recovery's syncs take minutes.
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self):
        """As in a crash, so that it starts again from its write-ahead log."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def set_read_only(self, read_only):
        """Sessions that are open stay so, and their writes fail with SQLSTATE 25006."""
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"ALTER SYSTEM SET default_transaction_read_only = {read_only}")
            connection.execute("SELECT pg_reload_conf()")

    def new_database(self, copy_of="template1"):
        """Returns its URL. `copy_of` is another's name or URL."""
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            name = f"farm{next(self._numbers)}"
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {copy_of.rpartition('/')[2]}")
        return self._url(name)

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def _url(self, name):
        return f"postgresql://farm:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *words):
        command = [*self._user, self._programs / program, *words, "-D", "data"]
        subprocess.run(command, check=True, cwd=self._folder, stdout=subprocess.DEVNULL, timeout=120)


@pytest.fixture(scope="session")
def postgres():
    if not find_programs():
        pytest.skip("PostgreSQL is not installed")
    server = Postgres()
    yield server
    server.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/farm.db"
    return request.getfixturevalue("postgres").new_database()
