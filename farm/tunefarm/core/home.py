"""The state folder, and the lock by which one tracker owns a database and says where it listens."""

import contextlib
import fcntl
import json
import os
import re
import site
import socket
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

from tunefarm.core.errors import InputError, TunefarmError

# A daemon's children only exec, so gRPC's handlers for a fork would be all cost. Nor does it multiply matrices.
DAEMON_ENVIRONMENT = {
    "GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "NONE"),
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "OPENBLAS_NUM_THREADS": "1",
}
_NEEDED = re.compile(r"(LD_LIBRARY_|LIBRARY_|C)?PATH|LANG|PYTHON[A-Z]+|(LC|CUDA|NVIDIA|OPENBLAS|GRPC)_\w+")
_PROBE_GRACE_S = 0.3
_EMBEDDED_GRACE_S = 5.0


def clean_environment(folder: str) -> dict[str, str]:
    """For a process that meets users' source: only what finds programs, libraries and GPUs, and a home of its own."""
    kept = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name) and "TOKEN" not in name}
    paths = {"PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": import_path()}
    return {**kept, **paths, "HOME": folder, "TMPDIR": folder}


def import_path() -> str:
    """PYTHONPATH, made to mean the same in another working folder."""
    parts = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(str(Path(part).absolute()) for part in parts if part)


def state_folder() -> Path:
    """Where state lives. The folder may not exist yet."""
    if named := os.environ.get("TUNEFARM_HOME"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "tunefarm").absolute()


def make_state_folder() -> Path:
    folder = state_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        reason = "" if os.access(folder, os.W_OK | os.X_OK) else "it is not writable"
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else str(error.strerror)
    if reason:
        raise InputError(f"cannot use {folder} as the state folder ({reason}); set TUNEFARM_HOME to a writable folder")
    return folder


def database_in(folder: Path) -> Path:
    return folder / "tunefarm.db"


@dataclass(frozen=True)
class Owner:
    """The tracker that holds a database. Its address is empty until it listens."""

    host: str = ""
    pid: int = 0
    embedded: bool = False
    address: str = ""


class Claim:
    def __init__(self, file: TextIO, embedded: bool) -> None:
        self._file, self._embedded = file, embedded

    def publish(self, address: str) -> None:
        self._file.truncate(0)
        json.dump(asdict(Owner(socket.gethostname(), os.getpid(), self._embedded, address)), self._file)
        self._file.flush()


@contextlib.contextmanager
def claim_database(database: Path, *, embedded: bool) -> Iterator[Claim]:
    started = time.monotonic()
    with _open_lock(database) as file:
        while not try_lock(file, fcntl.LOCK_EX):
            owner = _read_owner(file)
            # A client that looks for the owner holds the lock for a moment, and an idle embedded farm soon exits.
            if time.monotonic() - started > (_EMBEDDED_GRACE_S if owner.embedded else _PROBE_GRACE_S):
                kind = "an embedded farm" if owner.embedded else "another tracker"
                raise TunefarmError(
                    f"{database} is in use by {kind} (process {owner.pid} on {owner.host}); "
                    "stop it, or choose another --db or TUNEFARM_HOME"
                )
            time.sleep(0.02)
        claim = Claim(file, embedded)
        claim.publish("")
        try:
            yield claim
        finally:
            file.truncate(0)
            fcntl.flock(file, fcntl.LOCK_UN)


def find_owner(database: Path) -> Owner | None:
    if not database.parent.is_dir():
        return None
    with _open_lock(database) as file:
        return None if try_lock(file, fcntl.LOCK_SH) else _read_owner(file)


def try_lock(file: TextIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open_lock(database: Path) -> TextIO:
    try:
        return Path(f"{database.resolve()}.lock").open("a+", errors="replace")
    except OSError as error:
        raise InputError(f"cannot use {database} ({error.strerror}); choose a folder that you can write to") from None


def _read_owner(file: TextIO) -> Owner:
    file.seek(0)
    try:
        fields = json.load(file)
        return Owner(fields["host"], fields["pid"], fields["embedded"], fields["address"])
    except (ValueError, KeyError, TypeError):
        return Owner()
