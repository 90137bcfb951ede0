"""The state folder."""

import os
from pathlib import Path

from tunefarm.core.errors import InputError


def state_folder() -> Path:
    """Returns the state folder, which may not exist yet."""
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
