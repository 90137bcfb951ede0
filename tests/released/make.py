"""Saves a state folder, an export and model bundles as a release makes them, for later code to be tested against.

Run it in that release's checkout, with its Python, on an x86-64 host:

    .venv/bin/python PATH/TO/make.py PATH/TO/COMMIT.tar.xz

The CPU joins as an AVX2 target, so its kernels run on any such host. The V100 is the stand-in, whose times are made up.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMAND = [sys.executable, "-m", "tunefarm"]
STAND_IN = Path("tests/gpu/stand_in").absolute()
TRIALS = {  # Enough for each template to get a model.
    "bmm 2 24 40 16": 20,
    "matmul 16 40 32 --dtype float16 --epilogue bias,gelu --constant b": 20,
    "attention 1 2 24 16 --mask": 8,
    "attention 1 1 72 64 --causal --dtype float16": 16,
    "softmax 6 200": 10,
    "layernorm 6 200": 10,
}


def run(*words):
    print(*words, file=sys.stderr)
    return json.loads(subprocess.check_output([*COMMAND, *map(str, words), "--json"]))


@contextlib.contextmanager
def daemon(*words):
    with subprocess.Popen([*COMMAND, *words, "--json"], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()


def use_stand_in(folder):
    for name, version in (("libcuda", 1), ("libnvidia-ml", 1), ("libcublas", 12)):
        output = folder / f"{name}.so.{version}"
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", STAND_IN / f"{name}.c", "-o", output], check=True)
    os.environ.update(
        CUDA_STAND_IN_GPUS="v100",
        CUDA_STAND_IN_FOLDER=str(folder),
        LD_LIBRARY_PATH=str(folder),
        PYTHONPATH=f"{Path.cwd()}{os.pathsep}{STAND_IN / 'site'}",
    )


def tune_and_export(saved):
    with (
        daemon("tracker", "--listen", "127.0.0.1:0", "--check-every", "0"),
        daemon("agent", "--name", "example", "--device", "cpu", "--isa", "avx2"),
        daemon("agent", "--name", "example", "--device", "cuda"),
    ):
        for target in ("cpu", "v100"):
            for words, trials in TRIALS.items():
                run("tune", *words.split(), "--target", target, "--trials", trials, "--seed", 0)
                run("export", *words.split(), "--target", target, "-o", saved / "export")
        for model in run("model", "train")["items"]:
            run("model", "export", model["id"], "-o", saved / "bundles" / model["family"])


def save_database(home, saved):
    """Keeps the database alone, without its tokens' digests. A tracker makes the folder's other files as it starts."""
    (saved / "state").mkdir()
    with contextlib.closing(sqlite3.connect(home / "tunefarm.db", isolation_level=None)) as database:
        database.execute("DELETE FROM tokens")
        database.execute("UPDATE devices SET driver = ''")  # A CPU's is its host's kernel release.
        database.execute("VACUUM")
    shutil.copy(home / "tunefarm.db", saved / "state")


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(archive):
    with tempfile.TemporaryDirectory() as scratch:
        home, saved = Path(scratch, "home"), Path(scratch, "saved")
        for name in [name for name in os.environ if name.startswith(("TUNEFARM_", "CUDA_VISIBLE_"))]:
            del os.environ[name]
        os.environ["TUNEFARM_HOME"] = str(home)
        use_stand_in(Path(scratch))
        tune_and_export(saved)
        save_database(home, saved)
        with tarfile.open(archive, "w:xz") as file:
            for folder in sorted(saved.iterdir()):
                file.add(folder, folder.name, filter=without_owner)


if __name__ == "__main__":
    main(sys.argv[1])
