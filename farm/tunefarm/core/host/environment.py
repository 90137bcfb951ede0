"""The environment that tunefarm runs in, and those of the processes that it starts."""

import os
import re
import site
from importlib.util import find_spec
from pathlib import Path

# A daemon's children only exec, so gRPC's handlers for a fork would be all cost. Nor does it multiply matrices.
DAEMON_ENVIRONMENT = {
    "GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "NONE"),
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "OPENBLAS_NUM_THREADS": "1",
}
_NEEDED = re.compile(r"(LD_LIBRARY_|LIBRARY_|C)?PATH|LANG|PYTHON[A-Z]+|(LC|CUDA|NVIDIA|OPENBLAS|GRPC)_\w+")
_TRACKER_PACKAGES = (
    "alembic",
    "cryptography",
    "grpc_health",
    "grpc_reflection",
    "jinja2",
    "ray",
    "sqlalchemy",
    "starlette",
    "uvicorn",
    "xgboost",
)


def missing_for_tracker() -> list[str]:
    """Names the packages that a tracker needs beyond deploy/agent-requirements.txt, and that are not installed."""
    return [name for name in _TRACKER_PACKAGES if find_spec(name) is None]


def is_lean_install() -> bool:
    return bool(missing_for_tracker())


def clean_environment(folder: str) -> dict[str, str]:
    """Returns an environment for users' source: only what finds programs, libraries and GPUs, and a private home."""
    kept = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name) and "TOKEN" not in name}
    paths = {"PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": import_path()}
    return {**kept, **paths, "HOME": folder, "TMPDIR": folder}


def import_path() -> str:
    """Returns PYTHONPATH with absolute paths, so that it means the same in another working folder."""
    parts = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(str(Path(part).absolute()) for part in parts if part)
